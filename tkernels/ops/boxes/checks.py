"""What the box operators accept, and what they return."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.matching import checks as matching_checks
from tkernels.runtime import checks, dtypes
from tkernels.runtime.plan import Result

FORMATS = ("xyxy", "xywh", "cxcywh")
MODES = ("iou", "iof", "giou", "diou", "ciou")
COORDINATES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED)


def boxes(fn: str, name: str, value: Tensor, rank: int = 2) -> None:
    checks.tensor(fn, name, value, COORDINATES)
    checks.min_rank(fn, name, value, rank, "[..., N, 4]" if rank == 2 else "[..., 4]")
    if value.shape[-1] != 4:
        raise ValueError(
            f"{fn}: {name} must have 4 coordinates in its last axis, got shape "
            f"{list(value.shape)}; if more columns follow them, pass {name}[..., :4]"
        )


def box_iou(
    boxes1: Tensor, boxes2: Tensor, offset: float | None, eps: float,
    fmt: str, mode: str, pairing: str, out_dtype: torch.dtype | None,
) -> list[Result]:  # fmt: skip
    """`pairing` is "pairwise", "aligned", or "loss", which is aligned too."""
    fn, first, second = (
        ("box_iou_loss", "pred", "target") if pairing == "loss" else ("box_iou", "boxes1", "boxes2")
    )
    own_axes = 2 if pairing == "pairwise" else 1
    boxes(fn, first, boxes1, own_axes)
    boxes(fn, second, boxes2, own_axes)
    checks.option(fn, "fmt", fmt, FORMATS)
    checks.option(fn, "mode", mode, MODES)
    if out_dtype is not None:
        checks.dtype(fn, "out_dtype", out_dtype, dtypes.FLOATS)
    device = checks.same_device(fn, **{first: boxes1, second: boxes2})
    what = f"the leading axes of {first} and {second}"
    shape = checks.broadcast(fn, what, boxes1.shape[:-own_axes], boxes2.shape[:-own_axes])
    if pairing == "pairwise":
        shape = (*shape, boxes1.shape[-2], boxes2.shape[-2])
    return [Result(shape, out_dtype or dtypes.working_float(boxes1.dtype, boxes2.dtype), device)]


def box_iou_backward(grad: Tensor, boxes1: Tensor, boxes2: Tensor, *options: Any) -> list[Result]:
    (forward,) = box_iou(boxes1, boxes2, *options[:-2], None)  # type: ignore[call-arg]
    if tuple(grad.shape) != forward.shape:
        raise ValueError(
            f"box_iou: grad must have shape {list(forward.shape)}, got {list(grad.shape)}"
        )
    return [
        Result(tuple(x.shape), x.dtype, forward.device)
        if wanted
        else Result((0,), forward.dtype, forward.device)
        for x, wanted in zip((boxes1, boxes2), options[-2:], strict=True)
    ]


def assign_boxes(
    gt: Tensor, anchors: Tensor, gt_mask: Tensor | None, anchor_mask: Tensor | None, *options: Any
) -> list[Result]:
    fn = "assign_boxes"
    *_, force, fmt = options
    boxes(fn, "gt", gt)
    boxes(fn, "anchors", anchors)
    checks.option(fn, "force", force, matching_checks.FORCES)
    checks.option(fn, "fmt", fmt, FORMATS)
    checks.axis_limit(fn, "the number of boxes in gt", gt.shape[-2])
    checks.axis_limit(fn, "the number of anchors", anchors.shape[-2])
    batch = checks.broadcast(
        fn, "the batch axes of gt and anchors", gt.shape[:-2], anchors.shape[:-2]
    )
    matching_checks.mask(fn, "gt_mask", gt_mask, batch, gt.shape[-2])
    matching_checks.mask(fn, "anchor_mask", anchor_mask, batch, anchors.shape[-2])
    device = checks.same_device(
        fn, gt=gt, anchors=anchors, gt_mask=gt_mask, anchor_mask=anchor_mask
    )
    shape = (*batch, anchors.shape[-2])
    return [
        Result(shape, torch.int64, device),
        Result(shape, dtypes.working_float(gt.dtype, anchors.dtype), device),
    ]
