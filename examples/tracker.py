"""Links the detections of a MOTChallenge file into tracks: `python examples/tracker.py det.txt`.

Each frame is matched with the next by IoU, under ByteTrack's limit, and all frames in one call.
"""

import sys

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import tkernels

table = np.loadtxt(sys.argv[1], np.float32, delimiter=",", encoding="utf-8-sig", ndmin=2)
numbers = range(int(table[:, 0].min()), int(table[:, 0].max()) + 1)
frames = [torch.from_numpy(table[table[:, 0] == number, 2:6]) for number in numbers]

device = "cuda" if torch.cuda.is_available() else "cpu"
boxes = pad_sequence(frames, batch_first=True).to(device)
real = (torch.arange(boxes.shape[1]) < torch.tensor([[len(each)] for each in frames])).to(device)

cost = 1 - tkernels.box_iou(boxes[:-1], boxes[1:], "xywh")
links = tkernels.linear_assignment(cost, limit=0.8, row_mask=real[:-1], col_mask=real[1:])
continued = int((links.col_to_row >= 0).sum())  # a detection with no row starts a track
print(f"{len(table)} detections in {len(frames)} frames make {len(table) - continued} tracks")
