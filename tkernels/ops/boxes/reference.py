"""Box overlap in plain torch: the CPU path and the definition. It is differentiable as written."""

import math

import torch
from torch import Tensor

from tkernels.runtime import dtypes


def box_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    offset: float | None,
    eps: float,
    fmt: str,
    mode: str,
    aligned: bool,
    out_dtype: torch.dtype | None,
) -> Tensor:
    dtype = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    if not aligned:
        boxes1, boxes2 = boxes1.unsqueeze(-2), boxes2.unsqueeze(-3)
    value = _overlap(
        _corners(boxes1.to(dtype), fmt), _corners(boxes2.to(dtype), fmt), offset, eps, mode
    )
    return value.to(out_dtype or dtype)


def _corners(boxes: Tensor, fmt: str) -> tuple[Tensor, ...]:
    # Contiguous coordinates let the N x M operations that follow vectorise.
    x, y, u, v = boxes.movedim(-1, 0).contiguous()
    if fmt == "xywh":
        return x, y, x + u, y + v
    if fmt == "cxcywh":
        return x - 0.5 * u, y - 0.5 * v, x + 0.5 * u, y + 0.5 * v
    return x, y, u, v


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or 0 where b is 0. A NaN in `a` stays."""
    return a / torch.where(b == 0, math.inf, b)


def _overlap(
    a: tuple[Tensor, ...], b: tuple[Tensor, ...], offset: float | None, eps: float, mode: str
) -> Tensor:
    def lengths(x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> tuple[Tensor, Tensor]:
        width, height = x2 - x1, y2 - y1
        return (width, height) if offset is None else (width + offset, height + offset)

    def sides(*corners: Tensor) -> tuple[Tensor, Tensor]:
        width, height = lengths(*corners)
        return width.clamp(min=0), height.clamp(min=0)

    high, low = torch.maximum, torch.minimum
    area_a, area_b = torch.mul(*sides(*a)), torch.mul(*sides(*b))
    common = torch.mul(*sides(high(a[0], b[0]), high(a[1], b[1]), low(a[2], b[2]), low(a[3], b[3])))
    if mode == "iof":
        return _ratio(common, area_a)
    union = area_a + area_b - common
    iou = _ratio(common, union)
    if mode == "iou":
        return iou

    width, height = sides(low(a[0], b[0]), low(a[1], b[1]), high(a[2], b[2]), high(a[3], b[3]))
    if mode == "giou":
        hull = width * height
        return iou - _ratio(hull - union, hull)
    dx = (a[0] + a[2]) * 0.5 - (b[0] + b[2]) * 0.5
    dy = (a[1] + a[3]) * 0.5 - (b[1] + b[3]) * 0.5
    diou = iou - _ratio(dx * dx + dy * dy, width * width + height * height + eps)
    if mode == "diou":
        return diou

    turn = _angle(*lengths(*a)) - _angle(*lengths(*b))
    aspect = 4 / math.pi**2 * (turn * turn)
    return diou - _ratio(aspect, 1 - iou + aspect + eps).detach() * aspect


def _angle(width: Tensor, height: Tensor) -> Tensor:
    """atan(width / height); 0 for a point, with a finite gradient."""
    point, sign = (width == 0) & (height == 0), torch.where(height < 0, -1, 1)
    return torch.atan2(width * sign, torch.where(point, 1, height * sign))
