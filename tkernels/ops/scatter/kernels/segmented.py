"""Reduction in a fixed order, with no atomics: a *segment* of consecutive rows has one owner.

    segment_csr, a SortedIndex       the stages of `stages.py`
    products, deterministic sums     slot -> stable sort -> offsets -> those stages
    a few updates to a huge target   slot -> stable sort -> copy_last

There is no atomic multiply, and compare-and-swap takes quadratic time on a hot slot.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels import edges, running_softmax, terms, walk
from tkernels.ops.scatter.kernels.accumulators import combine, encode, finalize, identity
from tkernels.ops.scatter.kernels.slots import (
    DROPPED,
    Slots,
    Tiling,
    checked_slot_of,
    tile,
    tile_numbers,
)
from tkernels.ops.scatter.kernels.stages import (
    Segments,
    Stage,
    count_below,
    is_idle,
    job_of,
    slot_of_segment,
)
from tkernels.ops.scatter.kernels.terms import Operands
from tkernels.runtime.kernels import address, program_index
from tkernels.runtime.layout import Strided

SOFTMAX_UNROLL = tl.constexpr(8)
"""The rows that share one rise of the maximum. It sets the roundings, so it is not tuned."""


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
    segment = program_index(n_slots) * ROWS + tl.arange(0, ROWS)[:, None]
    real = segment < segments.n_segments
    slot = tl.where(real, tl.maximum(slot_of_segment(segments, segment, real), 0), n_slots)
    offset = count_below(sorted_slots, segments.n_rows, slot, 1)
    tl.store(address(segments.offsets, 0, segment, 0), offset, segment <= segments.n_segments)


class _Terms(NamedTuple):
    """The context of `segment_kernel`'s walk."""

    operands: Any
    of_slot: Any  # the term's operands that are the same for a whole segment, loaded once
    tiling: Any
    term: Any
    reduce: Any


@triton.jit
def _take_terms(state: tl.tuple, context: _Terms, rows: tl.tuple, sources: tl.tuple) -> tl.tuple:
    (total,) = state
    COLS: tl.constexpr = total.shape[1]
    _, col = tile(context.tiling, total.shape[0], COLS)
    for i in tl.static_range(len(rows)):
        is_there = sources[i] != DROPPED
        if context.operands.are_edges:
            value = edges.evaluate(
                context.term,
                context.operands.edges,
                rows[i],
                sources[i],
                context.of_slot,
                context.tiling,
                COLS,
                (),
            )
        else:
            mask = is_there & (col < context.tiling.n_cols)
            of_row = terms.of_rows(context.operands, None, rows[i], col, mask)
            value = context.term(*(of_row + context.of_slot))
        value = encode(value, context.reduce, total.dtype)
        if context.operands.are_edges and total.dtype.is_floating():
            # A dropped edge's value is 0, so a sum needs no select. It is written as a multiply-add
            # by 1, which rounds as an add does, because LLVM may reorder a chain of adds.
            total = tl.fma(value, is_there.to(total.dtype), total)
        else:
            total = tl.where(is_there, combine(total, value, context.reduce), total)
    return (total,)


@triton.jit
def _merge_totals(state: tl.tuple, context: _Terms, partial: tl.tuple) -> tl.tuple:
    return (combine(state[0], partial[0], context.reduce),)


