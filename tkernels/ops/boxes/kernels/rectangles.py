"""Rotated rectangles, and the area that two have in common.

Seen from its own centre and along its own axes, rectangle `a` is |x| <= half_w, |y| <= half_h.
Clamp every point of the outline of `b` to that. The curve that results encloses exactly what the
two have in common, so that area is the integral of x dy along it. Where `b` lies outside, the curve
runs along the border of `a`, and encloses nothing more.

This is continuous in the corners, and asks of no edge whether it is inside. So edges that coincide,
or nearly, are no special case.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes import rotated_reference
from tkernels.ops.boxes.kernels.ratios import between, ratio, sign
from tkernels.runtime.kernels import maximum, minimum

PI = tl.constexpr(math.pi)
PARALLEL = tl.constexpr(rotated_reference.PARALLEL)
QUARTER_HIGH, QUARTER_MIDDLE, QUARTER_LOW = map(tl.constexpr, rotated_reference.QUARTER_TURN)


class Rotated(NamedTuple):
    """A rotated box.

    Its first fields are those of a `Box`, and hold its upright bounds. A NaN among its numbers
    shows in the bounds and in the area.
    """

    x1: Any
    y1: Any
    x2: Any
    y2: Any
    area: Any
    outline: Any  # a Rectangle, or a quadrilateral's eight numbers


class Rectangle(NamedTuple):
    x: Any
    y: Any
    half_w: Any
    half_h: Any
    cos: Any  # of the direction of its width, with y pointing down
    sin: Any
    x_rest: Any  # what the centre lost in rounding, if it was worked out from a corner
    y_rest: Any


class Placement(NamedTuple):
    """The centre and direction of one rectangle, seen from another's."""

    x: Any
    y: Any
    cos: Any
    sin: Any


