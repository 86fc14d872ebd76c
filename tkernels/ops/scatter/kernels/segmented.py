"""Segmented reduction in a fixed order: a *segment* of consecutive rows is reduced by one lane.

    segment_csr                      chunk -> segment
    products, deterministic sums     slot -> stable sort -> offsets -> chunk -> segment
    a few updates to a huge target   slot -> stable sort -> copy_last

There is no atomic multiply, and compare-and-swap takes quadratic time on a hot slot.

A lane takes one row at a time, as a serial loop would. So that a long segment is not left to a
single lane, the rows are cut into chunks of CHUNK, and each chunk that lies wholly inside a segment
is reduced beforehand. The segment's lane takes those partial results first, then the rows on either
side of them. The order depends on the offsets alone.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.accumulators import combine, encode, finalize, identity
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, Tiling, checked_slot_of, tile
from tkernels.ops.scatter.kernels.terms import Operands, evaluate, itself
from tkernels.runtime.kernels import address, program_index
from tkernels.runtime.layout import Strided

CHUNK = tl.constexpr(256)
"""Part of the result's definition, so it is not tuned."""

UNROLL = tl.constexpr(4)
"""Rows that a lane has in flight. They are still combined one by one."""


class Segments(NamedTuple):
    offsets: Any  # a Strided: segment i runs from offsets[i] up to offsets[i + 1]
    n_segments: Any
    n_rows: Any
    row_ptr: Any  # the row at each position, or None if they are equal
    slot_ptr: Any  # the slot at each position, or None. Used if there are as many segments as rows


