"""Two parts of YOLO's loss, with its signatures and no wait for the GPU."""

from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._patches import Library
from tkernels.compat._ragged import rows_at
from tkernels.compat._replacing import eagerly, takes_cpu_path
from tkernels.compat._switching import Mixin, own_class

_LAST_BIN_MARGIN = 0.01  # keeps a distance below the last bin, so that it lies between two
_METRIC_EPS = 1e-9  # what `assign_task_aligned` adds to a box's highest metric

_ULTRALYTICS = Library(
    followed=tuple(f"ultralytics.utils.{name}" for name in ("loss", "metrics", "ops", "tal")),
    called=("ultralytics", "torch"),
    decorator=torch.no_grad(),
)


def _changed(part: Any, original: str) -> str | None:
    """What keeps `part` from being an unpatched object of the class named `original`.

    `forward` may be patched on `part` itself: that patch runs before ours.
    """
    cls = own_class("accelerate", part)
    if cls.__name__ != original or not _ULTRALYTICS.defines(cls):
        return cls.__name__
    methods = [x for x in vars(cls) if x != "__init__" and callable(getattr(cls, x))]
    patched = (name for name in methods if name in vars(part) and name != "forward")
    return next(patched, None) or _ULTRALYTICS.changed_method(cls, methods)


class Assigner(Mixin):
    replaces = ("forward",)

    @staticmethod
    def customised(part: Any) -> str | None:
        """The first thing that makes the part's rule another than ours, if there is one."""
        if changed := _changed(part, "TaskAlignedAssigner"):
            return changed
        settings = {"topk2": part.topk, "eps": _METRIC_EPS}
        return next((x for x, ours in settings.items() if getattr(part, x, ours) != ours), None)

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
        """Each point's class, box, target scores, whether it has a box, and that box's index."""
        if gt_bboxes.shape[1] == 0 or extra or eagerly(Assigner.customised)(self):
            return super().forward(
                pd_scores, pd_bboxes, anc_points, gt_labels, gt_bboxes, mask_gt, **extra
            )
        indices, scores = tkernels.assign_task_aligned(
            gt_bboxes,
            gt_labels,
            anc_points,
            pd_bboxes,
            pd_scores,
            topk=self.topk,
            alpha=self.alpha,
            beta=self.beta,
            min_side=self.stride_val,
            gt_mask=mask_gt.squeeze(-1).bool(),
        )
        rows = indices.clamp(min=0)
        labels = rows_at(gt_labels.long().clamp(min=0), rows)
        by_class = scores.new_zeros(pd_scores.shape).scatter_(2, labels, scores[..., None])
        return labels.squeeze(2), rows_at(gt_bboxes, rows), by_class, indices >= 0, rows


class BoxLoss(Mixin):
    replaces = ("forward",)

    @staticmethod
    def customised(part: Any) -> str | None:
        """The first thing that makes the part's rule another than ours, if there is one."""
        if changed := _changed(part, "BboxLoss"):
            return changed
        return "L1 loss" if part.dfl_loss is None else _changed(part.dfl_loss, "DFLoss")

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
        """The CIoU loss and the distribution focal loss (arXiv 2006.04388).

        Selecting the foreground would wait, so all points are computed, and the others weigh 0.
        """
        if takes_cpu_path(pred_dist) or eagerly(BoxLoss.customised)(self):
            targets = target_bboxes, target_scores, target_scores_sum, fg_mask
            return super().forward(pred_dist, pred_bboxes, anchor_points, *targets, imgsz, stride)
        weight = target_scores.sum(-1) * fg_mask / target_scores_sum
        # 0 times whatever the background predicts could be NaN.
        pred_bboxes, pred_dist = (x.where(fg_mask[..., None], 0) for x in (pred_bboxes, pred_dist))
        overlap = tkernels.box_iou_loss(pred_bboxes, target_bboxes, mode="ciou")

        log_chances = pred_dist.unflatten(-1, (4, -1)).log_softmax(-1, dtype=overlap.dtype)
        low, high = target_bboxes.chunk(2, -1)
        distance = torch.cat([anchor_points - low, high - anchor_points], -1)[..., None]
        distance = distance.clamp(0, log_chances.shape[-1] - 1 - _LAST_BIN_MARGIN)
        below = distance.long()
        bins = torch.cat([below, below + 1], -1)
        shares = 1 - (distance - bins).abs()
        spread = (log_chances.gather(-1, bins) * shares).sum((-2, -1)) / -4
        return (overlap * weight).sum(), (spread * weight).sum()
