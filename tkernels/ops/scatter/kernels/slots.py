"""Every scatter is seen as rows of updates going to *slots*, each a row of the target.

Columns are axes along which the index is broadcast, and rows are all the others. Rows and slots
are numbered in row-major order over their axes, whatever the strides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.runtime.kernels import address, divide, program_index

DROPPED = tl.constexpr(-1)


class Along(NamedTuple):
    """Rows as [outer, length, inner], of which an index replaces only the middle. Both Divisors."""

    length: Any
    inner: Any


class Slots(NamedTuple):
    indices: Any  # a Strided: a row for each update, a column for each component
    bounds: Any  # the size of the axis that each component indexes
    along: Any  # an Along, or empty if the index alone names the slot
    wraps: Any  # whether a negative index counts from the end
    asserts: Any  # whether one out of range is an error, besides being dropped
    n_rows: Any
    n_slots: Any


class Tiling(NamedTuple):
    n_rows: Any  # that the grid covers: rows of the source, or slots in a pass over slots
    n_cols: Any
    col_tiles: Any  # a Divisor


@triton.jit
def tile(tiling: Tiling, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """This program's first row and its columns. Neighbours share rows, and so their indices."""
    row_tile, col_tile = divide(program_index(tiling.n_cols), tiling.col_tiles)
    return row_tile * ROWS, col_tile * COLS + tl.arange(0, COLS)[None, :]


@triton.jit
def position_of(slots: Slots | None, row: tl.tensor) -> tl.tensor:
    """How far along the scattered axis each row lies. Without `slots`, the rows are that axis."""
    if slots is not None:
        if len(slots.along) > 0:
            line, _ = divide(row, slots.along.inner)
            _, row = divide(line, slots.along.length)
    return row


@triton.jit
def is_within(index: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """0 <= index < bound in one comparison: without its sign, a negative index is too large."""
    WIDE: tl.constexpr = (index + bound).dtype
    UNSIGNED: tl.constexpr = tl.uint64 if WIDE == tl.int64 else tl.uint32
    return index.to(WIDE).to(UNSIGNED) < bound.to(UNSIGNED)


@triton.jit
def slot_of(slots: Slots, row: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The slot for each row; DROPPED if it is not `wanted`, past the end or out of range."""
    present = wanted & (row < slots.n_rows)
    slot, valid = tl.zeros_like(row), present
    if len(slots.along) > 0:
        line, inner = divide(row, slots.along.inner)
        slot, _ = divide(line, slots.along.length)
    for axis in tl.static_range(len(slots.bounds)):
        index = tl.load(address(slots.indices, 0, row, axis), present, 0)
        if slots.wraps:
            index = tl.where(index < 0, index + slots.bounds[axis], index)
        valid &= is_within(index, slots.bounds[axis])  # before an int64 index is narrowed
        slot = slot * slots.bounds[axis] + index.to(slot.dtype)
    if len(slots.along) > 0:
        slot = slot * slots.along.inner.value + inner
    return tl.where(valid, slot, DROPPED)


@triton.jit
def report_dropped(slots: Slots, row: tl.tensor, slot: tl.tensor) -> None:
    """The compiler moves no load above an assertion, so load what is needed first."""
    if slots.asserts and len(slots.bounds) > 0:
        tl.device_assert((slot != DROPPED) | (row >= slots.n_rows), "scatter: index out of range")


@triton.jit
def checked_slot_of(slots: Slots, row: tl.tensor) -> tl.tensor:
    """`slot_of`, for the launches that report bad indices."""
    slot = slot_of(slots, row, True)
    report_dropped(slots, row, slot)
    return slot


@triton.jit
def slot_tile(
    touched: Slots | None, tiling: Tiling, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tuple:
    """Slots, columns and mask of a pass over all slots, or over at least those `touched`.

    If there are fewer rows than slots, the pass follows the rows, and may meet a slot twice.
    """
    first, col = tile(tiling, ROWS, COLS)
    slot = first + tl.arange(0, ROWS)[:, None]
    present = slot < tiling.n_rows
    if touched is not None:
        if touched.n_rows < touched.n_slots:
            slot = slot_of(touched, slot, True)
            present = slot != DROPPED
    return slot, col, present & (col < tiling.n_cols)
