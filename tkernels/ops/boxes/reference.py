"""Box overlap in plain torch: the CPU path and the definition."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.boxes import rotated_reference as rotated
from tkernels.ops.boxes.checks import OverlapOptions
from tkernels.ops.boxes.ratios import ratio, share
from tkernels.runtime import checks, dtypes
from tkernels.runtime.groups import grouped

ASPECT_WEIGHT = 4 / math.pi**2

_TILE = 2**16  # pairs at a time, so that temporaries stay in cache
_TILE_COLS = 2**14


class Boxes(NamedTuple):
    """Corners as `[2, ...]`, x then y. Contiguous coordinates let the work on pairs vectorise."""

    low: Tensor
    high: Tensor
    area: Tensor

    def part(self, *index: slice | None) -> "Boxes":
        at = (..., *index)
        return Boxes(self.low[at], self.high[at], self.area[at])


class Measure(NamedTuple):
    """What to compute. `kernels/measures.py` does the same operations in the same order."""

    mode: str
    offset: float | None
    eps: float
    is_loss: bool  # 1 - the measure, with `eps` in every denominator

    def lengths(self, low: Tensor, high: Tensor) -> Tensor:
        return high - low if self.offset is None else (high - low).add_(self.offset)

    def denominator(self, area: Tensor) -> Tensor:
        return area + self.eps if self.is_loss else area

    def common_sides(self, a: Boxes, b: Boxes) -> Tensor:
        return self.lengths(a.low.maximum(b.low), a.high.minimum(b.high)).relu_()

    def hull_sides(self, a: Boxes, b: Boxes) -> Tensor:
        """The width and height of the smallest box around both."""
        return self.lengths(a.low.minimum(b.low), a.high.maximum(b.high)).relu_()

    def angle(self, boxes: Boxes) -> Tensor:
        """atan(width / height), signs and all. It is 0 for a point."""
        width, height = self.lengths(boxes.low, boxes.high).unbind()
        return torch.atan2(torch.where(height < 0, -width, width), height.abs())

    def as_corners(self, fmt: str, *pair: Tensor) -> Iterator[Any]:
        """Both operands, as `Boxes` or `Rotated`, with one rank and the dtype to compute in."""
        dtype, rank = dtypes.working_float(*(x.dtype for x in pair)), max(x.ndim for x in pair)
        for boxes in pair:
            coordinates = boxes[(None,) * (rank - boxes.ndim)].movedim(-1, 0).to(dtype).contiguous()
            if len(coordinates) > 4:
                yield rotated.as_rotated(coordinates, fmt)
                continue
            low, high = coordinates.chunk(2)
            if fmt == "xywh":
                high = low + high
            elif fmt == "cxcywh":
                low, high = low - 0.5 * high, low + 0.5 * high
            yield Boxes(low, high, area_of(self.lengths(low, high).relu_()))


@grouped
def box_iou(
    boxes1: Tensor, boxes2: Tensor, options: OverlapOptions, out_dtype: torch.dtype | None
) -> Tensor:
    measure = Measure(options.mode, options.offset, options.eps, options.is_loss)
    a, b = measure.as_corners(options.fmt, boxes1, boxes2)
    if options.pairing == "pairwise":
        return matrix(a, b, measure, out_dtype)
    return overlap(a, b, measure).to(out_dtype or a.area.dtype)


def matrix(a: Boxes, b: Boxes, measure: Measure, out_dtype: torch.dtype | None = None) -> Tensor:
    batch = checks.broadcast("", "", a.area.shape[:-1], b.area.shape[:-1])
    out = a.area.new_empty((*batch, a.area.shape[-1], b.area.shape[-1]), dtype=out_dtype)
    for rows, cols in tiles(out.shape):
        out[..., rows, cols] = overlap(a.part(rows, None), b.part(None, cols), measure)
    return out


def tiles(shape: torch.Size) -> Iterator[tuple[slice, ...]]:
    """Rows and columns that cover a batch of matrices."""
    *batch, n_rows, n_cols = shape
    width = math.ceil(n_cols / math.ceil(n_cols / _TILE_COLS)) if n_cols else 1
    height = math.ceil(_TILE / (width * math.prod(batch) or 1))
    return itertools.product(
        [slice(row, row + height) for row in range(0, n_rows, height)],
        [slice(col, col + width) for col in range(0, n_cols, width)],
    )


def area_of(sides: Tensor) -> Tensor:
    return torch.mul(*sides.unbind())


def squared_norm(vectors: Tensor) -> Tensor:
    return torch.add(*(vectors * vectors).unbind())


def centre_gap(a: Boxes, b: Boxes) -> Tensor:
    return (a.low + a.high) * 0.5 - (b.low + b.high) * 0.5


def overlap(a: Any, b: Any, measure: Measure) -> Tensor:
    """Between boxes whose fields broadcast against each other."""
    value = rotated.probiou(a, b) if measure.mode == "probiou" else _of_areas(a, b, measure)
    return 1 - value if measure.is_loss else value


def _of_areas(a: Any, b: Any, measure: Measure) -> Tensor:
    mode, is_upright = measure.mode, isinstance(a, Boxes)
    common = area_of(measure.common_sides(a, b)) if is_upright else rotated.common_area(a, b)
    whole = a.area if mode == "iof" else (a.area + b.area).sub_(common)
    value = iou = share(common, measure.denominator(whole))
    if mode == "giou":
        hull = area_of(measure.hull_sides(a, b))
        value = iou - share(hull - whole, measure.denominator(hull))
    elif mode in ("diou", "ciou"):
        diagonal = squared_norm(measure.hull_sides(a, b)).add_(measure.eps)
        value = iou - ratio(squared_norm(centre_gap(a, b)), diagonal)
    if mode == "ciou":
        aspect = ASPECT_WEIGHT * (measure.angle(a) - measure.angle(b)).square_()
        value -= ratio(aspect, 1 - iou + aspect + measure.eps) * aspect
    return value
