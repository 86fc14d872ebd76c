"""The derivative of a rotated overlap. `d_x` is the gradient with respect to x.

An edge that moves outwards adds to the common area along the part of it that lies inside the other
box. One that coincides with an edge of the other counts half. Boxes that only touch get nothing.
"""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels import quadrilaterals, rectangles
from tkernels.ops.boxes.kernels.gaussians import gaussians
from tkernels.ops.boxes.kernels.measures import Measure, common_area, denominator
from tkernels.ops.boxes.kernels.quadrilaterals import rolled, signed_area
from tkernels.ops.boxes.kernels.ratios import between, inverse_of, ratio, sign
from tkernels.ops.boxes.kernels.rectangles import PI, Placement, Rectangle, Rotated


@triton.jit
def _inside(
    x: tl.tensor, y: tl.tensor, edge_x: tl.tensor, edge_y: tl.tensor, other: tl.tuple
) -> tl.tuple:
    """The integrals of 1 and of 2t over the t in [0, 1] at which (x, y) + t * edge is in `other`.

    Each edge of that polygon that crosses the line opens or closes such a stretch.
    """
    xs, ys = other
    across, along = (), ()
    for j in tl.static_range(4):
        across += (edge_x * (ys[j] - y) - edge_y * (xs[j] - x),)  # type: ignore[assignment]
        along += (edge_x * (xs[j] - x) + edge_y * (ys[j] - y),)  # type: ignore[assignment]
    return _stretches(across, along, inverse_of(edge_x * edge_x + edge_y * edge_y))


@triton.jit
def _stretches(across: tl.tuple, along: tl.tuple, scale: tl.tensor) -> tl.tuple:
    lengths, moments = (), ()
    for j in tl.static_range(4):
        crossing = 0.5 * (sign(across[(j + 1) % 4]) - sign(across[j]))
        fraction = ratio(across[j], across[j] - across[(j + 1) % 4])
        t = between((along[j] + (along[(j + 1) % 4] - along[j]) * fraction) * scale, 0.0, 1.0)
        lengths += (crossing * t,)  # type: ignore[assignment]
        moments += (crossing * t * t,)  # type: ignore[assignment]
    return _total(lengths), _total(moments)


@triton.jit
def _total(four: tl.tuple) -> tl.tensor:
    """The sum, taken in pairs, since Triton 3.8 may reorder a chain of four."""
    return (four[0] + four[1]) + (four[2] + four[3])


@triton.jit
def _of_corners(own: tl.tuple, other: tl.tuple, d_common: tl.tensor, d_area: tl.tensor) -> tl.tuple:
    """The gradients of x and y of each corner of `own` in turn.

    Both polygons may run in either direction.
    """
    xs, ys = own
    turn = sign(signed_area(xs, ys))
    d_common, d_area = turn * d_common * sign(signed_area(other[0], other[1])), turn * d_area
    zero = tl.zeros_like(d_common)
    d_xs, d_ys = (zero, zero, zero, zero), (zero, zero, zero, zero)
    for _ in range(4):
        edge_x, edge_y = xs[1] - xs[0], ys[1] - ys[0]  # whose outward normal is (edge_y, -edge_x)
        length, moment = _inside(xs[0], ys[0], edge_x, edge_y, other)
        to_end = 0.5 * (d_common * moment + d_area)
        to_start = d_common * length + d_area - to_end
        d_xs = d_xs[1] + edge_y * to_end, d_xs[2], d_xs[3], d_xs[0] + edge_y * to_start
        d_ys = d_ys[1] - edge_x * to_end, d_ys[2], d_ys[3], d_ys[0] - edge_x * to_start
        xs, ys = rolled(xs), rolled(ys)
    return d_xs[0], d_ys[0], d_xs[1], d_ys[1], d_xs[2], d_ys[2], d_xs[3], d_ys[3]


@triton.jit
def _of_areas(
    a: Rotated, b: Rotated, grad: tl.tensor, measure: Measure, A_IS_FIRST: tl.constexpr
) -> tl.tuple:
    """The gradients of the common area and of the area of `a`."""
    common = common_area(a, b, measure)
    if measure.mode == "iof":
        inverse = inverse_of(denominator(a.area if A_IS_FIRST else b.area, measure))
    else:
        inverse = inverse_of(denominator(a.area + b.area - common, measure))
    d_common = tl.where(common == 0, 0.0, grad * inverse)
    d_area = -d_common * (common * inverse)
    if measure.mode != "iof":
        d_common -= d_area
    elif not A_IS_FIRST:
        d_area = tl.zeros_like(d_area)
    return d_common, d_area


