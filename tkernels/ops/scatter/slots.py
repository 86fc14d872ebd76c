"""Every scatter is seen as rows of updates going to *slots*, each a row of the target.

A slot's number counts in row-major order over the indexed axes, whatever the target's strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.runtime.device import address, divide, program_index

DROPPED = tl.constexpr(-1)


class Slots(NamedTuple):
    indices: Any  # a Strided: a row for each update, a column for each component
    bounds: Any  # the size of the axis that each component indexes
    out_of_range: Any
    n_rows: Any
    n_slots: Any


class Tiling(NamedTuple):
    n_cols: Any
    col_tiles: Any  # a Divisor


@triton.jit
def tile(tiling: Tiling, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """This program's first row and its columns. Neighbours share rows, and so their indices."""
    row_tile, col_tile = divide(program_index(tiling.n_cols), tiling.col_tiles)
    return row_tile * ROWS, col_tile * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def slot_of(slots: Slots, row: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The slot for each row; DROPPED if it is not `wanted`, past the end or out of range."""
    present = wanted & (row < slots.n_rows)
    slot, valid = tl.zeros_like(row), present
    for axis in tl.static_range(len(slots.bounds)):
        index = tl.load(address(slots.indices, 0, row, axis), present, 0)
        if slots.out_of_range == "wrap":
            index = tl.where(index < 0, index + slots.bounds[axis], index)
        valid &= (index >= 0) & (index < slots.bounds[axis])  # before an int64 index is narrowed
        slot = slot * slots.bounds[axis] + index.to(slot.dtype)
    return tl.where(valid, slot, DROPPED)


@triton.jit
def checked_slot_of(slots: Slots, row: tl.tensor) -> tl.tensor:
    """`slot_of`, for the one launch of a call that reports bad indices."""
    slot = slot_of(slots, row, True)
    if slots.out_of_range != "skip":
        tl.device_assert((slot != DROPPED) | (row >= slots.n_rows), "scatter: index out of range")
    return slot


@triton.jit
def touched(slots: Slots, row: tl.tensor) -> tl.tensor:
    """Rows of a pass over at least the slots that receive anything, by the shorter way there."""
    if slots.n_slots <= slots.n_rows:
        slot = tl.where(row < slots.n_slots, row, DROPPED)
    else:
        slot = slot_of(slots, row, True)
    return slot
