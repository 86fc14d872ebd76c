"""Segmented reduction in a fixed order: a *segment* of consecutive rows is reduced by one lane.

    segment_csr                      chunk -> segment
    a SortedIndex                    chunk -> chunk of chunks -> segment
    products, deterministic sums     slot -> stable sort -> offsets -> chunk -> segment
    a few updates to a huge target   slot -> stable sort -> copy_last

There is no atomic multiply, and compare-and-swap takes quadratic time on a hot slot.

A lane takes one row at a time, as a serial loop would. So that a long segment is not left to a
single lane, the rows are cut into chunks of CHUNK, and each chunk that lies wholly inside a segment
is reduced beforehand. The segment's lane takes those partial results first, then the rows on either
side of them. A graph's hub can have thousands of chunks, so for a SortedIndex those are cut into
*spans* of CHUNK in the same way. The order depends on the offsets alone.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels import walk
from tkernels.ops.scatter.kernels.accumulators import encode, finalize, identity
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, Tiling, checked_slot_of, tile
from tkernels.ops.scatter.kernels.terms import Operands
from tkernels.ops.scatter.kernels.walk import Partials, Range, Segments
from tkernels.runtime.kernels import address, program_index
from tkernels.runtime.layout import Strided

CHUNK = tl.constexpr(256)
"""Part of the result's definition, so it is not tuned."""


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
def _in_first_columns(tiling: Tiling) -> tl.tensor:
    return tile(tiling, 1, 1)[1] == 0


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
    partials: Partials, operands: Operands | None, segments: Segments, tiling: Tiling,
    TERM: tl.constexpr, REDUCE: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce each chunk that lies inside one segment; without `operands`, each span."""
    SIZE: tl.constexpr = CHUNK * CHUNK if operands is None else CHUNK
    first_chunk, col = tile(tiling, ROWS, COLS)
    chunk, in_cols = first_chunk + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    segment = _count_below(segments.offsets, segments.n_segments, chunk * SIZE + 1) - 1
    end = tl.load(address(segments.offsets, 0, segment + 1, 0))
    real = chunk < tiling.n_rows
    inside = real & (segment >= 0) & (end >= (chunk + 1) * SIZE)
    walked = Range(chunk * CHUNK, tl.where(inside, CHUNK, 0), chunk, tl.zeros_like(chunk))
    total = tl.broadcast_to(identity(REDUCE, partials.totals.ptr.dtype.element_ty), [ROWS, COLS])
    count = tl.zeros([ROWS, 1], tl.int32)
    if operands is None:
        total, count = walk.partial_results(total, count, walked, partials, tiling, REDUCE)
        chunk += segments.n_rows // CHUNK
    else:
        slot = _slot_of(segments, segment, inside)
        total, count = walk.rows(
            total, count, walked, operands, segments, slot, tiling, TERM, REDUCE
        )
    tl.store(address(partials.totals, 0, chunk, col), total, real & in_cols)
    if partials.counts is not None:
        tl.store(partials.counts + chunk, count, real & _in_first_columns(tiling))


@triton.jit
def _bounds(segments: Segments, segment: tl.tensor, real: tl.tensor) -> tl.tuple:
    """Where each segment starts and ends. A malformed one is reported, and taken as empty."""
    start = tl.load(address(segments.offsets, 0, segment, 0), real, 0)
    end = tl.load(address(segments.offsets, 0, segment + 1, 0), real, 0)
    if segments.is_given:
        valid = (start >= 0) & (start <= end) & (end <= segments.n_rows)
        if segments.order is None:
            tl.device_assert(valid, "segment_csr: indptr must ascend within the rows of src")
        else:
            tl.device_assert(valid, "scatter: a SortedIndex must come from sort_index")
        start, end = tl.where(valid, start, 0), tl.where(valid, end, 0)
    return start.to(segment.dtype), end.to(segment.dtype)


@triton.jit
def _whole_chunks(start: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The first chunk that lies wholly in this range, and how many do."""
    first = (start + CHUNK - 1) // CHUNK
    return first, tl.maximum(end // CHUNK - first, 0)


@triton.jit
def _around(start: tl.tensor, length: tl.tensor, first: tl.tensor, chunks: tl.tensor) -> Range:
    """A range without its whole chunks."""
    return Range(start, length - chunks * CHUNK, first * CHUNK, chunks * CHUNK)


@triton.jit
def segment_kernel(
    out: Strided, counts: Strided | None, partials: Partials, operands: Operands,
    segments: Segments, tiling: Tiling, TERM: tl.constexpr, REDUCE: tl.constexpr,
    OUT: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row of the tile walks one segment, and writes its slot once.

    `OUT` is "result"; "target", whose values take part; or "totals", which are left as accumulated.
    """
    DTYPE: tl.constexpr = partials.totals.ptr.dtype.element_ty
    first, col = tile(tiling, ROWS, COLS)
    segment, in_cols = first + tl.arange(0, ROWS)[:, None], col < tiling.n_cols
    real = segment < segments.n_segments
    start, end = _bounds(segments, segment, real)
    slot = _slot_of(segments, segment, real)
    ptr, mask = address(out, 0, slot, col), (end > start if OUT == "target" else real) & in_cols
    if OUT == "target" and REDUCE != "mean":
        total = encode(tl.load(ptr, mask, 0), REDUCE, DTYPE)
    else:
        total = tl.broadcast_to(identity(REDUCE, DTYPE), [ROWS, COLS])
    count = tl.zeros([ROWS, 1], tl.int32)

    first_chunk, chunks = _whole_chunks(start, end)
    first_span, spans = first_chunk, tl.zeros_like(chunks)
    if partials.has_spans:
        first_span, spans = _whole_chunks(first_chunk, first_chunk + chunks)
        walked = Range(segments.n_rows // CHUNK + first_span, spans, spans, tl.zeros_like(spans))
        total, count = walk.partial_results(total, count, walked, partials, tiling, REDUCE)
    walked = _around(first_chunk, chunks, first_span, spans)
    total, count = walk.partial_results(total, count, walked, partials, tiling, REDUCE)
    walked = _around(start, end - start, first_chunk, chunks)
    total, count = walk.rows(total, count, walked, operands, segments, slot, tiling, TERM, REDUCE)

    if len(operands.edges) == 0:
        count = end - start
    elif operands.edges.sources.asserts:
        tl.device_assert(count == end - start, "scatter: index out of range")
    if counts is not None:
        tl.store(address(counts, 0, slot, 0), count, real & _in_first_columns(tiling))
    if OUT != "totals":
        total = finalize(total, count, REDUCE, out.ptr.dtype.element_ty)
    tl.store(ptr, total, mask)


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