@triton.jit
def _of_rectangle(
    a: Rectangle, b: Rectangle, d_common: tl.tensor, d_area: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """The gradients of `a`: its centre along its own axes, its sides, its angle in radians."""
    zero = tl.zeros_like(a.x)
    own = rectangles.corners(a, Placement(zero, zero, zero + 1, zero))
    d = _of_corners(own, rectangles.corners(b, rectangles.placed(a, b, FMT)), d_common, d_area)
    d_angle = a.half_w * (d[3] + d[5] - d[1] - d[7]) - a.half_h * (d[4] + d[6] - d[0] - d[2])
    d_w, d_h = 0.5 * (d[2] + d[4] - d[0] - d[6]), 0.5 * (d[5] + d[7] - d[1] - d[3])
    return _total((d[0], d[2], d[4], d[6])), _total((d[1], d[3], d[5], d[7])), d_w, d_h, d_angle


@triton.jit
def _of_quadrilateral(a: tl.tuple, b: tl.tuple, d_common: tl.tensor, d_area: tl.tensor) -> tl.tuple:
    """The gradients of the corners of `a`, in the given order. One inside the hull gets 0."""
    xs, ys, given = quadrilaterals.hull(a)
    other = quadrilaterals.hull(b)
    d = _of_corners((xs, ys), (other[0], other[1]), d_common.to(tl.float64), d_area.to(tl.float64))
    as_given = ()
    for number in tl.static_range(8):
        parts = ()
        for i in tl.static_range(4):
            parts += (tl.where(given[i] == number // 2, d[2 * i + number % 2], 0.0),)  # type: ignore[assignment]
        as_given += (_total(parts),)  # type: ignore[assignment]
    return as_given


@triton.jit
def _of_gaussian(a: Rotated, b: Rotated, grad: tl.tensor, FMT: tl.constexpr) -> tl.tuple:
    """As `_of_rectangle`, for ProbIoU. `d_squares` and `d_excess` include a square's factor 2."""
    parts = gaussians(a, b, FMT)
    x, y, cos, sin = parts.at
    u, v = parts.in_b
    size, shape, crossed = parts.unlike
    w1, h1 = 2 * a.outline.half_w, 2 * a.outline.half_h
    w2, h2 = 2 * b.outline.half_w, 2 * b.outline.half_h
    d = grad * parts.affinity * inverse_of(parts.hellinger)
    d *= inverse_of(parts.product + parts.excess)
    d_squares, d_excess = -3 * d, (parts.distance - 0.5) * d
    d_log_area = 0.5 * (parts.distance * parts.product + 0.5 * parts.excess) * d
    level, upright = cos * cos * shape, sin * sin * crossed

    d_x = -d_squares * (h1 * h1 * x + h2 * h2 * u * cos - w2 * w2 * v * sin)
    d_y = -d_squares * (w1 * w1 * y + h2 * h2 * u * sin + w2 * w2 * v * cos)
    d_w = d_squares * w1 * y * y + d_excess * (size * h1 + level * h2 + upright * w2)
    d_h = d_squares * h1 * x * x + d_excess * (size * w1 - level * w2 - upright * h2)
    d_angle = d_squares * x * y * (h1 * h1 - w1 * w1)
    d_angle += d_excess * cos * sin * (shape * shape - crossed * crossed)
    return d_x, d_y, d_w + d_log_area * inverse_of(w1), d_h + d_log_area * inverse_of(h1), d_angle


@triton.jit
def _in_format(d: tl.tuple, box: Rectangle, FMT: tl.constexpr) -> tl.tuple:
    d_x, d_y, d_w, d_h, d_angle = d
    if FMT == "xywhr":  # the centre moves with the sides and the angle
        d_w, d_h = 0.5 * (2 * d_w + d_x), 0.5 * (2 * d_h + d_y)  # scaled, to cut a chain of sums
        d_angle += box.half_w * d_y - box.half_h * d_x
    if FMT != "cxcywha":
        d_angle *= -PI / 180
    return box.cos * d_x - box.sin * d_y, box.sin * d_x + box.cos * d_y, d_w, d_h, d_angle


@triton.jit
def rotated_gradient(
    a: Rotated, b: Rotated, grad: tl.tensor, measure: Measure, A_IS_FIRST: tl.constexpr
) -> tl.tuple:
    """The gradient of each number that describes `a`. For a quadrilateral they are in float64."""
    if measure.is_loss:
        grad = -grad
    if measure.mode == "probiou":
        d = _in_format(_of_gaussian(a, b, grad, measure.fmt), a.outline, measure.fmt)
    else:
        d_common, d_area = _of_areas(a, b, grad, measure, A_IS_FIRST)
        if measure.fmt == "xyxyxyxy":
            d = _of_quadrilateral(a.outline, b.outline, d_common, d_area)
        else:
            d_own = _of_rectangle(a.outline, b.outline, d_common, d_area, measure.fmt)
            d = _in_format(d_own, a.outline, measure.fmt)
    return d
