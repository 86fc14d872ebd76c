"""Quadrilaterals, and the area that two have in common. Four corners stand for their convex hull.

A horizontal line meets each in an interval, whose ends lie on a rising and a falling edge. Two
intervals [p, q] and [r, s] share the length (|p - s| + |q - r| - |p - r| - |q - s|) / 2. So the
area is half a signed sum, over the 16 pairs of edges, of the horizontal gap between the two,
integrated over the heights that they share. That is continuous in the corners, so edges that
coincide are no special case. The terms of a thin box far exceed their sum, so they are in float64.
"""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.ratios import between, ratio, share
from tkernels.ops.boxes.kernels.rectangles import Rotated
from tkernels.ops.boxes.rotated_reference import QUADRILATERAL_NOISE
from tkernels.runtime.kernels import maximum, minimum

NOISE = tl.constexpr(QUADRILATERAL_NOISE)


@triton.jit
def _every_other(numbers: tl.tuple, FIRST: tl.constexpr) -> tl.tuple:
    wide = ()
    for i in tl.static_range(FIRST, 8, 2):
        wide += (numbers[i].to(tl.float64),)  # type: ignore[assignment]
    return wide


@triton.jit
def signed_area(xs: tl.tuple, ys: tl.tuple) -> tl.tensor:
    return 0.5 * ((xs[2] - xs[0]) * (ys[3] - ys[1]) - (ys[2] - ys[0]) * (xs[3] - xs[1]))


@triton.jit
def _swapped(four: tl.tuple, swaps_middle: tl.tensor, swaps_last: tl.tensor) -> tl.tuple:
    """Four values as they are, or with the middle two exchanged, or with the last two exchanged."""
    a, b, c, d = four
    return (
        a,
        tl.where(swaps_middle, c, b),
        tl.where(swaps_middle, b, tl.where(swaps_last, d, c)),
        tl.where(swaps_last, c, d),
    )


@triton.jit
def _without(four: tl.tuple, is_inner: tl.tuple) -> tl.tuple:
    """An inner corner is replaced by the one before it, which leaves an edge of no length."""
    outer = ()
    for i in tl.static_range(4):
        outer += (tl.where(is_inner[i], four[(i + 3) % 4], four[i]),)  # type: ignore[assignment]
    return outer


@triton.jit
def hull(numbers: tl.tuple) -> tl.tuple:
    """The convex hull of four points: the x and the y of its corners, and which point each one is.

    Of the three ways round four points, the one with the most area does not cross itself. If it
    turns backwards at some corner, that one lies inside the triangle of the others.
    """
    xs, ys = _every_other(numbers, 0), _every_other(numbers, 1)
    as_given = tl.abs(signed_area(xs, ys))
    by_middle = tl.abs(signed_area((xs[0], xs[2], xs[1], xs[3]), (ys[0], ys[2], ys[1], ys[3])))
    by_last = tl.abs(signed_area((xs[0], xs[1], xs[3], xs[2]), (ys[0], ys[1], ys[3], ys[2])))
    swaps_last = (by_last > as_given) & (by_last > by_middle)
    swaps_middle = (by_middle > as_given) & ~swaps_last
    xs, ys = _swapped(xs, swaps_middle, swaps_last), _swapped(ys, swaps_middle, swaps_last)
    area, is_inner = signed_area(xs, ys), ()
    for i in tl.static_range(4):
        in_x, in_y = xs[i] - xs[(i + 3) % 4], ys[i] - ys[(i + 3) % 4]
        turn = in_x * (ys[(i + 1) % 4] - ys[i]) - in_y * (xs[(i + 1) % 4] - xs[i])
        is_inner += (turn * area < 0,)  # type: ignore[assignment]
    zero = tl.zeros(area.shape, tl.int32)
    given = _swapped((zero, zero + 1, zero + 2, zero + 3), swaps_middle, swaps_last)
    return _without(xs, is_inner), _without(ys, is_inner), _without(given, is_inner)


@triton.jit
def from_numbers(numbers: tl.tuple) -> Rotated:
    # NaN unless every number is finite. The hull would not tell: it may leave an infinite one out.
    fault = 0 * signed_area(_every_other(numbers, 0), _every_other(numbers, 1)).to(numbers[0].dtype)
    xs, ys, _ = hull(numbers)
    area = tl.abs(signed_area(xs, ys)).to(numbers[0].dtype)
    x1, y1, x2, y2 = numbers[0], numbers[1], numbers[0], numbers[1]
    for i in tl.static_range(2, 8, 2):
        x1, y1 = minimum(x1, numbers[i]), minimum(y1, numbers[i + 1])
        x2, y2 = maximum(x2, numbers[i]), maximum(y2, numbers[i + 1])
    return Rotated(x1 + fault, y1 + fault, x2, y2, area + (0 * area + fault), numbers)


@triton.jit
def rolled(four: tl.tuple) -> tl.tuple:
    """The four values, starting from the second.

    A loop that always takes the first edge and then rolls the corners need not be unrolled.
    """
    return four[1], four[2], four[3], four[0]


@triton.jit
def _edge(xs: tl.tuple, ys: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    """The edge from corner AT: the x and y of its start, the y of its end, and dx / dy."""
    end = ys[(AT + 1) % 4]
    return xs[AT], ys[AT], end, ratio(xs[(AT + 1) % 4] - xs[AT], end - ys[AT])


@triton.jit
def _area_between(edge_a: tl.tuple, edge_b: tl.tuple) -> tl.tensor:
    """The area between two edges, over the heights that they share.

    It is negative if one edge rises and the other falls.
    """
    a_x, a_y, a_end, a_run = edge_a
    b_x, b_y, b_end, b_run = edge_b
    low, high = minimum(b_y, b_end), maximum(b_y, b_end)
    start, end = between(a_y, low, high), between(a_end, low, high)
    first = a_x - b_x + (start - a_y) * a_run - (start - b_y) * b_run
    last = a_x - b_x + (end - a_y) * a_run - (end - b_y) * b_run
    both = tl.abs(first) + tl.abs(last)
    mean_gap = 0.5 * both + share(minimum(first * last, 0.0), both)  # less where the edges cross
    return tl.where(b_end > b_y, end - start, start - end) * mean_gap


@triton.jit
def common_area(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The area that two quadrilaterals share.

    A result that is within rounding error of 0, or of the smaller one's area, becomes exactly that.
    """
    xs, ys, _given = hull(b)
    edges_b = _edge(xs, ys, 0), _edge(xs, ys, 1), _edge(xs, ys, 2), _edge(xs, ys, 3)
    area_b = tl.abs(signed_area(xs, ys))
    xs, ys, _given = hull(a)
    smaller = minimum(tl.abs(signed_area(xs, ys)), area_b)
    total = tl.zeros((a[0] + b[0]).shape, tl.float64)
    size = total
    for _ in range(4):
        edge_a = _edge(xs, ys, 0)
        for j in tl.static_range(0, 4, 2):  # in pairs, as for rectangles
            first, second = _area_between(edge_a, edges_b[j]), _area_between(edge_a, edges_b[j + 1])
            total, size = total + (first + second), size + (tl.abs(first) + tl.abs(second))
        xs, ys = rolled(xs), rolled(ys)
    common, noise = 0.5 * tl.abs(total), 0.5 * size * NOISE
    common = tl.where(common <= noise, 0.0, tl.where(common >= smaller - noise, smaller, common))
    return common.to(a[0].dtype)
