"""Scatter in a fixed order: rows are sorted by slot, and the first of each run reduces it.

    slot -> stable sort -> partial -> owner

This serves deterministic sums and, always, products: there is no atomic multiply, and
compare-and-swap takes quadratic time on a hot slot.

A run is taken one row at a time, as a serial loop would. So that a long one is not left to a
single lane, positions are cut into chunks of CHUNK, and wherever a run has already lasted that
long the next chunk is reduced beforehand. The order depends on the indices alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.slots import DROPPED, Slots, Tiling, checked_slot_of, tile
from tkernels.runtime.device import address, convert, program_index
from tkernels.runtime.layout import Strided

CHUNK = tl.constexpr(256)
"""Part of the result's definition, so it is not tuned."""


class Sorted(NamedTuple):
    slot_ptr: Any  # ascending, dropped rows first
    row_ptr: Any  # the row at each position
    n_rows: Any


@triton.jit
def _slot_at(order: Sorted, position: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(
        order.slot_ptr + position, wanted & (position >= 0) & (position < order.n_rows), DROPPED
    )


@triton.jit
def _update_at(
    updates: Strided, order: Sorted, position: tl.tensor, wanted: tl.tensor,
    col: tl.tensor, in_cols: tl.tensor, REDUCE: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = tl.load(order.row_ptr + position, wanted, 0).to(position.dtype)
    value = convert(tl.load(address(updates, 0, row, col), wanted & in_cols, 0), DTYPE)
    return value * -1 if REDUCE == "sub" else value


@triton.jit
def _combine(
    total: tl.tensor, value: tl.tensor, active: tl.tensor, REDUCE: tl.constexpr
) -> tl.tensor:
    return tl.where(active, total * value if REDUCE == "mul" else total + value, total)


@triton.jit
def slot_kernel(slot_ptr: tl.tensor, slots: Slots, ROWS: tl.constexpr) -> None:
    row = program_index(slots.n_rows) * ROWS + tl.arange(0, ROWS)
    tl.store(slot_ptr + row, checked_slot_of(slots, row), row < slots.n_rows)


@triton.jit
def partial_kernel(
    partials: Strided, updates: Strided, order: Sorted, tiling: Tiling,
    REDUCE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """For each chunk that starts CHUNK or more into a run, reduce the run's part of it."""
    DTYPE: tl.constexpr = partials.ptr.dtype.element_ty
    first_chunk, col = tile(tiling, ROWS, COLS)
    chunk, in_cols = first_chunk + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    position = chunk * CHUNK
    slot = _slot_at(order, position, True)
    needed = (slot != DROPPED) & (slot == _slot_at(order, position - CHUNK, True))
    total = _update_at(updates, order, position, needed, col, in_cols, REDUCE, DTYPE)
    active = needed
    while tl.max(active.to(tl.int32)) > 0:
        position += 1
        active &= (position % CHUNK != 0) & (_slot_at(order, position, active) == slot)
        value = _update_at(updates, order, position, active, col, in_cols, REDUCE, DTYPE)
        total = _combine(total, value, active, REDUCE)
    tl.store(address(partials, 0, chunk, col), total, needed & in_cols)


@triton.jit
def owner_kernel(
    data: Strided, updates: Strided, partials: Strided, order: Sorted, tiling: Tiling,
    REDUCE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A lane at the start of a run walks to its end, and writes the slot once."""
    DTYPE: tl.constexpr = partials.ptr.dtype.element_ty
    first, col = tile(tiling, ROWS, COLS)
    start, in_cols = first + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    slot = _slot_at(order, start, True)
    owns = (slot != DROPPED) & (slot != _slot_at(order, start - 1, True))
    ptr = address(data, 0, slot.to(start.dtype), col)
    total = convert(tl.load(ptr, owns & in_cols, 0), DTYPE)
    position, active = start, owns
    while tl.max(active.to(tl.int32)) > 0:
        ready = active & (position % CHUNK == 0) & (position - start >= CHUNK)
        partial = tl.load(address(partials, 0, position // CHUNK, col), ready & in_cols, 0)
        update = _update_at(updates, order, position, active & ~ready, col, in_cols, REDUCE, DTYPE)
        total = _combine(total, tl.where(ready, partial, update), active, REDUCE)
        position += tl.where(ready, CHUNK, active.to(tl.int32))
        active &= _slot_at(order, position, active) == slot
    tl.store(ptr, convert(total, data.ptr.dtype.element_ty), owns & in_cols)
