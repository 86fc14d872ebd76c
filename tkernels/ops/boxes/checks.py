"""What the box operators accept, and what they return."""

import torch
from torch import Tensor

from tkernels.runtime import checks, dtypes
from tkernels.runtime.plan import Result

FORMATS = ("xyxy", "xywh", "cxcywh")
MODES = ("iou", "iof", "giou", "diou", "ciou")
COORDINATES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED)


def boxes(fn: str, name: str, value: Tensor, rank: int = 2) -> None:
    checks.tensor(fn, name, value, COORDINATES)
    checks.min_rank(fn, name, value, rank, "[..., N, 4]")
    if value.shape[-1] != 4:
        raise ValueError(
            f"{fn}: {name} must have 4 coordinates in its last axis, got shape "
            f"{list(value.shape)}; if more columns follow them, pass {name}[..., :4]"
        )


def box_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    offset: float | None,
    eps: float,
    fmt: str,
    mode: str,
    aligned: bool,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    fn = "box_iou"
    boxes(fn, "boxes1", boxes1)
    boxes(fn, "boxes2", boxes2)
    checks.option(fn, "fmt", fmt, FORMATS)
    checks.option(fn, "mode", mode, MODES)
    if out_dtype is not None:
        checks.dtype(fn, "out_dtype", out_dtype, dtypes.FLOATS)
    device = checks.same_device(fn, boxes1=boxes1, boxes2=boxes2)
    what = "the batch axes of boxes1 and boxes2"
    batch = checks.broadcast(fn, what, boxes1.shape[:-2], boxes2.shape[:-2])
    n, m = boxes1.shape[-2], boxes2.shape[-2]
    shape = checks.broadcast(fn, "aligned box counts", [n], [m]) if aligned else (n, m)
    dtype = out_dtype or dtypes.working_float(boxes1.dtype, boxes2.dtype)
    return [Result((*batch, *shape), dtype, device)]