@triton.jit
def segment_kernel(
    out: Strided | None,
    counts: Strided | None,
    operands: Operands,
    stage: Stage,
    tiling: Tiling,
    TERM: tl.constexpr,
    REDUCE: tl.constexpr,
    OUT: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Each row of the tile does one job. The last stage has `out`, and writes each slot once.

    `OUT` is "result"; "target", whose values take part; or "totals", which are left as accumulated.
    """
    DTYPE: tl.constexpr = stage.partials[0].dtype.element_ty
    first, col = tile(tiling, ROWS, COLS)
    _, col_tile = tile_numbers(tiling)
    job = job_of(stage, first + tl.arange(0, ROWS)[:, None])
    if is_idle(stage, job):
        return
    slot = slot_of_segment(stage.segments, job.segment, job.real)
    mask = (job.real & (job.n_rows > 0) if OUT == "target" else job.real) & (col < tiling.n_cols)
    if out is not None and OUT == "target" and REDUCE != "mean":
        total = encode(tl.load(address(out, 0, slot, col), mask, 0), REDUCE, DTYPE)
    else:
        total = tl.broadcast_to(identity(REDUCE, DTYPE), [ROWS, COLS])

    of_slot = terms.of_slots(operands, slot, col, mask)
    state, count = walk.reduce(
        stage,
        job,
        col_tile,
        (total,),
        _Terms(operands, of_slot, tiling, TERM, REDUCE),
        _take_terms,
        _merge_totals,
        UNROLL,
    )
    if out is not None:
        (total,) = state
        if counts is not None:
            tl.store(address(counts, 0, slot, 0), count, job.real & (col_tile == 0))
        if OUT != "totals":
            total = finalize(total, count, REDUCE, out.ptr.dtype.element_ty)
        tl.store(address(out, 0, slot, col), total, mask)


class _Logits(NamedTuple):
    """The context of `exponentials_kernel`'s walk."""

    col: Any
    in_cols: Any
    src: Any


@triton.jit
def _take_exponentials(
    state: tl.tuple, context: _Logits, rows: tl.tuple, sources: tl.tuple
) -> tl.tuple:
    peak, total = state
    values: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        ptr, mask = address(context.src, 0, rows[i], context.col), rows[i] != DROPPED
        values += (terms.widen(tl.load(ptr, mask & context.in_cols, float("-inf"))),)
    peak, rescale, weights = running_softmax.weigh(peak, values)
    return peak, total * rescale + running_softmax.sum_in_pairs(weights)


@triton.jit
def _merge_exponentials(state: tl.tuple, context: _Logits, partial: tl.tuple) -> tl.tuple:
    peak, total = state
    other_peak, other_total = partial
    peak, rescale, weights = running_softmax.weigh(peak, (other_peak,))
    return peak, total * rescale + other_total * weights[0]


@triton.jit
def exponentials_kernel(
    maxima: Strided | None,
    totals: Strided | None,
    src: Strided,
    stage: Stage,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Each segment's maximum, as a sort key, and its sum of exp(x - maximum)."""
    first, col = tile(tiling, ROWS, COLS)
    _, col_tile = tile_numbers(tiling)
    job, in_cols = job_of(stage, first + tl.arange(0, ROWS)[:, None]), col < tiling.n_cols
    state, count = walk.reduce(
        stage,
        job,
        col_tile,
        running_softmax.start(ROWS, COLS, stage.partials[0].dtype.element_ty),
        _Logits(col, in_cols, src),
        _take_exponentials,
        _merge_exponentials,
        SOFTMAX_UNROLL,
    )
    if maxima is not None and totals is not None:
        KEY: tl.constexpr = maxima.ptr.dtype.element_ty
        key = tl.where(count > 0, encode(state[0], "max", KEY), identity("max", KEY))
        tl.store(address(maxima, 0, job.segment, col), key, job.real & in_cols)
        tl.store(address(totals, 0, job.segment, col), state[1], job.real & in_cols)


@triton.jit
def copy_last_kernel(
    data: Strided,
    updates: Strided,
    slot_ptr: tl.tensor,
    row_ptr: tl.tensor,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Of rows that are sorted by slot, the last of each segment writes its whole slice."""
    first, col = tile(tiling, ROWS, COLS)
    at = first + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slot_ptr + at, at < tiling.n_rows, DROPPED).to(at.dtype)
    following = tl.load(slot_ptr + at + 1, at + 1 < tiling.n_rows, DROPPED)
    won = (slot != DROPPED) & (slot != following)
    row, mask = tl.load(row_ptr + at, won, 0).to(at.dtype), won & (col < tiling.n_cols)
    tl.store(address(data, 0, slot, col), tl.load(address(updates, 0, row, col), mask), mask)
