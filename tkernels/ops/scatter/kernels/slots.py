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
    """Neighbouring programs share rows, and so their indices, unless they go `by_slabs`.

    Then all rows of one tile of columns come before the next, so that atomics keep to a slab of
    the accumulators that fits in L2.
    """

    n_rows: Any  # that the grid covers: rows of the source, or slots in a pass over slots
    n_cols: Any
    by_slabs: Any  # 0 or 1, which is not compiled in; False in a kernel without atomics
    inner_tiles: Any  # a Divisor: the tiles of one row, or else of one slab


@triton.jit
def tile_numbers(tiling: Tiling) -> tl.tuple:
    """This program's tile of rows, and its tile of columns."""
    outer, inner = divide(program_index(tiling.n_cols), tiling.inner_tiles)
    by_slabs = tiling.by_slabs != 0
    return tl.where(by_slabs, inner, outer), tl.where(by_slabs, outer, inner)


@triton.jit
def tile(tiling: Tiling, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    """This program's first row and its columns."""
    row_tile, col_tile = tile_numbers(tiling)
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
def look_up(slots: Slots, rows: tl.tuple) -> tl.tuple:
    """`slot_of` for several tensors of rows, of which any may be DROPPED."""
    found: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        found += (slot_of(slots, rows[i], rows[i] != DROPPED),)
    return found


@triton.jit
def pass_round(batch: tl.tuple, first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """COUNT columns from `first` on, out of tensors of [ROWS, LANES] that stand side by side.

    The LANES lanes that share a row of a tile can each load and check another index. This then
    gives all of them every index, for one shuffle each.
    """
    LANES: tl.constexpr = batch[0].shape[1]
    columns: tl.tuple = ()
    for n in tl.static_range(len(batch)):
        for i in tl.static_range(min(COUNT, LANES)):
            lane = tl.zeros([batch[n].shape[0], 1], tl.int32) + first + i
            columns += (tl.gather(batch[n], lane, 1) if LANES > 1 else batch[n],)
    return columns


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
