"""Task-aligned assignment and the focal loss, as detectors write them in torch.

YOLO's own assigner is AGPL, so a batched formulation of the same rule stands in for it.
"""

import math

import torch
from torch import Tensor


def _ciou(a: Tensor, b: Tensor) -> Tensor:
    """Coordinates are on the first axis."""
    (a_low, a_high), (b_low, b_high) = a.chunk(2), b.chunk(2)
    a_sides, b_sides = a_high - a_low, b_high - b_low
    common = (a_high.minimum(b_high) - a_low.maximum(b_low)).clamp(min=0).prod(0)
    iou = common / (a_sides.prod(0) + b_sides.prod(0) - common)
    diagonal = (a_high.maximum(b_high) - a_low.minimum(b_low)).square().sum(0)
    gap = ((a_low + a_high) - (b_low + b_high)).square().sum(0) / 4
    aspect = (torch.atan2(*a_sides) - torch.atan2(*b_sides)).square() * (4 / math.pi**2)
    return iou - gap / (diagonal + 1e-7) - aspect.square() / (1 - iou + aspect + 1e-7)


def task_aligned(
    gt: Tensor, labels: Tensor, points: Tensor, boxes: Tensor, scores: Tensor, real: Tensor,
    selects: bool, min_side: float = 16,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """With YOLO's settings, over `[B, G, A]`.

    Eager code is fastest if it `selects` the candidates, though that waits. Compiled code is not.
    """
    gt, boxes = gt.movedim(-1, 0), boxes.movedim(-1, 0)
    centres, halves = (gt[:2] + gt[2:]) / 2, (gt[2:] - gt[:2]).clamp(min=min_side) / 2
    gaps = (points.T[:, None, None] - centres[..., None]).abs_()
    inside = (gaps < (halves * real)[..., None]).all(0)
    if selects:
        pairs = image, row, point = inside.nonzero(as_tuple=True)
        overlap, metric = scores.new_zeros(2, *inside.shape)
        overlap[pairs] = ciou = _ciou(gt[:, image, row], boxes[:, image, point]).clamp(min=0)
        metric[pairs] = scores[image, point, labels[image, row]].sqrt() * ciou**6
    else:
        overlap = _ciou(gt[..., None], boxes[:, :, None]).clamp(min=0) * inside
        metric = scores.mT.take_along_dim(labels[..., None], 1).sqrt() * overlap**6
    best, at = metric.topk(10)
    picked = torch.zeros_like(inside).scatter_(2, at, best > 0)
    picks = picked.sum(1)
    box = torch.where(picks > 1, overlap.argmax(1), picked.byte().argmax(1)).where(picks > 0, -1)
    own = box[:, None] == torch.arange(real.shape[1], device=box.device)[:, None]
    metric = metric * own
    scale = (overlap * own).amax(2, keepdim=True) / (metric.amax(2, keepdim=True) + 1e-9)
    return box, (metric * scale).amax(1)


def focal_loss(logits: Tensor, labels: Tensor) -> Tensor:
    from torchvision.ops import sigmoid_focal_loss

    targets = labels[..., None] == torch.arange(logits.shape[-1], device=labels.device)
    return sigmoid_focal_loss(logits, targets.to(logits.dtype), reduction="none").sum((1, 2))
