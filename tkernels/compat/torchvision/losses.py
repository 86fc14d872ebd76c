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
from tkernels.compat._ragged import alike, joined, stacked
from tkernels.compat.torchvision.assignment import has_a_label_a_box, matched_rows, true_boxes
from tkernels.compat.torchvision.geometry import Targets
from tkernels.compat.torchvision.stock import Replacement, or_stock

Outputs = dict[str, Tensor]


def _has_a_label_a_box(targets: Targets) -> bool:
    return has_a_label_a_box([x["boxes"] for x in targets], [x["labels"] for x in targets])


def _all_labels(targets: Targets) -> Tensor:
    """All images' labels, in the order of `joined(true_boxes(targets))`.

    So `matched_rows` indexes both.
    """
    return joined(alike([target["labels"] for target in targets])).long()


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

    @staticmethod
    def changed_setting(part: Any) -> str | None:
        return None if part.BETWEEN_THRESHOLDS == -2 else "BETWEEN_THRESHOLDS"

    @or_stock
    def compute_loss(self, targets: Targets, head_outputs: Outputs, matched_idxs: Any) -> Tensor:
        if not _has_a_label_a_box(targets):
            return NotImplemented
        matched, logits = stacked(matched_idxs), head_outputs["cls_logits"]
        # To torchvision a label is an index, so a negative one counts from the last class.
        classes = torch.arange(logits.shape[2], device=logits.device)[_all_labels(targets)]
        foreground, labels = matched >= 0, classes[matched_rows(true_boxes(targets), matched)]
        sums = tkernels.focal_loss(logits, torch.where(foreground, labels, matched, out=labels))
        return _mean_of_images(sums, foreground)


class RetinaNetRegression(Replacement):
    replaces = ("compute_loss",)

    @or_stock
    def compute_loss(
        self, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: Any
    ) -> Tensor:
        matched, codes, kind = (
            stacked(matched_idxs),
            head_outputs["bbox_regression"],
            self._loss_type,
        )
        images = true_boxes(targets)
        foreground, boxes = matched >= 0, joined(images)[matched_rows(images, matched)]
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

    @or_stock
    def compute_loss(
        self, targets: Targets, head_outputs: Outputs, anchors: list[Tensor], matched_idxs: Any
    ) -> Outputs:
        if not _has_a_label_a_box(targets):
            return NotImplemented
        matched, points = stacked(matched_idxs), stacked(anchors)
        rows = matched_rows(images := true_boxes(targets), matched)
        labels = _all_labels(targets).clamp_(min=-1)[rows]  # any negative one is the background
        labels.masked_fill_(matched < 0, -1)
        foreground, boxes = labels >= 0, joined(images)[rows]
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
        rows = matched_rows(images := true_boxes(targets), matched)
        foreground, labels, boxes = matched >= 0, _all_labels(targets)[rows], joined(images)[rows]
        errors = _code_errors(self.box_coder, codes, boxes, stacked(anchors), foreground)

        labels, logits = labels * foreground, head_outputs["cls_logits"].flatten(0, 1)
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