@triton.constexpr_function
def _taylor(n: int) -> float:
    """The coefficient of x^n in cos x + sin x."""
    return (-1) ** (n // 2) / math.factorial(n)


@triton.jit
def _roundings(x: tl.tensor) -> tl.tensor:
    """A bound on the error that a few operations make in numbers of this size."""
    return x * (2.0**-50 if x.dtype == tl.float64 else 2.0**-21)


@triton.jit
def _direction(angle: tl.tensor, FMT: tl.constexpr) -> tl.tuple:
    """Cosine and sine, from series: a library's differ between devices, and miss right angles."""
    if FMT == "cxcywha":
        quarters = tl.floor(angle * (2 / PI) + 0.5)
        rest = angle - quarters * QUARTER_HIGH - quarters * QUARTER_MIDDLE - quarters * QUARTER_LOW
    else:
        quarters = tl.floor(0.5 - angle * (1 / 90))
        rest = (angle + quarters * 90) * (-PI / 180)
    rest = between(rest, -1.0, 1.0)  # it is already, unless the angle has no fraction left
    square, cos, sin = rest * rest, tl.zeros_like(rest), tl.zeros_like(rest)
    for n in tl.static_range(18 if angle.dtype == tl.float64 else 10, 0, -2):
        cos, sin = (cos + _taylor(n)) * square, (sin + _taylor(n + 1)) * square
    cos, sin = 1 + cos, rest + rest * sin
    quadrant = quarters - 4 * tl.floor(quarters * 0.25)
    is_odd, is_opposite = (quadrant == 1) | (quadrant == 3), quadrant >= 2
    cos, sin = tl.where(is_odd, -sin, cos), tl.where(is_odd, cos, sin)
    return tl.where(is_opposite, -cos, cos), tl.where(is_opposite, -sin, sin)


@triton.jit
def _from_corner(
    x: tl.tensor,
    y: tl.tensor,
    half_w: tl.tensor,
    half_h: tl.tensor,
    angle: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
) -> Rectangle:
    """A rectangle that is given by a corner.

    Its centre is found in float64: in float32, that of a long, thin box could be wrong by a
    noticeable part of its width.
    """
    wide_cos, wide_sin = _direction(angle.to(tl.float64), "xywhr")
    wide_x = x + (wide_cos * half_w - wide_sin * half_h)
    wide_y = y + (wide_sin * half_w + wide_cos * half_h)
    x, y = wide_x.to(x.dtype), wide_y.to(x.dtype)
    x_rest, y_rest = (wide_x - x).to(x.dtype), (wide_y - y).to(x.dtype)
    return Rectangle(x, y, half_w, half_h, cos, sin, x_rest, y_rest)


@triton.jit
def from_numbers(numbers: tl.tuple, FMT: tl.constexpr) -> Rotated:
    x, y, width, height, angle = numbers
    half_w, half_h = 0.5 * maximum(width, 0.0), 0.5 * maximum(height, 0.0)
    cos, sin = _direction(angle, FMT)
    if FMT == "xywhr":
        outline = _from_corner(x, y, half_w, half_h, angle, cos, sin)
        x, y = x + (cos * half_w - sin * half_h), y + (sin * half_w + cos * half_h)
    else:
        outline = Rectangle(x, y, half_w, half_h, cos, sin, 0.0, 0.0)
    reach_x = tl.abs(cos) * half_w + tl.abs(sin) * half_h
    reach_y = tl.abs(cos) * half_h + tl.abs(sin) * half_w
    margin = _roundings(tl.abs(x) + tl.abs(y)) + _roundings(reach_x + reach_y)
    reach_x, reach_y = reach_x + margin, reach_y + margin
    area = 4 * (half_w * half_h) + 0 * margin  # NaN unless every number is finite
    return Rotated(x - reach_x, y - reach_y, x + reach_x, y + reach_y, area, outline)


@triton.jit
def placed(a: Rectangle, b: Rectangle, FMT: tl.constexpr) -> Placement:
    """`b` seen from `a`. Equal or square directions come out exact, so a copy has IoU 1."""
    cos, sin = b.cos * a.cos + b.sin * a.sin, b.sin * a.cos - b.cos * a.sin
    is_level, is_upright = tl.abs(sin) < PARALLEL, tl.abs(cos) < PARALLEL
    cos = tl.where(is_upright, 0.0, tl.where(is_level, sign(cos), cos))
    sin = tl.where(is_level, 0.0, tl.where(is_upright, sign(sin), sin))
    dx, dy = b.x - a.x, b.y - a.y
    if FMT == "xywhr":
        dx, dy = dx + (b.x_rest - a.x_rest), dy + (b.y_rest - a.y_rest)
    return Placement(dx * a.cos + dy * a.sin, dy * a.cos - dx * a.sin, cos, sin)


@triton.jit
def _around(centre: tl.tensor, of_width: tl.tensor, of_height: tl.tensor) -> tl.tuple:
    first, second = of_width + of_height, of_width - of_height
    return centre - first, centre + second, centre + first, centre - second


@triton.jit
def corners(box: Rectangle, at: Placement) -> tl.tuple:
    """The x and the y of the four corners. Edges 0 and 2 run along the width."""
    xs = _around(at.x, at.cos * box.half_w, -(at.sin * box.half_h))
    return xs, _around(at.y, at.sin * box.half_w, at.cos * box.half_h)


@triton.jit
def _along_edge(
    a: Rectangle,
    x0: tl.tensor,
    y0: tl.tensor,
    x1: tl.tensor,
    y1: tl.tensor,
    rise: tl.tensor,
    run: tl.tensor,
) -> tl.tensor:
    """The integral of x dy along a clamped edge, where `rise` is dy / dx and `run` is dx / dy.

    x stays put until the edge enters the range of `a`, then is linear, and stays put again.
    """
    start_x, start_y = between(x0, -a.half_w, a.half_w), between(y0, -a.half_h, a.half_h)
    end_x, end_y = between(x1, -a.half_w, a.half_w), between(y1, -a.half_h, a.half_h)
    low, high = minimum(start_y, end_y), maximum(start_y, end_y)
    enters = between(y0 + (start_x - x0) * rise, low, high)
    leaves = between(y1 + (end_x - x1) * rise, low, high)
    middle = x0 + (0.5 * (enters + leaves) - y0) * run
    middle = between(middle, minimum(start_x, end_x), maximum(start_x, end_x))
    return start_x * (enters - start_y) + middle * (leaves - enters) + end_x * (end_y - leaves)


@triton.jit
def common_area(a: Rectangle, b: Rectangle, FMT: tl.constexpr) -> tl.tensor:
    """The area that two rectangles share.

    It is exactly 0 where the terms cancel to within rounding error, as they do for boxes that lie
    apart.
    """
    at = placed(a, b, FMT)
    xs, ys = corners(b, at)
    tan, cot = ratio(at.sin, at.cos), ratio(at.cos, at.sin)
    top = _along_edge(a, xs[0], ys[0], xs[1], ys[1], tan, cot)
    right = _along_edge(a, xs[1], ys[1], xs[2], ys[2], -cot, -tan)
    bottom = _along_edge(a, xs[2], ys[2], xs[3], ys[3], tan, cot)
    left = _along_edge(a, xs[3], ys[3], xs[0], ys[0], -cot, -tan)
    total = tl.abs((top + right) + (bottom + left))  # Triton 3.8 may reorder a chain of four
    noise = _roundings((tl.abs(top) + tl.abs(right)) + (tl.abs(bottom) + tl.abs(left)))
    return tl.where(total <= noise, 0.0, total)
