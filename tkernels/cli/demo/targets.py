"""SSD's matching strategy: which anchors learn which box."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

import tkernels
from tkernels.cli.demo.scenes import Scene

THRESHOLD = 0.5


class Targets(NamedTuple):
    labels: Tensor  # [images, anchors]: 0 for background, else the class + 1
    boxes: Tensor  # [images, anchors]: the box to regress to, within its image, or -1
    best_anchors: Tensor  # [boxes]: the anchor that each box has to itself, or -1
    best_ious: Tensor  # [boxes]
    positives: Tensor  # [classes]


def assign(images: list[Scene], anchors: Tensor, n_classes: int) -> Targets:
    """Each box takes its best free anchor; every other anchor takes its best box, if close."""
    device, counts = anchors.device, [len(image.boxes) for image in images]
    offsets = [0, *itertools.accumulate(counts)]
    gt = torch.cat([image.boxes for image in images]).to(device)
    classes = torch.cat([image.classes for image in images]).to(device)
    image_of = torch.arange(len(images)).repeat_interleave(torch.tensor(counts)).to(device)
    first_box = torch.tensor(offsets[:-1], device=device)

    iou = tkernels.box_iou(gt, anchors)
    match = tkernels.bipartite_match(iou, row_offsets=offsets)
    nearest = tkernels.argmax_match(iou, 0.0, row_offsets=offsets)
    close = tkernels.ge(nearest.scores, THRESHOLD)
    boxes = match.col_to_row.where(match.col_to_row >= 0, nearest.indices.where(close, -1))

    # The label 0 is appended for the -1 of background anchors to pick up.
    by_box = torch.cat([classes + 1, classes.new_zeros(1)])
    labels = by_box[(nearest.indices + first_box[:, None]).where(close, -1)]
    # A box that overlaps no anchor has -1 here, and "skip" drops it.
    own = torch.stack([image_of, match.row_to_col], 1)
    tkernels.scatter_nd_(labels, own, classes + 1, out_of_range="skip")

    found = labels[labels > 0]
    zeros = classes.new_zeros(n_classes)
    positives = tkernels.scatter_nd(zeros, found[:, None] - 1, torch.ones_like(found), "add")
    best_ious = match.col_scores[image_of, match.row_to_col].where(match.row_to_col >= 0, 0)
    return Targets(
        *(each.cpu() for each in (labels, boxes, match.row_to_col, best_ious, positives))
    )


def assign_in_batches(
    images: list[Scene], anchors: Tensor, n_classes: int, size: int = 32
) -> Targets:
    batches = [
        assign(images[start : start + size], anchors, n_classes)
        for start in range(0, len(images), size)
    ]
    *listed, positives = zip(*batches, strict=True)
    return Targets._make([*map(torch.cat, listed), torch.stack(positives).sum(0)])
