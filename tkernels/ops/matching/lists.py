"""Pads lists of boxes, one tensor an image, into batches, with no torch call for each image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes import checks
from tkernels.runtime import checks as shared_checks
from tkernels.runtime import dtypes
from tkernels.runtime.host import send

_FN = "assign_boxes"
_LISTS = (list, tuple)

HOST_MASK_ELEMENTS = 2**14
"""A mask up to this size is made on the host, which saves two launches."""


def as_batch(gt: Any, anchors: Any, gt_mask: Any, anchor_mask: Any, fmt: Any) -> tuple[Any, ...]:
    """`gt`, `anchors` and their masks, with any list of boxes turned into a batch and a mask."""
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
            has_batch = isinstance(gt, Tensor) and gt.shape[:-2] == (len(anchors),)
            anchors = anchors[0] if has_batch else anchors[0].expand(len(anchors), -1, -1)
        else:
            anchors = torch.stack(list(anchors))
    return gt, anchors, gt_mask, anchor_mask


def _counts(
    name: str, images: Sequence[Tensor], mask_name: str, mask: Any, numbers: int
) -> list[int]:
    if mask is not None:
        raise ValueError(f"{_FN}: {mask_name} must be None when {name} is a list, got a mask")
    counts, device = [], getattr(images[0], "device", None) if images else None
    for number, boxes in enumerate(images):
        shape = boxes.shape if isinstance(boxes, Tensor) else ()
        if len(shape) != 2 or shape[1] != numbers or boxes.device != device:
            checks.boxes(_FN, f"{name}[{number}]", boxes, 2, numbers)
            shared_checks.rank(_FN, f"{name}[{number}]", boxes, 2, f"[n, {numbers}]")
            shared_checks.same_device(_FN, (f"{name}[0]", f"{name}[{number}]"), images[0], boxes)
        counts.append(shape[0])
    return counts


def _padded(
    images: Sequence[Tensor], counts: list[int], numbers: int, other: Any
) -> tuple[Tensor, Tensor]:
    """Boxes `[B, most, numbers]` and their mask. `other` lends its device to an empty list.

    The padding is not filled: a masked box may hold anything.
    """
    width = max([0, *counts])
    like = images[0] if images else other if isinstance(other, Tensor) else torch.empty(0)
    if width == 0:
        boxes = like.new_zeros(len(counts), 0, numbers)
        return boxes, like.new_zeros(len(counts), 0, dtype=torch.bool)
    if len(kinds := {each.dtype for each in images}) > 1:  # cat could round integers to a half type
        images = [each.to(dtypes.working_float(*kinds)) for each in images]
    missing = [width - count for count in counts]
    padding = images[0].new_empty(sum(missing), numbers).split_with_sizes(missing)
    boxes = torch.cat([part for pair in zip(images, padding, strict=True) for part in pair])
    return boxes.view(len(counts), width, numbers), _mask(counts, width, like.device)


def _mask(counts: list[int], width: int, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling() or len(counts) * width > HOST_MASK_ELEMENTS:
        ends = send(torch.tensor(counts, device="cpu").unsqueeze(1), device)
        return torch.arange(width, device=device) < ends
    return send(torch.from_numpy(np.arange(width) < np.array(counts)[:, None]), device)
