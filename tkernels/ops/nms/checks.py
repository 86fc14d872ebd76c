"""What `nms` accepts, and what it returns."""

import numbers
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes import checks as box_checks
from tkernels.runtime import checks, dtypes
from tkernels.runtime.plan import Result

MAX_BOXES = 2**20
"""In one image. The number of launches grows with N, and the work with its square."""


def count(max_out: Any) -> int | torch.SymInt | None:
    if max_out is None or type(max_out) is int or isinstance(max_out, torch.SymInt):
        return max_out
    if isinstance(max_out, bool) or not isinstance(max_out, numbers.Integral):
        raise TypeError(f"nms: max_out must be an integer or None, got {type(max_out).__name__}")
    return int(max_out)


def nms(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, mask: Tensor | None,
    iou_threshold: float, max_out: int | None, fmt: str,
) -> list[Result]:  # fmt: skip
    fn = "nms"
    box_checks.boxes(fn, "boxes", boxes)
    checks.option(fn, "fmt", fmt, box_checks.FORMATS)
    n = boxes.shape[-2]
    if isinstance(n, int) and n > MAX_BOXES:  # a symbolic size is checked when the call runs
        raise ValueError(f"{fn}: boxes must number at most {MAX_BOXES} an image, got {n}")
    if isinstance(max_out, int) and not 0 <= max_out <= checks.AXIS_LIMIT:
        raise ValueError(f"{fn}: max_out must be from 0 to 2^31 - 1, got {max_out}")

    batch = _by_box("scores", scores, dtypes.FLOATS, tuple(boxes.shape[:-2]), n)
    if labels is not None:
        batch = _by_box("labels", labels, dtypes.INTEGERS, batch, n)
    if mask is not None:
        batch = _by_box("mask", mask, (torch.bool,), batch, n)
    device = checks.same_device(fn, boxes=boxes, scores=scores, labels=labels, mask=mask)
    return [
        Result((*batch, n if max_out is None else max_out), torch.int64, device),
        Result(batch, torch.int64, device),
    ]


def _by_box(
    name: str, value: Tensor, allowed: tuple[torch.dtype, ...], batch: tuple[int, ...], n: int
) -> tuple[int, ...]:
    """Check a tensor with one entry for each box, and return the batch shape with it included."""
    checks.tensor("nms", name, value, allowed)
    if value.dim() == 0 or value.shape[-1] != n:
        raise ValueError(
            f"nms: {name} must have shape [..., {n}], one for each box, got {list(value.shape)}"
        )
    return checks.broadcast("nms", f"the batch axes of boxes and {name}", batch, value.shape[:-1])
