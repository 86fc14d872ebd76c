"""Box overlap in plain torch: the CPU path and the definition. It is differentiable as written."""

import math

import torch
from torch import Tensor

from tkernels.runtime import dtypes, guard

NEGLIGIBLE = {torch.float32: 2.0**-103, torch.float64: 2.0**-970}
"""No gradient passes through a smaller denominator, whose inverse would soon overflow."""


def box_iou(
    boxes1: Tensor, boxes2: Tensor, offset: float | None, eps: float,
    fmt: str, mode: str, pairing: str, out_dtype: torch.dtype | None, negligible: float = 0,
) -> Tensor:  # fmt: skip
    """A denominator no larger than `negligible` counts as 0."""
    dtype = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    if pairing == "pairwise":
        boxes1, boxes2 = boxes1.unsqueeze(-2), boxes2.unsqueeze(-3)
    a, b = _corners(boxes1.to(dtype), fmt), _corners(boxes2.to(dtype), fmt)
    value = _overlap(a, b, offset, eps, mode, pairing == "loss", negligible)
    return (1 - value if pairing == "loss" else value).to(out_dtype or dtype)


def box_iou_backward(
    grad: Tensor, boxes1: Tensor, boxes2: Tensor, offset: float | None, eps: float,
    fmt: str, mode: str, pairing: str, first: bool, second: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Autograd's own gradient of the definition, and an empty tensor where none is wanted."""
    dtype = dtypes.working_float(boxes1.dtype, boxes2.dtype)

    def forward(a: Tensor, b: Tensor) -> Tensor:
        return box_iou(a, b, offset, eps, fmt, mode, pairing, None, NEGLIGIBLE[dtype])

    grad1, grad2 = guard.differentiate(
        lambda: torch.func.vjp(forward, boxes1.to(dtype), boxes2.to(dtype))[1](grad.to(dtype))
    )
    return grad1 if first else grad1.new_empty(0), grad2 if second else grad2.new_empty(0)


def _corners(boxes: Tensor, fmt: str) -> tuple[Tensor, ...]:
    # Contiguous coordinates let the N x M operations that follow vectorise.
    x, y, u, v = boxes.movedim(-1, 0).contiguous()
    if fmt == "xywh":
        return x, y, x + u, y + v
    if fmt == "cxcywh":
        return x - 0.5 * u, y - 0.5 * v, x + 0.5 * u, y + 0.5 * v
    return x, y, u, v


def _overlap(
    a: tuple[Tensor, ...], b: tuple[Tensor, ...], offset: float | None, eps: float,
    mode: str, is_loss: bool, negligible: float,
) -> Tensor:  # fmt: skip
    def ratio(x: Tensor, y: Tensor) -> Tensor:
        """x / y, or 0 where y is 0. A NaN in `x` stays."""
        return x / torch.where(y.abs() <= negligible if negligible else y == 0, math.inf, y)

    def share(part: Tensor, whole: Tensor) -> Tensor:
        return ratio(part, whole + eps if is_loss else whole)

    def lengths(x1: Tensor, y1: Tensor, x2: Tensor, y2: Tensor) -> tuple[Tensor, Tensor]:
        width, height = x2 - x1, y2 - y1
        return (width, height) if offset is None else (width + offset, height + offset)

    def sides(*corners: Tensor) -> tuple[Tensor, Tensor]:
        width, height = lengths(*corners)
        return width.relu(), height.relu()  # not clamp, whose gradient at 0 varies by version

    high, low = torch.maximum, torch.minimum
    area_a, area_b = torch.mul(*sides(*a)), torch.mul(*sides(*b))
    common = torch.mul(*sides(high(a[0], b[0]), high(a[1], b[1]), low(a[2], b[2]), low(a[3], b[3])))
    if mode == "iof":
        return share(common, area_a)
    union = area_a + area_b - common
    iou = share(common, union)
    if mode == "iou":
        return iou

    width, height = sides(low(a[0], b[0]), low(a[1], b[1]), high(a[2], b[2]), high(a[3], b[3]))
    if mode == "giou":
        hull = width * height
        return iou - share(hull - union, hull)
    dx = (a[0] + a[2]) * 0.5 - (b[0] + b[2]) * 0.5
    dy = (a[1] + a[3]) * 0.5 - (b[1] + b[3]) * 0.5
    diou = iou - ratio(dx * dx + dy * dy, width * width + height * height + eps)
    if mode == "diou":
        return diou

    turn = _angle(*lengths(*a), negligible) - _angle(*lengths(*b), negligible)
    aspect = 4 / math.pi**2 * (turn * turn)
    return diou - ratio(aspect, 1 - iou + aspect + eps).detach() * aspect


def _angle(width: Tensor, height: Tensor, negligible: float) -> Tensor:
    """atan(width / height), or 0 for a point. A box that is all but a point has no gradient."""
    sign, point = torch.where(height < 0, -1, 1), width * width + height * height <= negligible
    angle = torch.atan2(torch.where(point, 0, width * sign), torch.where(point, 1, height * sign))
    return torch.where(point, torch.atan2(width * sign, height.abs()).detach(), angle)
