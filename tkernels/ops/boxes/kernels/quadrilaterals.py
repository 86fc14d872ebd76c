"""Quadrilaterals, and the area that two have in common.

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
def corners(numbers: tl.tuple) -> tl.tuple:
    """The four x and the four y."""
    return _every_other(numbers, 0), _every_other(numbers, 1)


@triton.jit
def signed_area(xs: tl.tuple, ys: tl.tuple) -> tl.tensor:
    return 0.5 * ((xs[2] - xs[0]) * (ys[3] - ys[1]) - (ys[2] - ys[0]) * (xs[3] - xs[1]))


@triton.jit
def from_numbers(numbers: tl.tuple) -> Rotated:
    xs, ys = corners(numbers)
    area = tl.abs(signed_area(xs, ys)).to(numbers[0].dtype)
    x1, y1, x2, y2 = numbers[0], numbers[1], numbers[0], numbers[1]
    for i in tl.static_range(2, 8, 2):
        x1, y1 = minimum(x1, numbers[i]), minimum(y1, numbers[i + 1])
        x2, y2 = maximum(x2, numbers[i]), maximum(y2, numbers[i + 1])
    fault = 0 * area  # NaN unless every number is finite
    return Rotated(x1 + fault, y1 + fault, x2, y2, area + fault, numbers)


@triton.jit
def rolled(four: tl.tuple) -> tl.tuple:
    """From the next corner on. A loop that takes the first edge and rolls need not be unrolled."""
    return four[1], four[2], four[3], four[0]


@triton.jit
def _edge(xs: tl.tuple, ys: tl.tuple, AT: tl.constexpr) -> tl.tuple:
    """Where it starts, the y at which it ends, and dx / dy."""
    end = ys[(AT + 1) % 4]
    return xs[AT], ys[AT], end, ratio(xs[(AT + 1) % 4] - xs[AT], end - ys[AT])


@triton.jit
def _area_between(edge_a: tl.tuple, edge_b: tl.tuple) -> tl.tensor:
    """Negative if one edge rises and the other falls."""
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
    """Exactly 0 where the terms cancel but for their roundings."""
    xs, ys = corners(b)
    edges_b = _edge(xs, ys, 0), _edge(xs, ys, 1), _edge(xs, ys, 2), _edge(xs, ys, 3)
    xs, ys = corners(a)
    total = tl.zeros((a[0] + b[0]).shape, tl.float64)
    size = total
    for _ in range(4):
        edge_a = _edge(xs, ys, 0)
        for j in tl.static_range(0, 4, 2):  # in pairs, as for rectangles
            first, second = _area_between(edge_a, edges_b[j]), _area_between(edge_a, edges_b[j + 1])
            total, size = total + (first + second), size + (tl.abs(first) + tl.abs(second))
        xs, ys = rolled(xs), rolled(ys)
    return tl.where(tl.abs(total) <= size * NOISE, 0.0, 0.5 * tl.abs(total)).to(a[0].dtype)
