"""Pads lists of boxes, one tensor an image, into batches, with no torch call for each image."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes import checks
from tkernels.runtime import checks as shared_checks
from tkernels.runtime import dtypes
from tkernels.runtime.host import send

_FN = "assign_boxes"
_LISTS = (list, tuple)


def as_batch(gt: Any, anchors: Any, gt_mask: Any, anchor_mask: Any, fmt: Any) -> tuple[Any, ...]:
    """The first four arguments, with no list among them."""
    gt_listed, anchors_listed = isinstance(gt, _LISTS), isinstance(anchors, _LISTS)
    numbers = checks.numbers_of(_FN, fmt) if gt_listed or anchors_listed else 0
    if gt_listed and anchors_listed and len(gt) != len(anchors):
        raise ValueError(f"{_FN}: anchors must have {len(gt)} images like gt, got {len(anchors)}")
    if gt_listed:
        counts = _counts("gt", gt, "gt_mask", gt_mask, numbers)
        gt, gt_mask = _padded(gt, counts, numbers, anchors)
    if anchors_listed:
        counts = _counts("anchors", anchors, "anchor_mask", anchor_mask, numbers)
        if not counts or min(counts) != max(counts):
            anchors, anchor_mask = _padded(anchors, counts, numbers, gt)
        elif all(each is anchors[0] for each in anchors):
            anchors = anchors[0].expand(len(anchors), -1, -1)
        else:
            anchors = torch.stack(list(anchors))
    return gt, anchors, gt_mask, anchor_mask


def _counts(
    name: str, images: Sequence[Tensor], mask_name: str, mask: Any, numbers: int
) -> list[int]:
    if mask is not None:
        raise ValueError(f"{_FN}: {mask_name} must be None when {name} is a list, got a mask")
    for number, boxes in enumerate(images):
        regular = isinstance(boxes, Tensor) and boxes.dim() == 2 and boxes.shape[1] == numbers
        if not regular or boxes.device != images[0].device:
            checks.boxes(_FN, f"{name}[{number}]", boxes, 2, numbers)
            shared_checks.rank(_FN, f"{name}[{number}]", boxes, 2, f"[n, {numbers}]")
            shared_checks.same_device(_FN, (f"{name}[0]", f"{name}[{number}]"), images[0], boxes)
    return [boxes.shape[0] for boxes in images]


def _padded(
    images: Sequence[Tensor], counts: list[int], numbers: int, other: Any
) -> tuple[Tensor, Tensor]:
    """Boxes `[B, most, numbers]` and their mask. `other` lends its device to an empty list."""
    width = max([0, *counts])
    like = images[0] if images else other if isinstance(other, Tensor) else torch.empty(0)
    if sum(counts) == 0:
        boxes = like.new_zeros(len(counts), width, numbers)
        return boxes, like.new_zeros(len(counts), width, dtype=torch.bool)
    if any(each.dtype != like.dtype for each in images):  # cat could round integers to a half type
        wide = dtypes.working_float(*(each.dtype for each in images))
        images = [each.to(wide) for each in images]
    bounds = torch.tensor([0, *itertools.accumulate(counts)], device="cpu")
    bounds = send(bounds, like.device).unsqueeze(1)
    rows = bounds[:-1] + torch.arange(width, device=like.device)
    return torch.cat(list(images))[rows.clamp(max=sum(counts) - 1)], rows < bounds[1:]
