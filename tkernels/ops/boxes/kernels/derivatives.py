"""The derivative of `measures.overlap`, by the chain rule, from the last step to the first.

`d_x` is the gradient with respect to x. At kinks, equal coordinates share it, and a side of
exactly 0 passes none on.
"""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import (
    ASPECT_WEIGHT,
    Box,
    Measure,
    aspect_angle_gap,
    centre_gap,
    common_sides,
    denominator,
    hull_sides,
    length,
)
from tkernels.ops.boxes.kernels.ratios import inverse_of, ratio


@triton.jit
def _if_above(x: tl.tensor, y: tl.tensor, d: tl.tensor) -> tl.tensor:
    """The part of `d` that max(x, y) passes to x."""
    return tl.where(x < y, 0.0, tl.where(x == y, 0.5 * d, d))


@triton.jit
def _along_axis(
    low: tl.tensor,
    high: tl.tensor,
    other_low: tl.tensor,
    other_high: tl.tensor,
    d_side: tl.tensor,
    d_common: tl.tensor,
    d_hull: tl.tensor,
    measure: Measure,
) -> tl.tuple:
    """The gradients of a box's two coordinates along one axis.

    They follow from the gradients of three lengths along it: the box's own, the intersection's and
    the hull's.
    """
    common = length(tl.maximum(low, other_low), tl.minimum(high, other_high), measure)
    d_common = tl.where(common <= 0, 0.0, d_common)
    d_side = tl.where(length(low, high, measure) <= 0, 0.0, d_side)
    d_low = d_side + _if_above(low, other_low, d_common)
    d_high = d_side + _if_above(other_high, high, d_common)
    if d_hull is not None:
        hull = length(tl.minimum(low, other_low), tl.maximum(high, other_high), measure)
        d_hull = tl.where(hull <= 0, 0.0, d_hull)
        d_low += _if_above(other_low, low, d_hull)
        d_high += _if_above(high, other_high, d_hull)
    return -d_low, d_high


@triton.jit
def overlap_gradient(
    a: Box, b: Box, grad: tl.tensor, measure: Measure, A_IS_FIRST: tl.constexpr
) -> tl.tuple:
    """The gradients of the corners of `a`.

    It may be either argument of `box_iou`, since every mode but "iof" is symmetric.
    """
    if measure.is_loss:
        grad = -grad
    width, height = length(a.x1, a.x2, measure), length(a.y1, a.y2, measure)
    common_width, common_height = common_sides(a, b, measure)
    common = common_width * common_height
    union = a.area + b.area - common
    if measure.mode == "iof":
        inverse = inverse_of(denominator(a.area if A_IS_FIRST else b.area, measure))
    else:
        inverse = inverse_of(denominator(union, measure))
    iou = common * inverse
    d_common = grad * inverse
    d_area = -d_common * iou

    d_hull_width, d_hull_height = None, None
    if measure.mode == "giou":
        hull_width, hull_height = hull_sides(a, b, measure)
        hull = hull_width * hull_height
        inverse = inverse_of(denominator(hull, measure))
        d_area += grad * inverse
        d_hull = grad * inverse * ((hull - union) * inverse - 1)
        d_hull_width, d_hull_height = d_hull * hull_height, d_hull * hull_width
    elif measure.mode == "diou" or measure.mode == "ciou":
        hull_width, hull_height = hull_sides(a, b, measure)
        dx, dy = centre_gap(a, b)
        inverse = inverse_of(hull_width * hull_width + hull_height * hull_height + measure.eps)
        d_gap = -grad * inverse
        d_diagonal = -d_gap * ((dx * dx + dy * dy) * inverse)
        d_hull_width, d_hull_height = 2 * hull_width * d_diagonal, 2 * hull_height * d_diagonal

    if measure.mode != "iof":
        d_common -= d_area  # the union's gradient is each area's, and minus the intersection's
    elif not A_IS_FIRST:
        d_area = tl.zeros_like(d_area)
    d_width, d_height = d_area * tl.maximum(height, 0.0), d_area * tl.maximum(width, 0.0)
    d_x1, d_x2 = _along_axis(
        a.x1, a.x2, b.x1, b.x2, d_width, d_common * common_height, d_hull_width, measure
    )
    d_y1, d_y2 = _along_axis(
        a.y1, a.y2, b.y1, b.y2, d_height, d_common * common_width, d_hull_height, measure
    )

    if measure.mode == "diou" or measure.mode == "ciou":
        d_x1, d_y1, d_x2, d_y2 = (
            d_x1 + d_gap * dx,
            d_y1 + d_gap * dy,
            d_x2 + d_gap * dx,
            d_y2 + d_gap * dy,
        )
    if measure.mode == "ciou":
        angle = aspect_angle_gap(a, b, measure)
        aspect = ASPECT_WEIGHT * (angle * angle)
        weight = ratio(aspect, 1 - iou + aspect + measure.eps)  # a constant, as in torchvision
        d_angle = (
            -2 * ASPECT_WEIGHT * grad * weight * angle * inverse_of(width * width + height * height)
        )
        d_x1, d_x2 = d_x1 - d_angle * height, d_x2 + d_angle * height
        d_y1, d_y2 = d_y1 + d_angle * width, d_y2 - d_angle * width
    return d_x1, d_y1, d_x2, d_y2


@triton.jit
def in_format(d_corners: tl.tuple, measure: Measure) -> tl.tensor:
    """Gradients of N boxes' corners, as those of the [N, 4] coordinates that they came from."""
    d_x, d_y, d_u, d_v = d_corners
    if measure.fmt == "xywh":
        d_x, d_y = d_x + d_u, d_y + d_v
    elif measure.fmt == "cxcywh":
        d_x, d_y, d_u, d_v = d_x + d_u, d_y + d_v, 0.5 * (d_u - d_x), 0.5 * (d_v - d_y)
    return tl.reshape(tl.join(tl.join(d_x, d_u), tl.join(d_y, d_v)), [d_x.shape[0], 4])
