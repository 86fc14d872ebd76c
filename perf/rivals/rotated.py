"""Rotated boxes in vectorised torch and in torchvision. All take "cxcywhr"."""

import numpy as np
import torch
from torch import Tensor

from ..workload import Contender

_ROWS = 2**24  # pairs whose circles are compared at a time


def corners(boxes: Tensor, origin: Tensor) -> Tensor:
    """`[n, 4, 2]`."""
    angle, half = -boxes[:, 4].deg2rad(), boxes[:, 2:4] / 2
    cos, sin = angle.cos(), angle.sin()
    u, v = torch.stack([cos, sin], 1) * half[:, :1], torch.stack([-sin, cos], 1) * half[:, 1:]
    return (boxes[:, None, :2] - origin[:, None]) + torch.stack([-u - v, u - v, u + v, v - u], 1)


def _cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _within(own: Tensor, other: Tensor) -> Tensor:
    """Twice the area that the parts of `own`'s edges inside `other` sweep around the origin."""
    edges, sides = own.roll(-1, 1) - own, (other.roll(-1, 1) - other)[:, None]
    depth = _cross(sides, own[:, :, None] - other[:, None])
    rate = _cross(sides, edges[:, :, None])
    crossing = -depth / rate
    start = crossing.where(rate >= 0, 0).amax(2).clamp(min=0)
    end = crossing.where(rate < 0, 1).amin(2).clamp(max=1)
    return ((end - start).relu() * _cross(own, edges)).sum(1)


def aligned(a: Tensor, b: Tensor) -> Tensor:
    """Each box's edges, clipped to the other. No two edges may lie on one line."""
    first, second = corners(a, a[:, :2]), corners(b, a[:, :2])
    common = (_within(first, second) + _within(second, first)) / 2
    return common / (a[:, 2] * a[:, 3] + b[:, 2] * b[:, 3] - common)


def _near(a: Tensor, b: Tensor) -> Tensor:
    """`[2, pairs]`: those whose circles meet."""
    reach_a, reach_b = (x[:, 2:4].norm(dim=1) / 2 for x in (a, b))
    found, step = [], max(_ROWS // len(b), 1)
    for first in range(0, len(a), step):
        rows = slice(first, first + step)
        distance = torch.hypot(a[rows, :1] - b[:, 0], a[rows, 1:2] - b[:, 1])
        pairs = (distance < reach_a[rows, None] + reach_b).nonzero()
        pairs[:, 0] += first
        found.append(pairs)
    return torch.cat(found).T


def _matrix(a: Tensor, b: Tensor) -> Tensor:
    rows, cols = _near(a, b)
    return a.new_zeros(len(a), len(b)).index_put_((rows, cols), aligned(a[rows], b[cols]))


def nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Overlaps on the device, and the serial rule on the host."""
    order = scores.argsort(descending=True)
    boxes = boxes[order]
    pairs = _near(boxes, boxes)
    pairs = pairs[:, pairs[0] < pairs[1]]
    better, worse = pairs[:, aligned(boxes[pairs[0]], boxes[pairs[1]]) > threshold].cpu().numpy()
    starts, kept = np.searchsorted(better, np.arange(len(boxes) + 1)), np.ones(len(boxes), bool)
    for box in np.unique(better).tolist():
        if kept[box]:
            kept[worse[starts[box] : starts[box + 1]]] = False
    return order[torch.from_numpy(kept).to(order.device)]


def _of_torchvision(a: Tensor, b: Tensor) -> Tensor:
    import torchvision

    return torchvision.ops.box_iou(a, b, "cxcywhr")


class _Torchvision(Contender):
    def lacks(self) -> str | None:
        if (lack := super().lacks()) or hasattr(torch.ops.torchvision, "box_iou_rotated"):
            return lack
        return "needs a torchvision that has rotated IoU"


MATRIX = Contender("torch", _matrix)
TORCHVISION = _Torchvision("torchvision", _of_torchvision, "torchvision")
