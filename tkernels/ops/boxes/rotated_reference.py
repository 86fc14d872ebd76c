"""The geometry of rotated boxes in plain torch: the CPU path and the definition.

`kernels/rectangles.py` and `kernels/quadrilaterals.py` explain it. They do the same operations in
the same order, so an IoU has the same bits on every device.
"""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tkernels.ops.boxes.ratios import ratio

QUARTER_TURN = (
    201 / 2**7,
    2029 / 2**22,
    math.pi / 2 - 201 / 2**7 - 2029 / 2**22 + math.cos(math.pi / 2),
)
"""pi / 2 as a sum. The first two parts are so short that their multiples are exact.

The cosine is what `math.pi / 2` falls short by.
"""

PARALLEL = 2.0**-60
"""A smaller sine counts as 0, so that no slope overflows."""

QUADRILATERAL_NOISE = 2.0**-40
"""The rounding error of a common area, as a share of the size of its terms.

An area that is this close to 0, or to the smaller box's area, becomes exactly that.
"""

_WAYS_ROUND = [0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]


class Rotated(NamedTuple):
    """`low` and `high` bound the boxes. A subclass says what the 8 rows of `outline` hold."""

    low: Tensor
    high: Tensor
    area: Tensor
    outline: Tensor

    def part(self, *index: slice | None) -> Self:
        return type(self)(*(x[(..., *index)] for x in self))


class Rectangles(Rotated):
    """The centre; half the width and height; cos and sin; what the centre lost in rounding."""


class Quadrilaterals(Rotated):
    """x, y of each corner, as they were given."""


def _between(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return x.maximum(low).minimum(high)


def _direction(angle: Tensor, fmt: str) -> tuple[Tensor, Tensor]:
    if fmt == "cxcywha":
        quarters, rest = (angle * (2 / math.pi) + 0.5).floor(), angle
        for part in QUARTER_TURN:
            rest = rest - quarters * part
    else:
        quarters = (0.5 - angle * (1 / 90)).floor()
        rest = (angle + quarters * 90) * (-math.pi / 180)
    rest = rest.clamp(-1, 1)
    square, cos, sin = rest * rest, torch.zeros_like(rest), torch.zeros_like(rest)
    for n in range(18 if angle.dtype == torch.float64 else 10, 0, -2):
        sign = 1 - n % 4
        cos = (cos + sign / math.factorial(n)) * square
        sin = (sin + sign / math.factorial(n + 1)) * square
    cos, sin = 1 + cos, rest + rest * sin
    quadrant = quarters - 4 * (quarters * 0.25).floor()
    is_odd, is_opposite = (quadrant == 1) | (quadrant == 3), quadrant >= 2
    cos, sin = (-sin).where(is_odd, cos), cos.where(is_odd, sin)
    return (-cos).where(is_opposite, cos), (-sin).where(is_opposite, sin)


def _to_centre(halves: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos * halves[0] - sin * halves[1], sin * halves[0] + cos * halves[1]])


def _rectangles(numbers: Tensor, fmt: str) -> Rectangles:
    centre, halves = numbers[:2], 0.5 * numbers[2:4].relu()
    (half_w, half_h), (cos, sin) = halves, _direction(numbers[4], fmt)
    point, rest = centre, torch.zeros_like(centre)
    if fmt == "xywhr":
        wide = centre + _to_centre(halves.double(), *_direction(numbers[4].double(), fmt))
        centre, point = centre + _to_centre(halves, cos, sin), wide.to(cos.dtype)
        rest = (wide - point).to(cos.dtype)
    reach = cos.abs() * halves + sin.abs() * halves.flip(0)
    margin = 4 * torch.finfo(cos.dtype).eps * (torch.add(*centre.abs()) + torch.add(*reach))
    reach += margin
    outline = torch.cat([point, halves, torch.stack([cos, sin]), rest])
    return Rectangles(centre - reach, centre + reach, 4 * (half_w * half_h) + 0 * margin, outline)


def signed_area(xs: Tensor, ys: Tensor) -> Tensor:
    return 0.5 * ((xs[2] - xs[0]) * (ys[3] - ys[1]) - (ys[2] - ys[0]) * (xs[3] - xs[1]))


