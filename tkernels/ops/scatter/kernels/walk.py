"""How a row of a tile does its job: it takes rows one at a time and in order, as a loop would.

A kernel brings the *state* of its reduction, a tuple of tensors, and two functions that add to it:

    TAKE(state, context, rows, sources)     a few rows, as tuples of [ROWS, 1]
    MERGE(state, context, partial)          the state in which another job ended

In `sources` an edge has its source, and any other row itself. DROPPED stands for nothing to take.

An edge's values are three dependent loads away: its number, its source, and that source's row. The
lanes that share a row of the tile therefore load the first two for as many edges, side by side, and
then pass them round. That leaves one load to wait for, and UNROLL of those are in flight.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.slots import DROPPED, is_within, look_up, pass_round
from tkernels.ops.scatter.kernels.stages import Job, Range, Segments, Stage
from tkernels.runtime.kernels import address

PARTIALS_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _row_at(segments: Segments, walked: Range, step: tl.tensor) -> tl.tensor:
    row, is_there = walked.start + step, step < walked.length
    if segments.order is not None:
        row = tl.load(address(segments.order, 0, row, 0), is_there, 0)
        if segments.is_given:
            is_there &= is_within(row, segments.n_rows)
    return tl.where(is_there, row.to(walked.start.dtype), DROPPED)


@triton.jit
def _take_rows(
    stage: Stage,
    walked: Range,
    state: tl.tuple,
    context: tl.tuple,
    TAKE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """The new state, and how many of the rows had a source."""
    LANES: tl.constexpr = stage.lanes
    BATCH: tl.constexpr = max(LANES, UNROLL)
    longest = tl.max(walked.length).to(tl.int32)
    counts = tl.zeros([walked.start.shape[0], LANES], tl.int32)
    for first in range(0, longest, BATCH):
        rows: tl.tuple = ()
        for i in tl.static_range(0, BATCH, LANES):
            rows += (_row_at(stage.segments, walked, first + i + tl.arange(0, LANES)[None, :]),)
        sources = rows
        if stage.sources is not None:
            sources = look_up(stage.sources, rows)
            for i in tl.static_range(len(sources)):
                counts += (sources[i] != DROPPED).to(tl.int32)
        if BATCH == UNROLL:
            state = TAKE(
                state, context, pass_round(rows, 0, UNROLL), pass_round(sources, 0, UNROLL)
            )
        else:
            for at in range(0, tl.minimum(longest - first, BATCH), UNROLL):
                taken = pass_round(rows, at, UNROLL), pass_round(sources, at, UNROLL)
                state = TAKE(state, context, *taken)
    return state, tl.sum(counts, 1, keep_dims=True)


@triton.jit
def for_each_piece(column: tl.tensor, PIECES: tl.constexpr) -> tl.tensor:
    """[ROWS, 1] as [PIECES * ROWS, 1], to load or store a tensor of [PIECES, ROWS, WIDTH].

    That is done in two axes. Given three, Triton 3.6 spreads the pieces over lanes, not the rows.
    """
    if PIECES > 1:
        column = (
            column[None]
            .broadcast_to(PIECES, column.shape[0], 1)
            .reshape(PIECES * column.shape[0], 1)
        )
    return column


@triton.jit
def _place(buffer: tl.tensor, record: tl.tensor, wanted: tl.tensor, like: tl.tensor) -> tl.tuple:
    """The pointers and the mask for a tensor of the state: [ROWS, WIDTH], or in pieces of that."""
    ROWS: tl.constexpr = record.shape[0]
    WIDTH: tl.constexpr = like.shape[-1]
    PIECES: tl.constexpr = like.numel // (ROWS * WIDTH)
    row = for_each_piece(record, PIECES) * PIECES + tl.arange(0, PIECES * ROWS)[:, None] // ROWS
    return buffer + row * WIDTH + tl.arange(0, WIDTH)[None, :], for_each_piece(wanted, PIECES)


@triton.jit
def _merge_partials(
    stage: Stage,
    walked: Range,
    group: tl.tensor,
    state: tl.tuple,
    count: tl.tensor,
    context: tl.tuple,
    MERGE: tl.constexpr,
) -> tl.tuple:
    for first in range(0, tl.max(walked.length), PARTIALS_IN_FLIGHT):
        for i in tl.static_range(PARTIALS_IN_FLIGHT):
            is_there = first + i < walked.length
            record = (walked.start + first + i) * stage.n_groups + group
            partial: tl.tuple = ()
            for k in tl.static_range(len(state)):
                ptr, mask = _place(stage.partials[k], record, is_there, state[k])
                partial += (tl.load(ptr, mask, 0).reshape(state[k].shape),)
            merged = MERGE(state, context, partial)
            kept: tl.tuple = ()
            for k in tl.static_range(len(state)):
                kept += (tl.where(is_there, merged[k], state[k]),)
            state = kept
            if stage.counts is not None:
                count += tl.load(stage.counts + record, is_there, 0)
    return state, count


@triton.jit
def reduce(
    stage: Stage,
    job: Job,
    group: tl.tensor,
    state: tl.tuple,
    context: tl.tuple,
    TAKE: tl.constexpr,
    MERGE: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tuple:
    """The state after `job`, and how many rows are in it. An early stage's are stored."""
    first_span = stage.segments.n_rows // stage.chunk_size
    if stage.name == "spans":
        count = tl.zeros(job.number.shape, tl.int32)
    else:
        state, count = _take_rows(stage, job.rows, state, context, TAKE, UNROLL)
    if stage.name != "chunks":
        state, count = _merge_partials(stage, job.chunks, group, state, count, context, MERGE)

    if stage.name == "segments":
        if stage.has_spans:
            spans = Range(first_span + job.spans.start, job.spans.length)
            state, count = _merge_partials(stage, spans, group, state, count, context, MERGE)
        if stage.sources is None:
            count = job.n_rows
        elif stage.sources.asserts:
            tl.device_assert(count == job.n_rows, "scatter: index out of range")
    else:
        number = job.number + first_span if stage.name == "spans" else job.number
        record = number * stage.n_groups + group
        for k in tl.static_range(len(state)):
            ptr, mask = _place(stage.partials[k], record, job.real, state[k])
            tl.store(ptr, state[k].reshape(ptr.shape), mask)
        if stage.counts is not None:
            tl.store(stage.counts + record, count, job.real)
    return state, count
