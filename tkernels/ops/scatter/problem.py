"""From tensors of any rank to the arguments of the scatter kernels."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.scatter import axis, configs
from tkernels.ops.scatter.kernels.edges import Edge, EdgeViews
from tkernels.ops.scatter.kernels.slots import Along, Slots, Tiling
from tkernels.ops.scatter.kernels.stages import Segments
from tkernels.ops.scatter.kernels.terms import Operands
from tkernels.runtime import layout
from tkernels.runtime.arguments import const
from tkernels.runtime.call import Call
from tkernels.runtime.checks import AXIS_LIMIT
from tkernels.runtime.layout import NARROW_LIMIT, Layout, Strided, cdiv, divisor
from tkernels.tuning import Config, configure

VECTOR = 4
"""Columns in one access: a full vector of the narrowest accumulator."""

Matrix = tuple[Tensor, Sequence[int] | None]
"""A tensor, and the shape that it broadcasts to; None for scratch, which is a matrix already."""


class EdgeOperands(NamedTuple):
    """For `kernels/edges.py`. A tensor with too few axes has the first ones, as a weight does."""

    sources: Slots
    per_source: Sequence[Matrix] = ()
    weight: Tensor | None = None
    features: Tensor | None = None
    activation: Any = None


class Term(NamedTuple):
    """A function of `kernels/terms.py`, with its arguments."""

    fn: Any
    per_row: Sequence[Matrix] = ()
    per_slot: Sequence[Matrix] = ()
    edges: EdgeOperands | None = None  # in place of `per_row`, if the rows are a graph's edges

    def wide_operands(self, rank: int) -> int:
        """How many it loads for each value. A weight counts only if it has all `rank` axes."""
        count = len(self.per_row) + len(self.per_slot)
        if self.edges is not None:
            own = [x for x in (self.edges.weight, self.edges.features) if x is not None]
            count += len(self.edges.per_source) + sum([x.ndim == rank for x in own])
        return count


@layout.memoised
def _contiguous(cols: int | None, vector: int) -> Layout:
    """Of a row-major matrix; None for one that has no axis of columns."""
    return layout.strided((), (cols or 1, 1), (), [0], () if cols is None else [1], vector)


def _row_axes(shape: Sequence[int], index_strides: Sequence[int], dim: int) -> list[int]:
    """`dim` and the axes along which the index varies.

    Axes before `dim` are rows too, if the later columns fill a vector: joined to those, they would
    hide from the compiler that columns are contiguous.
    """
    varies = [i == dim or (index_strides[i] != 0 and n != 1) for i, n in enumerate(shape)]
    wide = math.prod([n for i, n in enumerate(shape) if i > dim and not varies[i]]) >= VECTOR
    rows = [i for i, n in enumerate(shape) if varies[i] or (wide and i < dim and n > 1)]
    if math.prod([shape[i] for i in rows]) > AXIS_LIMIT:  # too many to sort
        return [i for i in rows if varies[i]]
    return rows


def _slots(
    call: Call,
    indices: Strided,
    bounds: tuple[int, ...],
    along: Any,
    out_of_range: str,
    n_rows: int,
    n_slots: int,
) -> Slots:
    call.key += len(bounds), len(along), out_of_range
    call.wide |= max(n_rows, n_slots, *bounds) >= NARROW_LIMIT  # some kernels see only the indices
    wraps, asserts = out_of_range == "wrap", out_of_range != "skip"
    return Slots(indices, bounds, along, wraps, asserts, n_rows, n_slots)


def column(call: Call, x: Tensor) -> Strided:
    rows, row_class = layout.single_axis(x.stride()[0], 1)
    return call.indices(x, ((), rows, (), row_class))


def slots_of(call: Call, index: Tensor, n_slots: int, out_of_range: str) -> Slots:
    """For one index in each row."""
    return _slots(call, column(call, index), (n_slots,), (), out_of_range, index.shape[0], n_slots)


def given_segments(call: Call, order: Tensor, offsets: Tensor) -> Segments:
    """Those of a SortedIndex."""
    call.key.append("sorted")
    sizes = offsets.shape[0] - 1, order.shape[0]
    return Segments(column(call, offsets), *sizes, column(call, order), None, True)


class ScatterProblem:
    """One scatter, seen as a matrix of rows x columns that is reduced into slots x columns.

    `col_axes` are negative, so they index both `row_shape` and `slot_shape`. `slots` is None for
    `segment_csr`, which has offsets and no index. `segments` is None unless the caller has them.
    """

    segments: Segments | None = None
    config: Config  # of the passes over rows and slots, once `tune_as` has chosen it
    _by_slabs = False

    def __init__(
        self,
        call: Call,
        dtype: torch.dtype,
        row_shape: Sequence[int],
        slot_shape: Sequence[int],
        col_axes: Sequence[int],
        slots: Any = None,
    ) -> None:
        self.call, self.dtype, self.slots = call, dtype, slots
        self.row_shape, self.slot_shape, self._col_axes = row_shape, slot_shape, col_axes
        self.cols = 1
        for col_axis in col_axes:
            self.cols *= slot_shape[col_axis]

    @classmethod
    def by_coordinates(
        cls, call: Call, data: Tensor, indices: Tensor, updates: Tensor, out_of_range: str
    ) -> "ScatterProblem":
        *batch, k = shape = indices.shape
        axes = layout.strided(shape, indices.stride(), (), range(len(batch)), [len(batch)])
        bounds, n_rows = tuple(data.shape[:k]), math.prod(batch)
        view = call.indices(indices, axes)
        slots = _slots(call, view, bounds, (), out_of_range, n_rows, math.prod(bounds))
        return cls(call, data.dtype, updates.shape, data.shape, range(k - data.ndim, 0), slots)

    @classmethod
    def along(
        cls,
        call: Call,
        dtype: torch.dtype,
        shape: Sequence[int],
        index: Tensor,
        dim: int,
        dim_size: int,
        out_of_range: str,
        order: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> "ScatterProblem":
        """`order` and `offsets` are those of a SortedIndex."""
        rank, length, along = len(shape), shape[dim], ()
        segments = None
        if order is not None and offsets is not None:
            segments = given_segments(call, order, offsets)
        col_axes: Sequence[int]
        if segments or (dim == 0 and index.shape == (length,)):  # as in a graph
            slots = slots_of(call, index, dim_size, out_of_range)
            col_axes = [i - rank for i in range(rank) if i != dim] if dim else range(1 - rank, 0)
        else:
            index_shape = axis.aligned_sizes(index.shape, 1, rank, dim)
            index_strides = axis.aligned_sizes(index.stride(), 0, rank, dim)
            strides = layout.broadcast_strides(index_shape, index_strides, shape)
            row_axes = _row_axes(shape, strides, dim)
            view = call.indices(index, layout.strided(shape, strides, (), row_axes, ()))
            col_axes = [i - rank for i in range(rank) if i not in row_axes]
            others = math.prod([shape[i] for i in row_axes if i != dim])
            if len(row_axes) > 1:
                inner = math.prod([shape[i] for i in row_axes if i > dim])
                along = Along(divisor(length), divisor(inner))  # type: ignore[assignment]
            counts = others * length, others * dim_size
            slots = _slots(call, view, (dim_size,), along, out_of_range, *counts)
        problem = cls(call, dtype, shape, axis.resized(shape, dim, dim_size), col_axes, slots)
        problem.segments = segments
        return problem

    def tune_as(self, reduction: str, accumulator: torch.dtype | None = None) -> None:
        """Choose the tile, for a reduction that `configs.TILES` has, or for "gather".

        Where atomics go to one slab of columns at a time, it is the tile for that many columns.
        """
        n_rows, n_slots, cols = self.slots.n_rows, self.slots.n_slots, self.cols
        if accumulator is not None and self.segments is None:
            cols = configs.slab_cols(n_rows, n_slots, cols, accumulator.itemsize)
        space, self._by_slabs = configs.tile_space(reduction, n_rows, n_slots), cols < self.cols
        self.config = configure(self.call, space, self.dtype, n_rows, cols)

    def indices_only(self) -> "ScatterProblem":
        """The same slots with a single column."""
        problem = ScatterProblem(self.call, torch.int32, (), (), (), self.slots)
        problem.config = configs.INDICES_ONLY
        return problem

    def per_row(self, x: Tensor) -> Matrix:
        return x, self.row_shape

    def per_slot(self, x: Tensor) -> Matrix:
        return x, self.slot_shape

    def scratch(self, dtype: torch.dtype, rows: int | None = None) -> Matrix:
        """A row for each slot, or that many rows."""
        rows = self.slots.n_slots if rows is None else rows
        return self.call.empty((rows, self.cols), dtype), None

    def scratch_column(self) -> Matrix:
        """One int32 for each slot."""
        return self.call.empty((self.slots.n_slots,), torch.int32), None

    def view(self, matrix: Matrix, vector: int = VECTOR, leads: bool = False) -> Strided:
        """As a kernel argument, for accesses of `vector` columns.

        A tensor with too few axes broadcasts as in torch. With `leads`, it has the first axes
        instead of the last, as an edge's weight does.
        """
        (x, shape), col_axes = matrix, self._col_axes
        if shape is None:
            return self.call.view(x, _contiguous(self.cols if x.ndim == 2 else None, vector))
        columns_come_last = not col_axes or col_axes[0] == -len(col_axes)
        if columns_come_last and x.shape == shape and x.is_contiguous():
            return self.call.view(x, _contiguous(self.cols if col_axes else None, vector))
        cols = [len(shape) + i for i in col_axes]
        rows = [i for i in range(len(shape)) if i not in cols]
        sizes, steps = tuple(x.shape), x.stride()
        if leads:
            missing = len(shape) - x.ndim
            sizes, steps = (*x.shape, *[1] * missing), (*x.stride(), *[0] * missing)
        strides = layout.broadcast_strides(sizes, steps, shape)
        return self.call.view(x, layout.strided(shape, strides, (), rows, cols, vector))

    def operands(self, term: Term, vector: int = VECTOR) -> Operands:
        fn, per_row, per_slot, edges = term
        self.call.key += len(per_row), len(per_slot)
        return Operands(
            positioned=fn.arg_names[0] == "position",  # as `kernels/terms.py` says
            are_edges=edges is not None,
            per_row=tuple([self.view(each, vector) for each in per_row]),
            per_slot=tuple([self.view(each, vector, edges is not None) for each in per_slot]),
            edges=None if edges is None else self._edges(edges, vector),
        )

    def _edges(self, edges: EdgeOperands, vector: int) -> EdgeViews:
        sources, per_source, weight, features, activation = edges
        has_heads = weight is not None and weight.ndim < len(self.row_shape)
        head_width = vector if has_heads and self.row_shape[-1] % vector == 0 else 1
        kind = activation if isinstance(activation, str) else type(activation).__name__
        self.call.key += head_width, len(per_source), weight is None, features is None, kind
        own = [
            x if x is None else self.view(self.per_row(x), vector, True) for x in (weight, features)
        ]
        gathered = tuple([self.view(each, vector, True) for each in per_source])
        return EdgeViews(Edge(own[0], own[1], activation), sources, gathered, const(head_width))

    def launch(
        self,
        kernel: Any,
        rows: int,
        args: tuple[Any, ...],
        *constants: Hashable,
        vector: int = VECTOR,
        config: Config | None = None,
        has_atomics: bool = False,
    ) -> None:
        """Tiles over `rows` and all columns. With no columns, the indices are still checked."""
        call, cols, config = self.call, self.cols, config or self.config
        height, width, warps = config["ROWS"], config["COLS"], config["num_warps"]
        if cols % VECTOR and not has_atomics:
            warps = configs.without_vectors(height, width, warps)
        row_tiles, col_tiles = cdiv(rows, height), cdiv(cols, width) or 1
        by_slabs = has_atomics and int(self._by_slabs)
        inner_tiles = divisor(row_tiles if by_slabs else col_tiles)
        tiling = Tiling(rows, call.index(cols, vector), by_slabs, inner_tiles)
        call.launch(
            kernel, row_tiles * col_tiles, warps, (*args, tiling), *constants, height, width
        )

    def launch_on_slots(
        self, kernel: Any, in_place: bool, args: tuple[Any, ...], *constants: Hashable
    ) -> None:
        """A pass over all slots; in place, only over those touched if that is shorter."""
        slots = self.slots
        self.call.key.append(in_place)
        rows = min(slots.n_rows, slots.n_slots) if in_place else slots.n_slots
        self.launch(kernel, rows, (*args, slots if in_place else None), *constants)
