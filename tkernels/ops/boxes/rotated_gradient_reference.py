"""The gradient of rotated overlap on the CPU, by the steps of `kernels/rotated_derivatives.py`."""

import math

import torch
from torch import Tensor

from tkernels.ops.boxes import rotated_reference as rotated
from tkernels.ops.boxes.ratios import inverse_of, ratio
from tkernels.ops.boxes.reference import Measure
from tkernels.ops.boxes.rotated_reference import Rotated

_Points = tuple[Tensor, Tensor]


def _of_corners(own: _Points, other: _Points, d_common: Tensor, d_area: Tensor) -> _Points:
    edge_x, edge_y = (x.roll(-1, 0) - x for x in own)
    dx, dy = (theirs[:, None] - ours for ours, theirs in zip(own, other, strict=True))
    across, along = edge_x * dy - edge_y * dx, edge_x * dx + edge_y * dy
    crossing = 0.5 * (across.roll(-1, 0).sign() - across.sign())
    at = along + (along.roll(-1, 0) - along) * ratio(across, across - across.roll(-1, 0))
    at = (at * inverse_of(edge_x * edge_x + edge_y * edge_y)).clamp(0, 1)
    d_common = d_common * rotated.signed_area(*other).sign()
    to_end = 0.5 * (d_common * (crossing * at * at).sum(0) + d_area)
    to_start = d_common * (crossing * at).sum(0) + d_area - to_end
    turn = rotated.signed_area(*own).sign()
    return (
        turn * (edge_y * to_start + (edge_y * to_end).roll(1, 0)),
        -turn * (edge_x * to_start + (edge_x * to_end).roll(1, 0)),
    )


def _of_areas(
    a: Rotated, b: Rotated, grad: Tensor, measure: Measure, a_is_first: bool
) -> tuple[Tensor, Tensor]:
    common, is_iof = rotated.common_area(a, b), measure.mode == "iof"
    whole = (a.area if a_is_first else b.area) if is_iof else a.area + b.area - common
    inverse = inverse_of(measure.denominator(whole))
    d_common = (grad * inverse).masked_fill(common == 0, 0)
    d_area = -d_common * (common * inverse)
    if not is_iof:
        return d_common - d_area, d_area
    return d_common, d_area if a_is_first else torch.zeros_like(d_area)


def _of_rectangle(a: Tensor, b: Tensor, d_common: Tensor, d_area: Tensor) -> tuple[Tensor, ...]:
    zero = torch.zeros_like(a[0])
    own = xs, ys = rotated.corners(zero, zero, zero + 1, zero, a[2:4])
    x, y, cos, sin = rotated.placed(a, b)
    d_xs, d_ys = _of_corners(own, rotated.corners(x, y, cos, sin, b[2:4]), d_common, d_area)
    d_sides = (0.5 * (d * at.sign()).sum(0) for d, at in ((d_xs, xs), (d_ys, ys)))
    return d_xs.sum(0), d_ys.sum(0), *d_sides, (xs * d_ys - ys * d_xs).sum(0)


def _of_gaussian(a: Rotated, b: Rotated, grad: Tensor) -> tuple[Tensor, ...]:
    parts = rotated.gaussians(a, b)
    (x, y, cos, sin), (u, v), (size, shape, crossed) = parts[:3]
    (w1, h1), (w2, h2) = 2 * a.outline[2:4], 2 * b.outline[2:4]
    d = grad * parts.affinity * inverse_of(parts.hellinger)
    d = d * inverse_of(parts.product + parts.excess)
    d_squares, d_excess = -3 * d, (parts.distance - 0.5) * d
    d_log_area = 0.5 * (parts.distance * parts.product + 0.5 * parts.excess) * d
    level, upright = cos * cos * shape, sin * sin * crossed
    return (
        -d_squares * (h1 * h1 * x + h2 * h2 * u * cos - w2 * w2 * v * sin),
        -d_squares * (w1 * w1 * y + h2 * h2 * u * sin + w2 * w2 * v * cos),
        d_squares * w1 * y * y
        + d_excess * (size * h1 + level * h2 + upright * w2)
        + d_log_area * inverse_of(w1),
        d_squares * h1 * x * x
        + d_excess * (size * w1 - level * w2 - upright * h2)
        + d_log_area * inverse_of(h1),
        d_squares * x * y * (h1 * h1 - w1 * w1)
        + d_excess * cos * sin * (shape * shape - crossed * crossed),
    )


def of_pairs(
    fmt: str, a: Rotated, b: Rotated, grad: Tensor, measure: Measure, a_is_first: bool
) -> Tensor:
    """The gradient of each number that describes `a`, stacked along a first axis."""
    grad = -grad if measure.is_loss else grad
    if measure.mode == "probiou":
        d_x, d_y, d_w, d_h, d_angle = _of_gaussian(a, b, grad)
    elif fmt != "xyxyxyxy":
        d_areas = _of_areas(a, b, grad, measure, a_is_first)
        d_x, d_y, d_w, d_h, d_angle = _of_rectangle(a.outline, b.outline, *d_areas)
    else:
        d_common, d_area = (d.double() for d in _of_areas(a, b, grad, measure, a_is_first))
        (xs, ys, given), other = rotated.hull(a.outline), rotated.hull(b.outline)[:2]
        d = torch.stack(_of_corners((xs, ys), other, d_common, d_area), 1)
        as_given = torch.zeros_like(d).scatter_add_(0, given[:, None].expand_as(d), d)
        return as_given.flatten(0, 1).to(grad.dtype)
    half_w, half_h, cos, sin = a.outline[2:6]
    if fmt == "xywhr":
        d_w, d_h, d_angle = d_w + 0.5 * d_x, d_h + 0.5 * d_y, d_angle + half_w * d_y - half_h * d_x
    d_angle = d_angle if fmt == "cxcywha" else d_angle * (-math.pi / 180)
    return torch.stack([cos * d_x - sin * d_y, sin * d_x + cos * d_y, d_w, d_h, d_angle])
