"""Which rows each row of a tile reduces, so that no long segment is left to one of them.

A segment is cut into *chunks* of a fixed size, counted from its own start. It takes its first chunk
itself. The others are reduced by an earlier launch, which leaves a *partial* result for each:

    stage "chunks"                   [ chunk 1 ][ chunk 2 ][ 3 ]     side by side
    stage "segments"      [ chunk 0 ]     +1         +2      +3      one after another

A graph's hub can have thousands of partial results. The stage "spans", between those two, cuts them
in the same way: into *spans* of SPAN, of which the segment takes only the first itself.

Any two chunks of that earlier launch start at least a chunk's size apart. So a start, divided by
that size, is a number that no other has: its job's, and its partial result's. The order in which a
segment is reduced depends on nothing but its length.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided

SPAN = tl.constexpr(256)
"""It sets the order of sums, so it is not tuned."""


class Segments(NamedTuple):
    offsets: Any  # a Strided: segment i runs from offsets[i] up to offsets[i + 1]
    n_segments: Any
    n_rows: Any
    order: Any  # a Strided: the row at each position. None if they are equal
    slot_ptr: Any  # the slot at each position, or None. Used if there are as many segments as rows
    is_given: Any  # whether `offsets` and `order` are the caller's, and so may hold anything


class Stage(NamedTuple):
    """One launch of a reduction over segments."""

    n_jobs: Any
    n_groups: Any  # of columns that are reduced apart: tiles, or heads
    partials: Any  # a buffer for each tensor of the state, with the chunks' and then the spans'
    counts: Any  # likewise, of the edges that have a source. None unless the rows are edges
    segments: Any
    sources: Any  # a Slots if the rows are a graph's edges, or None
    lanes: Any  # how many lanes of a warp share one row of the tile
    chunk_size: Any
    has_spans: Any
    name: Any  # "chunks", "spans" or "segments"


class Range(NamedTuple):
    start: Any
    length: Any


class Job(NamedTuple):
    """The work of each row of a tile. A stage walks only some of the ranges, in this order."""

    number: Any
    real: Any  # whether it has a result to store
    segment: Any
    n_rows: Any  # of the whole segment
    rows: Any  # a Range of positions
    chunks: Any  # a Range of partial results
    spans: Any  # likewise


@triton.jit
def count_below(
    ascending: Strided, n: tl.tensor, key: tl.tensor, PROBES: tl.constexpr
) -> tl.tensor:
    """How many of the first `n` values are below each `key`, which is [ROWS, 1].

    Each round reads PROBES values side by side; with one it is a binary search. All rows take the
    same number of rounds, and stay in bounds whatever they read.
    """
    count, undecided = tl.zeros(key.shape, n.dtype), n
    while undecided > 0:
        stride = undecided // (PROBES + 1) + 1
        at = count + tl.arange(1, PROBES + 1)[None, :] * stride - 1
        is_below = (at < n) & (tl.load(address(ascending, 0, at, 0), at < n, 0) < key)
        count += tl.sum(is_below.to(tl.int32), 1, keep_dims=True) * stride
        undecided = stride - 1
    return count


@triton.jit
def slot_of_segment(segments: Segments, segment: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    if segments.slot_ptr is not None:
        if segments.n_segments == segments.n_rows:
            segment = tl.load(segments.slot_ptr + segment, wanted, 0).to(segment.dtype)
    return segment


@triton.jit
def _positions(segments: Segments, segment: tl.tensor, real: tl.tensor) -> Range:
    """A malformed segment is reported, and taken as empty."""
    start = tl.load(address(segments.offsets, 0, segment, 0), real, 0)
    end = tl.load(address(segments.offsets, 0, segment + 1, 0), real, 0)
    if segments.is_given:
        valid = (start >= 0) & (start <= end) & (end <= segments.n_rows)
        if segments.order is None:
            tl.device_assert(valid, "segment_csr: indptr must ascend within the rows of src")
        else:
            tl.device_assert(valid, "scatter: a SortedIndex must come from sort_index")
        start, end = tl.where(valid, start, 0), tl.where(valid, end, 0)
    return Range(start.to(segment.dtype), (end - start).to(segment.dtype))


@triton.jit
def _first_piece(whole: Range, SIZE: tl.constexpr) -> Range:
    return Range(whole.start, tl.minimum(whole.length, SIZE))


@triton.jit
def _later_pieces(whole: Range, SIZE: tl.constexpr) -> Range:
    """The numbers of all but the first, when a range is cut into pieces of SIZE."""
    return Range(whole.start // SIZE, tl.maximum(whole.length - 1, 0) // SIZE)


@triton.jit
def _later_piece(whole: Range, number: tl.tensor, SIZE: tl.constexpr) -> Range:
    """One of those, which is empty if the range does not reach it."""
    skipped = (number - whole.start // SIZE + 1) * SIZE
    length = tl.where(skipped > 0, tl.minimum(whole.length - skipped, SIZE), 0)
    return Range(whole.start + skipped, tl.maximum(length, 0))


@triton.jit
def job_of(stage: Stage, number: tl.tensor) -> Job:
    """`number` is [ROWS, 1], and may be past the last job."""
    real, segment = number < stage.n_jobs, number
    if stage.name != "segments":
        # Piece i can belong only to the segment that holds position (i + 1) * SIZE.
        SIZE: tl.constexpr = stage.chunk_size * (1 if stage.name == "chunks" else SPAN)
        position = tl.where(real, number + 1, 0) * SIZE
        segment = (
            count_below(
                stage.segments.offsets, stage.segments.n_segments, position + 1, stage.lanes
            )
            - 1
        )
        real &= segment >= 0
    positions = _positions(stage.segments, segment, real)
    rows, chunks = (
        _first_piece(positions, stage.chunk_size),
        _later_pieces(positions, stage.chunk_size),
    )
    spans = _later_pieces(chunks, SPAN)
    if stage.name == "chunks":
        rows = _later_piece(positions, number, stage.chunk_size)
        real = rows.length > 0
    elif stage.name == "spans":
        chunks = _later_piece(chunks, number, SPAN)
        real = chunks.length > 0
    elif stage.has_spans:
        chunks = _first_piece(chunks, SPAN)
    return Job(number, real, segment, positions.length, rows, chunks, spans)


@triton.jit
def is_idle(stage: Stage, job: Job) -> tl.tensor:
    """Whether the program can end at once, as most do before the last stage."""
    return False if stage.name == "segments" else tl.max(job.real.to(tl.int32)) == 0
