"""The gradient of box overlap on the CPU, by the steps of `kernels/derivatives.py`.

`d_x` is the gradient with respect to x.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes import rotated_gradient_reference
from tkernels.ops.boxes.checks import OverlapOptions
from tkernels.ops.boxes.ratios import inverse_of, ratio
from tkernels.ops.boxes.reference import (
    ASPECT_WEIGHT,
    Boxes,
    Measure,
    area_of,
    centre_gap,
    squared_norm,
    tiles,
)
from tkernels.runtime.groups import grouped


@grouped
def box_iou_backward(
    grad: Tensor,
    boxes1: Tensor,
    boxes2: Tensor,
    options: OverlapOptions,
    wants_grad1: bool,
    wants_grad2: bool,
) -> tuple[Tensor, Tensor]:
    """An empty tensor stands where no gradient is wanted."""
    fmt, measure = options.fmt, Measure(options.mode, options.offset, options.eps, options.is_loss)
    a, b = measure.as_corners(fmt, boxes1, boxes2)
    grad = grad.to(a.area.dtype)

    def gradient(own: Any, other: Any, shape: torch.Size, is_first: bool) -> Tensor:
        def of_pairs(a: Any, b: Any, grad: Tensor) -> Sequence[Tensor]:
            if shape[-1] > 4:
                return [rotated_gradient_reference.of_pairs(fmt, a, b, grad, measure, is_first)]
            return _of_pairs(a, b, grad, measure, is_first)

        if options.pairing == "pairwise":
            d = _over_partners(own, other, grad if is_first else grad.mT, shape[-1], of_pairs)
        else:
            d = torch.cat([*of_pairs(own, other, grad)])
        if fmt in ("xywh", "cxcywh"):
            d_low, d_high = d.chunk(2)
            d = torch.cat([d_low + d_high, d_high if fmt == "xywh" else 0.5 * (d_high - d_low)])
        return d.movedim(0, -1).sum_to_size(shape)

    return (
        gradient(a, b, boxes1.shape, True) if wants_grad1 else grad.new_empty(0),
        gradient(b, a, boxes2.shape, False) if wants_grad2 else grad.new_empty(0),
    )


def _over_partners(
    a: Boxes, b: Boxes, grad: Tensor, count: int, of_pairs: Callable[..., Sequence[Tensor]]
) -> Tensor:
    totals = grad.new_zeros(count, *grad.shape[:-1])
    for rows, cols in tiles(grad.shape):
        parts = of_pairs(a.part(rows, None), b.part(None, cols), grad[..., rows, cols])
        totals[..., rows] += torch.cat([d.sum(-1) for d in parts])
    return totals


def _if_positive(length: Tensor, d: Tensor) -> Tensor:
    """The derivative of `relu`, which passes nothing at 0."""
    return torch.ops.aten.threshold_backward.default(d, length, 0)


def _if_above(x: Tensor, y: Tensor, d: Tensor) -> Tensor:
    """The part of `d` that max(x, y) passes to x: all, none, or half at a tie."""
    part = (x - y).sign_().add_(1).mul_(0.5)
    return _if_positive(part, part * d)


def _of_pairs(
    a: Boxes, b: Boxes, grad: Tensor, measure: Measure, a_is_first: bool
) -> tuple[Tensor, ...]:
    """The gradients of the low and high corners of `a`.

    It may be either argument of `box_iou`, since every mode but "iof" is symmetric.
    """
    mode, grad = measure.mode, -grad if measure.is_loss else grad
    lengths, common_sides = measure.lengths(a.low, a.high), measure.common_sides(a, b)
    common = area_of(common_sides)
    whole = (a.area if a_is_first else b.area) if mode == "iof" else a.area + b.area - common
    inverse = inverse_of(measure.denominator(whole))
    iou, d_common = common * inverse, grad * inverse
    d_area = -d_common * iou

    hull_sides = d_hull_sides = None
    if mode == "giou":
        hull = area_of(hull_sides := measure.hull_sides(a, b))
        inverse = inverse_of(measure.denominator(hull))
        d_area += (d_excess := grad * inverse)
        d_hull_sides = d_excess * ((hull - whole) * inverse - 1) * hull_sides.flip(0)
    elif mode in ("diou", "ciou"):
        hull_sides, gap = measure.hull_sides(a, b), centre_gap(a, b)
        inverse = inverse_of(squared_norm(hull_sides) + measure.eps)
        d_gap = -grad * inverse
        d_hull_sides = 2 * hull_sides * (-d_gap * (squared_norm(gap) * inverse))

    if mode != "iof":
        d_common -= d_area  # the union's gradient is each area's, and minus the intersection's
    elif not a_is_first:
        d_area.zero_()
    d_lengths = _if_positive(lengths, d_area * lengths.relu().flip(0))
    if mode == "ciou":
        angle = measure.angle(a) - measure.angle(b)
        aspect = ASPECT_WEIGHT * (angle * angle)
        weight = ratio(aspect, 1 - iou + aspect + measure.eps)  # a constant, as in torchvision
        d_angle = -2 * ASPECT_WEIGHT * grad * weight * angle * inverse_of(squared_norm(lengths))
        d_lengths += d_angle * torch.stack([lengths[1], -lengths[0]])

    d_sides = _if_positive(common_sides, d_common * common_sides.flip(0))
    d_low = -(d_lengths + _if_above(a.low, b.low, d_sides))
    d_high = d_lengths + _if_above(b.high, a.high, d_sides)
    if hull_sides is not None and d_hull_sides is not None:
        d_sides = _if_positive(hull_sides, d_hull_sides)
        d_low -= _if_above(b.low, a.low, d_sides)
        d_high += _if_above(a.high, b.high, d_sides)
    if mode in ("diou", "ciou"):
        d_centre = d_gap * gap
        return d_low + d_centre, d_high + d_centre
    return d_low, d_high
