"""Scatter by atomics.

    add, max, min     [widen ->] accumulate [-> narrow]
    update            clear -> claim -> copy

Passes over scratch visit only the slots that are touched, unless visiting all is shorter, so an
in-place call takes time in proportion to its updates.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.accumulators import decode, encode
from tkernels.ops.scatter.collisions import accumulate
from tkernels.ops.scatter.slots import (
    DROPPED,
    Slots,
    Tiling,
    checked_slot_of,
    slot_of,
    tile,
    touched,
)
from tkernels.runtime.device import address, program_index
from tkernels.runtime.layout import Strided


@triton.jit
def _touched_tile(slots: Slots, tiling: Tiling, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    first_row, col = tile(tiling, ROWS, COLS)
    slot = touched(slots, first_row + tl.arange(0, ROWS)[:, None])
    return slot, col, (slot != DROPPED) & (col < tiling.n_cols)


@triton.jit
def widen_kernel(
    wide: Strided, data: Strided, slots: Slots, tiling: Tiling,
    REDUCE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Start the accumulators from `data`. Rows with one slot all store the same value."""
    slot, col, mask = _touched_tile(slots, tiling, ROWS, COLS)
    value = tl.load(address(data, 0, slot, col), mask)
    tl.store(address(wide, 0, slot, col), encode(value, REDUCE, wide.ptr.dtype.element_ty), mask)


@triton.jit
def accumulate_kernel(
    target: Strided, updates: Strided, slots: Slots, tiling: Tiling,
    REDUCE: tl.constexpr, NEGATE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    first_row, col = tile(tiling, ROWS, COLS)
    row, in_cols = first_row + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    # Loaded first, and whatever the indices say, so that it waits for nothing.
    value = tl.load(address(updates, 0, row, col), (row < slots.n_rows) & in_cols, 0)
    value = encode(value, REDUCE, target.ptr.dtype.element_ty)
    if NEGATE:
        value *= -1
    accumulate(target, slots, first_row, checked_slot_of(slots, row), col, in_cols, value, REDUCE)


@triton.jit
def narrow_kernel(
    data: Strided,
    wide: Strided,
    slots: Slots,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    slot, col, mask = _touched_tile(slots, tiling, ROWS, COLS)
    value = decode(tl.load(address(wide, 0, slot, col), mask), data.ptr.dtype.element_ty)
    tl.store(address(data, 0, slot, col), value, mask)


@triton.jit
def clear_kernel(winners: Strided, slots: Slots, ROWS: tl.constexpr) -> None:
    slot = touched(slots, program_index(slots.n_rows) * ROWS + tl.arange(0, ROWS))
    tl.store(address(winners, 0, slot, 0), DROPPED, slot != DROPPED)


@triton.jit
def claim_kernel(winners: Strided, slots: Slots, ROWS: tl.constexpr) -> None:
    """Leave each slot with the number of the last row bound for it."""
    first_row, col = program_index(slots.n_rows) * ROWS, tl.zeros([1, 1], tl.int32)
    row = first_row + tl.arange(0, ROWS)[:, None]
    accumulate(
        winners,
        slots,
        first_row,
        checked_slot_of(slots, row),
        col,
        col == 0,
        row.to(tl.int32),
        "max",
    )


@triton.jit
def copy_kernel(
    data: Strided, updates: Strided, winners: Strided, slots: Slots, tiling: Tiling,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """The winners write their whole slices. The others are not even read."""
    first_row, col = tile(tiling, ROWS, COLS)
    row = first_row + tl.arange(0, ROWS)[:, None]
    slot = slot_of(slots, row, True)
    won = tl.load(address(winners, 0, slot, 0), slot != DROPPED, DROPPED) == row
    mask = won & (col < tiling.n_cols)
    tl.store(address(data, 0, slot, col), tl.load(address(updates, 0, row, col), mask), mask)
