"""The losses of torchvision's dense detectors, for the whole batch at once.

Selecting the foreground would wait for the GPU, so every anchor is computed and the others are
masked. The mask comes before the loss, which keeps whatever they predict out of the gradient too.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tkernels
from tkernels.compat._ragged import joined, stacked
from tkernels.compat.torchvision.assignment import matched_rows
from tkernels.compat.torchvision.geometry import Targets
from tkernels.compat.torchvision.stock import Replacement, or_stock
from tkernels.runtime import dtypes

Outputs = dict[str, Tensor]


def _has_a_label_a_box(targets: Targets) -> bool:
    """Stock code also takes a label that is left over, as some loaders give an empty image."""
    return all(
        x["labels"].shape == x["boxes"].shape[:1] and x["labels"].dtype in dtypes.INDICES
        for x in targets
    )


def _of_matched(targets: Targets, matched: Tensor, *names: str) -> list[Tensor]:
    """Each anchor's entry under each name. For the background it is some other box's, or zeros."""
    rows = matched_rows([target[names[0]] for target in targets], matched)
    return [joined([target[name] for target in targets])[rows] for name in names]


def _code_errors(
    coder: Any, codes: Tensor, boxes: Tensor, anchors: Tensor, foreground: Tensor
) -> Tensor:
    wanted = coder.encode_single(boxes.flatten(0, 1), anchors.flatten(0, 1)).view_as(codes)
    return (codes - wanted).where(foreground[..., None], 0)


def _smooth_l1(errors: Tensor) -> Tensor:
    return functional.smooth_l1_loss(
        errors, errors.new_zeros(()).expand_as(errors), reduction="none"
    )


def _mean_of_images(sums: Tensor, foreground: Tensor) -> Tensor:
    return (sums / foreground.sum(1).clamp(min=1)).mean()


class RetinaNetClassification(Replacement):
    replaces = ("compute_loss",)
    inlines = ("sigmoid_focal_loss",)

    @or_stock
    def compute_loss(self, targets: Targets, head_outputs: Outputs, matched_idxs: Any) -> Tensor:
        if not _has_a_label_a_box(targets):
            return NotImplemented
        matched = stacked(matched_idxs)
        foreground, (labels,) = matched >= 0, _of_matched(targets, matched, "labels")
        sums = tkernels.focal_loss(head_outputs["cls_logits"], labels.where(foreground, matched))
        return _mean_of_images(sums, foreground)


class RetinaNetRegression(Replacement):
    replaces = ("compute_loss",)
    inlines = (
        "_box_loss",
        "det_utils.generalized_box_iou_loss",
        "det_utils.distance_box_iou_loss",
        "det_utils.complete_box_iou_loss",
    )

    @or_stock
    def compute_loss(
        self, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: Any
    ) -> Tensor:
        matched, codes, kind = (
            stacked(matched_idxs),
            head_outputs["bbox_regression"],
            self._loss_type,
        )
        foreground, (boxes,) = matched >= 0, _of_matched(targets, matched, "boxes")
        if kind in ("l1", "smooth_l1"):
            errors = _code_errors(self.box_coder, codes, boxes, stacked(anchors), foreground)
            losses = errors.abs() if kind == "l1" else _smooth_l1(errors)
        elif kind in ("giou", "diou", "ciou"):
            codes = codes.where(foreground[..., None], 0).flatten(0, 1)
            predicted = self.box_coder.decode_single(codes, stacked(anchors).flatten(0, 1))
            losses = tkernels.box_iou_loss(predicted.view_as(boxes), boxes, mode=kind)
            losses = losses.where(foreground, 0)
        else:
            return NotImplemented
        return _mean_of_images(losses.flatten(1).sum(1), foreground)


class FCOSLoss(Replacement):
    replaces = ("compute_loss",)
    inlines = ("sigmoid_focal_loss", "generalized_box_iou_loss")

    @or_stock
    def compute_loss(
        self, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: Any
    ) -> Outputs:
        if not _has_a_label_a_box(targets):
            return NotImplemented
        matched, points = stacked(matched_idxs), stacked(anchors)
        labels, boxes = _of_matched(targets, matched, "labels", "boxes")
        labels = labels.long().masked_fill_(matched < 0, -1)
        foreground = labels >= 0
        codes = head_outputs["bbox_regression"].where(foreground[..., None], 0)
        overlap = tkernels.box_iou_loss(self.box_coder.decode(codes, points), boxes)

        near, far = self.box_coder.encode(points, boxes).unflatten(-1, (2, 2)).aminmax(dim=-2)
        centreness = functional.binary_cross_entropy_with_logits(
            head_outputs["bbox_ctrness"].squeeze(2).where(foreground, 0),
            torch.mul(*(near / far).unbind(-1)).sqrt().where(foreground, 0),
            reduction="none",
        )
        count = foreground.sum().clamp(min=1)
        return {
            "classification": tkernels.focal_loss(head_outputs["cls_logits"], labels).sum() / count,
            "bbox_regression": overlap.where(foreground, 0).sum() / count,
            "bbox_ctrness": centreness.where(foreground, 0).sum() / count,
        }


class SSDLoss(Replacement):
    replaces = ("compute_loss",)

    @or_stock
    def compute_loss(
        self, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: Any
    ) -> Outputs:
        if not _has_a_label_a_box(targets):
            return NotImplemented
        matched, codes = stacked(matched_idxs), head_outputs["bbox_regression"]
        foreground, (labels, boxes) = matched >= 0, _of_matched(targets, matched, "labels", "boxes")
        errors = _code_errors(self.box_coder, codes, boxes, stacked(anchors), foreground)

        labels, logits = labels.long() * foreground, head_outputs["cls_logits"].flatten(0, 1)
        losses = functional.cross_entropy(logits, labels.flatten(), reduction="none").view_as(
            labels
        )
        positive = labels > 0
        # Hard negative mining: the worst of the background, in proportion to the objects.
        worst_first = losses.detach().masked_fill(positive, -math.inf).argsort(1, descending=True)
        wanted = self.neg_to_pos_ratio * positive.sum(1, keepdim=True)
        is_hard = torch.arange(labels.shape[1], device=labels.device) < wanted
        hard = torch.empty_like(is_hard).scatter_(1, worst_first, is_hard)
        count = foreground.sum().clamp(min=1)
        return {
            "bbox_regression": _smooth_l1(errors).sum() / count,
            "classification": (losses.where(positive, 0) + losses.where(hard, 0)).sum() / count,
        }