def hull(outline: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The convex hull of four points: the x and the y of its corners, and which point each is."""
    xs, ys = outline[0::2].double(), outline[1::2].double()
    areas = torch.stack([signed_area(xs[order], ys[order]).abs() for order in _WAYS_ROUND])
    given = torch.tensor(_WAYS_ROUND, device=xs.device)[areas.max(0).indices].movedim(-1, 0)
    xs, ys = xs.gather(0, given), ys.gather(0, given)
    in_x, in_y = xs - xs.roll(1, 0), ys - ys.roll(1, 0)
    is_inner = (in_x * in_y.roll(-1, 0) - in_y * in_x.roll(-1, 0)) * signed_area(xs, ys) < 0
    xs, ys, given = (x.roll(1, 0).where(is_inner, x) for x in (xs, ys, given))
    return xs, ys, given


def as_rotated(numbers: Tensor, fmt: str) -> Rotated:
    """Rotated boxes, from a tensor whose first axis holds their numbers."""
    if fmt != "xyxyxyxy":
        return _rectangles(numbers, fmt)
    fault = 0 * signed_area(numbers[0::2].double(), numbers[1::2].double()).to(numbers.dtype)
    area = signed_area(*hull(numbers)[:2]).abs().to(numbers.dtype)
    points = numbers.unflatten(0, (4, 2))
    return Quadrilaterals(points.amin(0) + fault, points.amax(0), area + 0 * area + fault, numbers)


def placed(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The centre and direction of the rectangles with outline `b`, seen from those of `a`."""
    (dx, dy), (cos_a, sin_a), (cos_b, sin_b) = b[:2] - a[:2] + (b[6:] - a[6:]), a[4:6], b[4:6]
    cos, sin = cos_b * cos_a + sin_b * sin_a, sin_b * cos_a - cos_b * sin_a
    is_level, is_upright = sin.abs() < PARALLEL, cos.abs() < PARALLEL
    cos, sin = (
        cos.sign().where(is_level, cos).masked_fill(is_upright, 0),
        sin.sign().where(is_upright, sin).masked_fill(is_level, 0),
    )
    return dx * cos_a + dy * sin_a, dy * cos_a - dx * sin_a, cos, sin


def corners(
    x: Tensor, y: Tensor, cos: Tensor, sin: Tensor, halves: Tensor
) -> tuple[Tensor, Tensor]:
    def along(centre: Tensor, of_width: Tensor, of_height: Tensor) -> Tensor:
        first, second = of_width + of_height, of_width - of_height
        return torch.stack([centre - first, centre + second, centre + first, centre - second])

    half_w, half_h = halves
    return along(x, cos * half_w, -(sin * half_h)), along(y, sin * half_w, cos * half_h)


def _size_of_sum(terms: Tensor) -> Tensor:
    """The magnitude of the sum, which is taken in pairs as in the kernels."""
    return sum(terms[2::2] + terms[3::2], terms[0] + terms[1]).abs()


def _common_of_rectangles(a: Tensor, b: Tensor) -> Tensor:
    (x, y, cos, sin), (half_w, half_h) = placed(a, b), a[2:4]
    xs, ys = corners(x, y, cos, sin, b[2:4])
    tan, cot = ratio(sin, cos), ratio(cos, sin)
    rise, run = torch.stack([tan, -cot] * 2), torch.stack([cot, -tan] * 2)
    start_x, start_y = _between(xs, -half_w, half_w), _between(ys, -half_h, half_h)
    end_x, end_y = start_x.roll(-1, 0), start_y.roll(-1, 0)
    low, high, outside = start_y.minimum(end_y), start_y.maximum(end_y), start_x - xs
    enters = _between(ys + outside * rise, low, high)
    leaves = _between(ys.roll(-1, 0) + outside.roll(-1, 0) * rise, low, high)
    middle = xs + (0.5 * (enters + leaves) - ys) * run
    middle = _between(middle, start_x.minimum(end_x), start_x.maximum(end_x))
    terms = start_x * (enters - start_y) + middle * (leaves - enters) + end_x * (end_y - leaves)
    common, noise = _size_of_sum(terms), 4 * torch.finfo(a.dtype).eps * _size_of_sum(terms.abs())
    return common.masked_fill_(common <= noise, 0)


def _common_of_quadrilaterals(a: Tensor, b: Tensor) -> Tensor:
    def edges(xs: Tensor, ys: Tensor) -> tuple[Tensor, ...]:
        ends = ys.roll(-1, 0)
        return xs, ys, ends, ratio(xs.roll(-1, 0) - xs, ends - ys)

    hull_a, hull_b = hull(a)[:2], hull(b)[:2]
    a_x, a_y, a_end, a_run = (x[:, None] for x in edges(*hull_a))
    b_x, b_y, b_end, b_run = edges(*hull_b)
    low, high = b_y.minimum(b_end), b_y.maximum(b_end)
    start, end = _between(a_y, low, high), _between(a_end, low, high)
    first, last = (a_x - b_x + (y - a_y) * a_run - (y - b_y) * b_run for y in (start, end))
    both = first.abs() + last.abs()
    mean = 0.5 * both + ratio((first * last).clamp(max=0), both)
    terms = ((end - start).where(b_end > b_y, start - end) * mean).flatten(0, 1)
    common, noise = 0.5 * _size_of_sum(terms), 0.5 * QUADRILATERAL_NOISE * _size_of_sum(terms.abs())
    smaller = signed_area(*hull_a).abs().minimum(signed_area(*hull_b).abs())
    whole_or_part = smaller.where(common >= smaller - noise, common)
    return whole_or_part.masked_fill_(common <= noise, 0).to(a.dtype)


def common_area(a: Rotated, b: Rotated) -> Tensor:
    """The area shared by boxes whose fields broadcast. Only pairs whose bounds meet are clipped."""
    near = torch.mul(*(a.high.minimum(b.high) - a.low.maximum(b.low)).relu_()) != 0
    common = torch.zeros_like(near, dtype=a.area.dtype)
    # `[None]` adds an axis, since a single pair has none to index.
    at: Any = slice(None), *near[None].nonzero(as_tuple=True)
    outlines = (x.outline[:, None].expand(8, 1, *near.shape)[at] for x in (a, b))
    of_pairs = _common_of_rectangles if isinstance(a, Rectangles) else _common_of_quadrilaterals
    common[None][at[1:]] = of_pairs(*outlines)
    return common.minimum(a.area.minimum(b.area))


class Gaussians(NamedTuple):
    """The parts of ProbIoU. `kernels/gaussians.py` names them."""

    placement: tuple[Tensor, ...]
    in_b: tuple[Tensor, Tensor]
    unlike: tuple[Tensor, Tensor, Tensor]
    product: Tensor
    excess: Tensor
    distance: Tensor
    affinity: Tensor
    hellinger: Tensor


def gaussians(a: Rotated, b: Rotated) -> Gaussians:
    x, y, cos, sin = placement = placed(a.outline, b.outline)
    (w1, h1), (w2, h2) = 2 * a.outline[2:4], 2 * b.outline[2:4]
    u, v = cos * x + sin * y, cos * y - sin * x
    size, shape, crossed = unlike = a.area - b.area, w1 * h2 - w2 * h1, w1 * w2 - h1 * h2
    product, excess = 4 * (a.area * b.area), size**2 + (cos * shape) ** 2 + (sin * crossed) ** 2
    whole = product + excess
    squares = ((h1 * x) ** 2 + (w1 * y) ** 2) + ((h2 * u) ** 2 + (w2 * v) ** 2)
    distance, alike = ratio(3 * squares, whole), ratio(product, whole)
    affinity = (-distance).exp() * alike.sqrt()
    hellinger = ((ratio(excess, whole) - alike * (-2 * distance).expm1()) / (1 + affinity)).sqrt()
    return Gaussians(placement, (u, v), unlike, product, excess, distance, affinity, hellinger)


def probiou(a: Rotated, b: Rotated) -> Tensor:
    parts = gaussians(a, b)
    return parts.affinity / (1 + parts.hellinger)
