"""A call as the kernels see it: rows x columns going to slots x columns."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from tkernels import tuning
from tkernels.ops.scatter import axis, spaces
from tkernels.ops.scatter.slots import Along, Slots, Tiling
from tkernels.ops.scatter.terms import Operands
from tkernels.runtime.checks import AXIS_LIMIT
from tkernels.runtime.layout import Strided, cdiv, divisor, multiple, strided
from tkernels.runtime.plan import Const, Multiple, Operand, Plan, map_leaves

VECTOR = 4
"""Columns in one access: a full vector of the narrowest accumulator."""


class Term(NamedTuple):
    """A function of `terms.py`, with its arguments."""

    fn: Any
    operands: Operands

    @classmethod
    def of(cls, fn: Any, rows: Sequence[Strided] = (), tables: Sequence[Strided] = ()) -> "Term":
        positioned = fn.arg_names[0] == "position"
        return cls(fn, Operands(Const(positioned), tuple(rows), tuple(tables)))


def _rule(out_of_range: str) -> tuple[Const, Const]:
    return Const(out_of_range == "wrap"), Const(out_of_range != "skip")


def _broadcast(operand: Operand, shape: Sequence[int]) -> Operand:
    """Unlike `expand`, this keeps the stride of a lone element, and so its compiled kernel."""
    axes = zip(operand.shape, shape, operand.strides, strict=True)
    strides = tuple(stride if own == size else 0 for own, size, stride in axes)
    return replace(operand, shape=tuple(shape), strides=strides)


def _widths(args: tuple[Any, ...], vector: int) -> tuple[Any, ...]:
    """`args` marked for accesses of `vector` columns instead of VECTOR."""
    return map_leaves(lambda x: multiple(x.value, vector) if isinstance(x, Multiple) else x, args)


def _row_axes(index: Operand, dim: int) -> list[int]:
    """`dim` and the axes along which the index varies.

    Axes before `dim` are rows too, if the later columns fill a vector: joined to those, they would
    hide from the compiler that columns are contiguous.
    """
    varies = [i == dim or (index.strides[i] != 0 and n != 1) for i, n in enumerate(index.shape)]
    wide = math.prod(n for i, n in enumerate(index.shape) if i > dim and not varies[i]) >= VECTOR
    rows = [i for i, n in enumerate(index.shape) if varies[i] or (wide and i < dim and n > 1)]
    if math.prod(index.shape[i] for i in rows) > AXIS_LIMIT:  # too many to sort
        return [i for i in rows if varies[i]]
    return rows


@dataclass(frozen=True)
class Problem:
    plan: Plan
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    slot_shape: tuple[int, ...]
    col_axes: Sequence[int]  # counted from the end, where both shapes have them
    slots: Any = None  # None if offsets stand in for an index

    @classmethod
    def by_coordinates(
        cls, plan: Plan, data: Operand, indices: Operand, updates: Operand, out_of_range: str
    ) -> "Problem":
        *batch, k = indices.shape
        view = strided(indices, rows=range(len(batch)), cols=[len(batch)])
        bounds = data.shape[:k]
        slots = Slots(view, bounds, (), *_rule(out_of_range), math.prod(batch), math.prod(bounds))
        return cls(plan, data.dtype, updates.shape, data.shape, range(k - data.ndim, 0), slots)

    @classmethod
    def along(
        cls, plan: Plan, dtype: torch.dtype, shape: tuple[int, ...], index: Operand,
        dim: int, dim_size: int, out_of_range: str,
    ) -> "Problem":  # fmt: skip
        rank = len(shape)
        index = _broadcast(axis.aligned(index, rank, dim), shape)
        row_axes = _row_axes(index, dim)
        outer = math.prod(shape[i] for i in row_axes if i < dim)
        inner = math.prod(shape[i] for i in row_axes if i > dim)
        slots = Slots(
            strided(index, rows=row_axes),
            (dim_size,),
            Along(divisor(shape[dim]), divisor(inner)) if len(row_axes) > 1 else (),
            *_rule(out_of_range),
            outer * shape[dim] * inner,
            outer * dim_size * inner,
        )
        col_axes = [i - rank for i in range(rank) if i not in row_axes]
        return cls(plan, dtype, shape, axis.resized(shape, dim, dim_size), col_axes, slots)

    @property
    def cols(self) -> int:
        return math.prod(self.slot_shape[i] for i in self.col_axes)

    def _view(self, operand: Operand, shape: tuple[int, ...]) -> Strided:
        cols = [len(shape) + i for i in self.col_axes]
        rows = [i for i in range(len(shape)) if i not in cols]
        return strided(_broadcast(operand, shape), (), rows, cols, VECTOR)

    def rows(self, operand: Operand) -> Strided:
        return self._view(operand, self.row_shape)

    def table(self, operand: Operand) -> Strided:
        return self._view(operand, self.slot_shape)

    def scratch(self, dtype: torch.dtype, rows: int | None = None) -> Strided:
        """A table, or that many rows."""
        shape = [self.slots.n_slots if rows is None else rows, self.cols]
        return strided(self.plan.scratch(shape, dtype), (), [0], [1], VECTOR)

    def scratch_column(self) -> Strided:
        """One int32 for each slot."""
        return strided(self.plan.scratch([self.slots.n_slots], torch.int32), rows=[0])

    def choose(self, space: tuning.Space, rows: int) -> tuning.Config:
        return tuning.choose(self.plan, space, self.dtype, rows=rows, cols=self.cols)

    @functools.cached_property
    def config(self) -> tuning.Config:
        return self.choose(spaces.TILE, self.slots.n_rows)

    def launch(
        self, kernel: Any, rows: int, *args: Any,
        config: tuning.Config | None = None, vector: int = VECTOR, **named: Any,
    ) -> None:  # fmt: skip
        """Tiles over `rows` and all columns. With no columns, the indices are still checked."""
        config = config or self.config
        if vector == 1 or self.cols % VECTOR:
            config = spaces.without_vectors(config)
        col_tiles = max(cdiv(self.cols, config["COLS"]), 1)
        tiling = Tiling(rows, multiple(self.cols, VECTOR), divisor(col_tiles))
        programs = cdiv(rows, config["ROWS"]) * col_tiles
        self.plan.launch(kernel, programs, *_widths((*args, tiling), vector), **named, **config)

    def launch_on_slots(self, kernel: Any, in_place: bool, *args: Any, **named: Any) -> None:
        """A pass over all slots; in place, only over those touched if that is shorter."""
        slots = self.slots
        rows = min(slots.n_rows, slots.n_slots) if in_place else slots.n_slots
        self.launch(kernel, rows, *args, slots if in_place else None, **named)

    def indices_only(self) -> "Problem":
        """The same slots with a single column."""
        return _IndicesOnly(self.plan, torch.int32, (), (), (), self.slots)


class _IndicesOnly(Problem):
    @functools.cached_property
    def config(self) -> tuning.Config:
        return {**spaces.ROW_BLOCK, "COLS": 1}
