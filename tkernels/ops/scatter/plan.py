"""Chooses a scatter's strategy from its reduction and dtype."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tkernels import tuning
from tkernels.ops.scatter import kernels, owner_kernels, spaces
from tkernels.ops.scatter.owner_kernels import CHUNK, Sorted
from tkernels.ops.scatter.slots import Slots, Tiling
from tkernels.runtime import dtypes
from tkernels.runtime.layout import Strided, cdiv, divisor, multiple, strided
from tkernels.runtime.plan import NARROW_LIMIT, Const, Operand, Plan

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_BOOL_REDUCTIONS = {"add": "max", "mul": "min"}


@dataclass(frozen=True)
class _Scatter:
    """`updates` is [*rows, *cols] and `data` is [*slots, *cols]."""

    plan: Plan
    data: Operand
    updates: Operand
    slots: Slots
    col_axes: int

    @property
    def cols(self) -> int:
        return math.prod(self.data.shape[self.data.ndim - self.col_axes :])

    def view(self, operand: Operand, dtype: torch.dtype | None = None) -> Strided:
        split = operand.ndim - self.col_axes
        operand = operand.view(dtype or operand.dtype)
        return strided(operand, (), range(split), range(split, operand.ndim), self.vector)

    @property
    def vector(self) -> int:
        """Accumulators have at least 32 bits, so four columns make a full vector of them."""
        return self.data.vector if self.data.dtype.itemsize > 1 else 4

    def scratch(self, rows: int, dtype: torch.dtype) -> Strided:
        return strided(self.plan.scratch([rows, self.cols], dtype), (), [0], [1], self.vector)

    def config(self, space: tuning.Space) -> tuning.Config:
        return tuning.choose(
            self.plan, space, self.data.dtype, rows=self.slots.n_rows, cols=self.cols
        )

    def launch(
        self, kernel: Any, rows: int, config: tuning.Config, *args: Any, **named: Any
    ) -> None:
        """Tiles over `rows` and all columns. With no columns, the indices are still checked."""
        col_tiles = max(cdiv(self.cols, config["COLS"]), 1)
        tiling = Tiling(multiple(self.cols, self.vector), divisor(col_tiles))
        self.plan.launch(
            kernel, cdiv(rows, config["ROWS"]) * col_tiles, *args, tiling, **named, **config
        )

    def launch_on_indices(self, kernel: Any, rows: int, target: Any) -> None:
        programs = cdiv(rows, spaces.ROW_BLOCK["ROWS"])
        self.plan.launch(kernel, programs, target, self.slots, **spaces.ROW_BLOCK)

    @property
    def touched(self) -> int:
        return min(self.slots.n_rows, self.slots.n_slots)


def scatter_nd(
    plan: Plan, data: Operand, indices: Operand, updates: Operand,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    (out,) = plan.results
    if not zero_init:
        plan.call(Tensor.copy_, [out], [data])
    scatter_nd_(plan, out, indices, updates, reduce, zero_init, out_of_range, deterministic)


def scatter_nd_(
    plan: Plan, data: Operand, indices: Operand, updates: Operand,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    if zero_init:
        plan.call(Tensor.zero_, [data])
    *batch, k = indices.shape
    if math.prod(batch) == 0:
        return
    slots = Slots(
        strided(indices, rows=range(len(batch)), cols=[len(batch)]),
        data.shape[:k],
        Const(out_of_range),
        math.prod(batch),
        math.prod(data.shape[:k]),
    )
    scatter = _Scatter(plan, data, updates, slots, data.ndim - k)
    if data.dtype == torch.bool:
        reduce = _BOOL_REDUCTIONS.get(reduce, reduce)
    order_matters = data.dtype.is_floating_point and reduce in ("add", "sub")
    if reduce == "update":
        _last_wins(scatter)
    elif reduce == "mul" or (deterministic and order_matters):
        _by_owners(scatter, reduce)
    else:
        _by_atomics(scatter, reduce)


def _bits(dtype: torch.dtype) -> torch.dtype:
    return _SIGNED[dtype.itemsize]


def _stored_as(dtype: torch.dtype, reduce: str) -> torch.dtype:
    """Wrapping arithmetic is the same on signed integers, which every operation exists for."""
    return dtype if dtype.is_floating_point or reduce in ("max", "min") else _bits(dtype)


def _accumulated_as(dtype: torch.dtype, reduce: str) -> torch.dtype:
    if not dtype.is_floating_point:
        return dtype if dtype.itemsize >= 4 else torch.int32
    wide = dtypes.working_float(dtype)
    return _bits(wide) if reduce in ("max", "min") else wide


def _last_wins(scatter: _Scatter) -> None:
    slots, bits = scatter.slots, _bits(scatter.data.dtype)
    winners = strided(scatter.plan.scratch([slots.n_slots], torch.int32), rows=[0])
    scatter.launch_on_indices(kernels.clear_kernel, scatter.touched, winners)
    scatter.launch_on_indices(kernels.claim_kernel, slots.n_rows, winners)
    views = scatter.view(scatter.data, bits), scatter.view(scatter.updates, bits)
    scatter.launch(
        kernels.copy_kernel, slots.n_rows, scatter.config(spaces.TILE), *views, winners, slots
    )


def _by_atomics(scatter: _Scatter, reduce: str) -> None:
    slots, config = scatter.slots, scatter.config(spaces.TILE)
    stored = _stored_as(scatter.data.dtype, reduce)
    accumulated = _accumulated_as(stored, reduce)
    data, updates = scatter.view(scatter.data, stored), scatter.view(scatter.updates, stored)
    op = "add" if reduce == "sub" else reduce
    target = data if accumulated == stored else scatter.scratch(slots.n_slots, accumulated)
    if target is not data:
        scatter.launch(
            kernels.widen_kernel, scatter.touched, config, target, data, slots, REDUCE=op
        )
    scatter.launch(
        kernels.accumulate_kernel,
        slots.n_rows,
        config,
        target,
        updates,
        slots,
        REDUCE=op,
        NEGATE=reduce == "sub",
    )
    if target is not data:
        scatter.launch(kernels.narrow_kernel, scatter.touched, config, data, target, slots)


def _stable_sort(slots: Tensor, rows: Tensor, unsorted: Tensor) -> None:
    torch.sort(unsorted, stable=True, out=(slots, rows))


def _by_owners(scatter: _Scatter, reduce: str) -> None:
    plan, n_rows, config = scatter.plan, scatter.slots.n_rows, scatter.config(spaces.OWNER)
    slot_dtype = torch.int32 if scatter.slots.n_slots < NARROW_LIMIT else torch.int64
    unsorted, slots, rows = (
        plan.scratch([n_rows], each) for each in (slot_dtype, slot_dtype, torch.int64)
    )
    scatter.launch_on_indices(owner_kernels.slot_kernel, n_rows, unsorted)
    plan.call(_stable_sort, [slots, rows], [unsorted])

    stored, order, chunks = (
        _stored_as(scatter.data.dtype, reduce),
        Sorted(slots, rows, n_rows),
        cdiv(n_rows, CHUNK.value),
    )
    data, updates = scatter.view(scatter.data, stored), scatter.view(scatter.updates, stored)
    partials = scatter.scratch(chunks, _accumulated_as(stored, reduce))
    if chunks > 1:
        scatter.launch(
            owner_kernels.partial_kernel, chunks, config, partials, updates, order, REDUCE=reduce
        )
    scatter.launch(
        owner_kernels.owner_kernel, n_rows, config, data, updates, partials, order, REDUCE=reduce
    )
