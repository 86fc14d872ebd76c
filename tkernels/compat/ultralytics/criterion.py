"""The two modules inside YOLO's loss, with their signatures and no wait for the GPU."""

from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import rows_at
from tkernels.compat._replacing import eagerly, takes_cpu_path
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics.stock import changed_part
from tkernels.ops.matching.checks import MAX_TOPK

_LAST_BIN_MARGIN = 0.01  # keeps a distance below the last bin, so that it lies between two
_METRIC_EPS = 1e-9  # what `assign_task_aligned` adds to a box's highest metric
_LEAST_VARIANCE = 0.01  # what the rotated box loss adds along each axis of a box's Gaussian


def with_positive_sides(boxes: Tensor) -> Tensor:
    """A head without bins can predict a negative side, which YOLO's ProbIoU takes for positive."""
    return torch.cat([boxes[..., :2], boxes[..., 2:4].abs(), boxes[..., 4:]], -1)


def assigned(
    assigner: Any,
    scores: Tensor,
    boxes: Tensor,
    points: Tensor,
    gt_labels: Tensor,
    gt: Tensor,
    is_real: Tensor,
) -> tuple[Tensor, ...]:
    """Each point's class, box, target scores, whether it has a box, and that box's index."""
    is_rotated = gt.shape[-1] == 5
    indices, targets = tkernels.assign_task_aligned(
        gt,
        gt_labels,
        points,
        with_positive_sides(boxes) if is_rotated else boxes,
        scores,
        topk=assigner.topk,
        alpha=assigner.alpha,
        beta=assigner.beta,
        min_side=assigner.stride_val,
        gt_mask=is_real.squeeze(-1).bool(),
        topk2=None if assigner.topk2 == assigner.topk else assigner.topk2,
        fmt="cxcywha" if is_rotated else "xyxy",
    )
    rows = indices.clamp(min=0)
    labels = rows_at(gt_labels.long().clamp(min=0), rows)
    by_class = targets.new_zeros(scores.shape).scatter_(2, labels, targets[..., None])
    return labels.squeeze(2), rows_at(gt, rows), by_class, indices >= 0, rows


class Assigner(Mixin):
    replaces = ("forward",)

    @staticmethod
    def customised(part: Any) -> str | None:
        """The first thing that makes the part's rule another than ours, if there is one."""
        if changed := changed_part(part, ("TaskAlignedAssigner", "RotatedTaskAlignedAssigner")):
            return changed
        if part.eps != _METRIC_EPS:
            return "eps"
        return next(
            (x for x in ("topk", "topk2") if not 1 <= getattr(part, x, 0) <= MAX_TOPK), None
        )

    @torch.no_grad()
    def forward(
        self,
        pd_scores: Tensor,
        pd_bboxes: Tensor,
        anc_points: Tensor,
        gt_labels: Tensor,
        gt_bboxes: Tensor,
        mask_gt: Tensor,
        **extra: Tensor,
    ) -> tuple[Tensor, ...]:
        given = pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt
        if gt_bboxes.shape[1] == 0 or extra or eagerly(Assigner.customised)(self):
            return super().forward(*given, **extra)
        return assigned(self, *given)


def _blurred(boxes: Tensor) -> Tensor:
    """Rotated boxes whose Gaussians have the least variance added. A side s has s^2 / 12."""
    sides = (boxes[..., 2:4].square() + 12 * _LEAST_VARIANCE).sqrt()
    return torch.cat([boxes[..., :2], sides, boxes[..., 4:]], -1)


def _distances(points: Tensor, boxes: Tensor) -> Tensor:
    """From each point to the left, top, right and bottom of its box, along the box's own axes."""
    if boxes.shape[-1] == 4:
        return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)
    x, y = (points - boxes[..., :2]).unbind(-1)
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    from_centre = torch.stack([x * cos + y * sin, y * cos - x * sin], -1)
    halves = boxes[..., 2:4] / 2
    return torch.cat([halves + from_centre, halves - from_centre], -1)


def _distribution_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross entropy with the two bins beside a distance (arXiv 2006.04388), as a point's mean."""
    log_chances = logits.unflatten(-1, (4, -1)).log_softmax(-1, dtype=distances.dtype)
    distances = distances[..., None].clamp(0, log_chances.shape[-1] - 1 - _LAST_BIN_MARGIN)
    below = distances.long()
    bins = torch.cat([below, below + 1], -1)
    shares = 1 - (distances - bins).abs()
    return (log_chances.gather(-1, bins) * shares).sum((-2, -1)) / -4


def box_losses(
    predicted: Tensor,
    boxes: Tensor,
    points: Tensor,
    true_boxes: Tensor,
    target_scores: Tensor,
    total: Tensor,
    is_foreground: Tensor,
    image_size: Tensor,
    strides: Tensor,
) -> tuple[Tensor, Tensor]:
    """The losses of the overlaps and of the distances, which are `predicted` as such or in bins.

    Selecting the foreground would wait, so all points are computed, and the others weigh 0.
    """
    weight = target_scores.sum(-1) * is_foreground / total
    # 0 times whatever the background holds could be NaN.
    predicted, boxes, true_boxes = (
        x.where(is_foreground[..., None], 0) for x in (predicted, boxes, true_boxes)
    )
    if boxes.shape[-1] == 4:
        overlap = tkernels.box_iou_loss(boxes, true_boxes, mode="ciou")
    else:
        pair = _blurred(boxes.to(true_boxes.dtype)), _blurred(true_boxes)
        overlap = tkernels.box_iou_loss(*pair, "cxcywha", mode="probiou")
    distances = _distances(points, true_boxes).to(overlap.dtype)
    if predicted.shape[-1] > 4:
        spread = _distribution_loss(predicted, distances)
    else:  # L1, in shares of the image's width and height
        pixels = ((predicted - distances).abs() * strides).unflatten(-1, (2, 2))
        spread = (pixels / image_size.flip(0)).mean((-2, -1))
    return (overlap * weight).sum(), (spread * weight).sum()


class BoxLoss(Mixin):
    replaces = ("forward",)

    @staticmethod
    def customised(part: Any) -> str | None:
        """The first thing that makes the part's rule another than ours, if there is one."""
        if changed := changed_part(part, ("BboxLoss", "RotatedBboxLoss")):
            return changed
        if getattr(part, "floor", _LEAST_VARIANCE) != _LEAST_VARIANCE:
            return "floor"
        return None if part.dfl_loss is None else changed_part(part.dfl_loss, ("DFLoss",))

    def forward(
        self,
        pred_dist: Tensor,
        pred_bboxes: Tensor,
        anchor_points: Tensor,
        target_bboxes: Tensor,
        target_scores: Tensor,
        target_scores_sum: Tensor,
        fg_mask: Tensor,
        imgsz: Tensor,
        stride: Tensor,
    ) -> tuple[Tensor, Tensor]:
        targets = target_bboxes, target_scores, target_scores_sum, fg_mask
        is_stock = (
            takes_cpu_path(pred_dist)
            or eagerly(BoxLoss.customised)(self)
            or pred_dist.shape[-1] != 4 * getattr(self.dfl_loss, "reg_max", 1)
        )
        run: Any = super().forward if is_stock else box_losses
        return run(pred_dist, pred_bboxes, anchor_points, *targets, imgsz, stride)