@triton.jit
def _count_below(ascending: Strided, n: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A binary search whose lanes all take the same steps, in bounds whatever they read."""
    count, span = tl.zeros(key.shape, n.dtype), n
    while span > 0:
        half = (span + 1) // 2
        count += tl.where(tl.load(address(ascending, 0, count + half - 1, 0)) < key, half, 0)
        span -= half
    return count


@triton.jit
def _slot_of(segments: Segments, segment: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if segments.slot_ptr is not None:
        if segments.n_segments == segments.n_rows:
            segment = tl.load(segments.slot_ptr + segment, wanted, 0).to(segment.dtype)
    return segment


@triton.jit
def _reduce_range(
    total: tl.tensor, operands: Operands, row_ptr: tl.tensor | None, slot: tl.tensor,
    start: tl.tensor, count: tl.tensor, gap_start: tl.tensor, gap: tl.tensor,
    col: tl.tensor, in_cols: tl.tensor, TERM: tl.constexpr, REDUCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Take `count` positions from `start` on, stepping over `gap` of them at `gap_start`."""
    for taken in range(0, tl.max(count), UNROLL):
        for i in tl.static_range(UNROLL):
            row, active = start + taken + i, taken + i < count
            row += tl.where(row >= gap_start, gap, 0)
            if row_ptr is not None:
                row = tl.load(row_ptr + row, active, 0).to(row.dtype)
            value = evaluate(TERM, operands, None, row, slot, col, active & in_cols)
            value = encode(value, REDUCE, total.dtype)
            total = tl.where(active, combine(total, value, REDUCE), total)
    return total


@triton.jit
def slot_kernel(slot_ptr: tl.tensor, slots: Slots, ROWS: tl.constexpr) -> None:
    row = program_index(slots.n_rows) * ROWS + tl.arange(0, ROWS)
    tl.store(slot_ptr + row, checked_slot_of(slots, row), row < slots.n_rows)


@triton.jit
def offsets_kernel(
    segments: Segments, sorted_slots: Strided, n_slots: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Where each segment's slot first occurs. Dropped rows sort first, before any segment.

    Where there is a segment for each position instead of each slot, the last of a run of equal
    slots spans the run, and the others are empty.
    """
    segment = program_index(n_slots) * ROWS + tl.arange(0, ROWS)
    real = segment < segments.n_segments
    slot = tl.where(real, tl.maximum(_slot_of(segments, segment, real), 0), n_slots)
    offset = _count_below(sorted_slots, segments.n_rows, slot)
    tl.store(address(segments.offsets, 0, segment, 0), offset, segment <= segments.n_segments)


@triton.jit
def chunk_kernel(
    partials: Strided, operands: Operands, segments: Segments, tiling: Tiling,
    TERM: tl.constexpr, REDUCE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce each chunk that lies inside one segment. The others get the identity."""
    DTYPE: tl.constexpr = partials.ptr.dtype.element_ty
    first_chunk, col = tile(tiling, ROWS, COLS)
    chunk, in_cols = first_chunk + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    start = chunk * CHUNK
    segment = _count_below(segments.offsets, segments.n_segments, start + 1) - 1
    end = tl.load(address(segments.offsets, 0, segment + 1, 0))
    inside = (chunk < tiling.n_rows) & (segment >= 0) & (end >= start + CHUNK)
    total = _reduce_range(
        tl.broadcast_to(identity(REDUCE, DTYPE), [ROWS, COLS]), operands, segments.row_ptr,
        _slot_of(segments, segment, inside), start, tl.where(inside, CHUNK, 0), start, 0,
        col, in_cols, TERM, REDUCE,
    )  # fmt: skip
    tl.store(address(partials, 0, chunk, col), total, (chunk < tiling.n_rows) & in_cols)


@triton.jit
def _bounds(segments: Segments, segment: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Where each segment starts and ends. A malformed one is reported, and taken as empty."""
    start = tl.load(address(segments.offsets, 0, segment, 0), real, 0)
    end = tl.load(address(segments.offsets, 0, segment + 1, 0), real, 0)
    if segments.row_ptr is None:  # the offsets are the caller's
        valid = (start >= 0) & (start <= end) & (end <= segments.n_rows)
        tl.device_assert(valid, "segment_csr: indptr must ascend within the rows of src")
        start, end = tl.where(valid, start, 0), tl.where(valid, end, 0)
    return start.to(segment.dtype), end.to(segment.dtype)


@triton.jit
def segment_kernel(
    out: Strided, partials: Operands, operands: Operands, segments: Segments, tiling: Tiling,
    TERM: tl.constexpr, REDUCE: tl.constexpr, IN_PLACE: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of the tile walks one segment, and writes its slot once."""
    DTYPE: tl.constexpr = partials.per_row[0].ptr.dtype.element_ty
    first, col = tile(tiling, ROWS, COLS)
    segment, in_cols = first + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    real = segment < segments.n_segments
    start, end = _bounds(segments, segment, real)
    slot = _slot_of(segments, segment, real)
    ptr, mask = address(out, 0, slot, col), (end > start if IN_PLACE else real) & in_cols
    if IN_PLACE and REDUCE != "mean":
        total = encode(tl.load(ptr, mask, 0), REDUCE, DTYPE)
    else:
        total = tl.broadcast_to(identity(REDUCE, DTYPE), [ROWS, COLS])

    first_chunk = (start + CHUNK - 1) // CHUNK
    chunks = tl.maximum(end // CHUNK - first_chunk, 0)
    total = _reduce_range(
        total, partials, None, slot, first_chunk, chunks, first_chunk, 0,
        col, in_cols, itself, REDUCE,
    )  # fmt: skip
    total = _reduce_range(
        total, operands, segments.row_ptr, slot, start, end - start - chunks * CHUNK,
        first_chunk * CHUNK, chunks * CHUNK, col, in_cols, TERM, REDUCE,
    )  # fmt: skip
    tl.store(ptr, finalize(total, end - start, REDUCE, out.ptr.dtype.element_ty), mask)


@triton.jit
def copy_last_kernel(
    data: Strided, updates: Strided, slot_ptr: tl.tensor, row_ptr: tl.tensor, tiling: Tiling,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Of rows that are sorted by slot, the last of each segment writes its whole slice."""
    first, col = tile(tiling, ROWS, COLS)
    at = first + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slot_ptr + at, at < tiling.n_rows, DROPPED).to(at.dtype)
    following = tl.load(slot_ptr + at + 1, at + 1 < tiling.n_rows, DROPPED)
    won = (slot != DROPPED) & (slot != following)
    row, mask = tl.load(row_ptr + at, won, 0).to(at.dtype), won & (col < tiling.n_cols)
    tl.store(address(data, 0, slot, col), tl.load(address(updates, 0, row, col), mask), mask)
