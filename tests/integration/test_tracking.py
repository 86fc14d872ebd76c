"""Association and suppression on a detector's output, against SciPy and torchvision."""

import json

import numpy as np
import pytest
import torch
import torchvision
from scipy.optimize import linear_sum_assignment
from torch.nn.utils.rnn import pad_sequence

import tkernels
from tests.support import NAN, assert_equal


def padded(groups):
    mask = pad_sequence([torch.ones(len(each), dtype=torch.bool) for each in groups], True)
    return pad_sequence(groups, True), mask


def corners(xywh):
    return torchvision.ops.box_convert(xywh, "xywh", "xyxy")


@pytest.fixture
def frames(data):
    """x, y, w, h and score of the pedestrians in each frame."""
    table = np.loadtxt(data / "mot_eth_bahnhof_det.txt", delimiter=",", dtype=np.float32)
    return [torch.from_numpy(table[table[:, 0] == i, 2:7]) for i in np.unique(table[:, 0])]


@pytest.mark.parametrize("gate", [None, 0.3])
def test_frame_to_frame_association(backend, frames, gate):
    detections, mask = padded(frames)
    box = corners(detections[..., :4])
    iou = torchvision.ops.box_iou(box[:-1], box[1:])
    score = iou if gate is None else iou.where(iou > gate, NAN)
    result = backend(tkernels.linear_assignment, score, True, row_mask=mask[:-1], col_mask=mask[1:])
    for i, (col_to_row, col_scores) in enumerate(zip(*result[1:], strict=True)):
        # SciPy has no partial matchings, so a pair outside the gate is made very bad instead.
        real = score[i][mask[i]][:, mask[i + 1]].double().nan_to_num(-1000)
        chosen = real[linear_sum_assignment(real.numpy(), maximize=True)]
        chosen = chosen[chosen >= 0]
        assert (col_to_row >= 0).sum() == len(chosen)
        assert col_scores.double().sum().item() == pytest.approx(chosen.sum().item(), rel=1e-12)


def test_association_under_a_limit_is_bytetracks(backend, frames):
    """ByteTrack calls lapjv with a cost limit of 0.8 on one minus the IoU."""
    lap = pytest.importorskip("lap")
    detections, mask = padded(frames)
    box = corners(detections[..., :4])
    cost = 1 - torchvision.ops.box_iou(box[:-1], box[1:])
    found = backend(
        tkernels.linear_assignment, cost, limit=0.8, row_mask=mask[:-1], col_mask=mask[1:]
    )
    for i, row_to_col in enumerate(found.row_to_col):
        real = cost[i][mask[i]][:, mask[i + 1]].double().numpy()
        expected = lap.lapjv(real, extend_cost=True, cost_limit=0.8)[1]
        assert row_to_col[mask[i]].tolist() == expected.tolist(), i


def test_merging_the_detections_of_neighbouring_frames(backend, frames):
    """One person in four frames makes the clusters that suppression is for."""
    windows = [torch.cat(frames[i : i + 4]) for i in range(0, len(frames), 4)]
    detections, mask = padded(windows)
    box, scores = detections[..., :4], detections[..., 4]
    indices, counts = backend(tkernels.nms, box, scores, 0.5, mask=mask, fmt="xywh")
    assert counts.sum() < 0.6 * mask.sum()
    for window, kept, count in zip(windows, indices, counts, strict=True):
        assert_equal(kept[:count], torchvision.ops.nms(corners(window[:, :4]), window[:, 4], 0.5))


def test_suppression_by_class_on_coco(backend, data):
    images = {}
    for each in json.loads((data / "coco_results.json").read_text()):
        row = [*each["bbox"], each["score"], each["category_id"]]
        images.setdefault(each["image_id"], []).append(row)
    images = sorted(map(torch.tensor, images.values()), key=len)
    detections, mask = padded(images)
    box, scores, labels = detections[..., :4], detections[..., 4], detections[..., 5].long()
    indices, counts = backend(
        tkernels.nms, box, scores, 0.125, labels=labels, mask=mask, fmt="xywh"
    )
    assert counts.sum() < mask.sum()
    for image, kept, count in zip(images, indices, counts, strict=True):
        expected = torchvision.ops.batched_nms(
            corners(image[:, :4]), image[:, 4], image[:, 5], 0.125
        )
        assert_equal(kept[:count], expected)
