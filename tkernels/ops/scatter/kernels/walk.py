"""How a lane reduces a range of positions: one at a time, in order, with a few loads in flight."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels import edges
from tkernels.ops.scatter.kernels.accumulators import combine, encode
from tkernels.ops.scatter.kernels.slots import DROPPED, Tiling, is_within, slot_of, tile
from tkernels.ops.scatter.kernels.terms import Operands, evaluate
from tkernels.runtime.kernels import address

UNROLL, EDGE_UNROLL = tl.constexpr(4), tl.constexpr(8)
"""Rows in flight. An edge waits for more loads, so it takes more to keep memory busy. Untimed."""


class Segments(NamedTuple):
    offsets: Any  # a Strided: segment i runs from offsets[i] up to offsets[i + 1]
    n_segments: Any
    n_rows: Any
    order: Any  # a Strided: the row at each position. None if they are equal
    slot_ptr: Any  # the slot at each position, or None. Used if there are as many segments as rows
    is_given: Any  # whether `offsets` and `order` are the caller's, and so may hold anything


class Partials(NamedTuple):
    """A row for each chunk, and after those one for each span."""

    counts: Any  # the edges in each that have a source; None unless the rows are edges
    has_spans: Any
    totals: Any  # a Strided


class Range(NamedTuple):
    """`length` positions from `start` on, stepping over `gap` of them at `gap_start`."""

    start: Any
    length: Any
    gap_start: Any
    gap: Any


@triton.jit
def _position(walked: Range, step: tl.tensor) -> tl.tuple:
    """And whether the range reaches it."""
    position = walked.start + step
    return position + tl.where(position >= walked.gap_start, walked.gap, 0), step < walked.length


@triton.jit
def _row_at(segments: Segments, position: tl.tensor, wanted: tl.tensor) -> tl.tuple:
    """The row, and whether there is one."""
    if segments.order is not None:
        listed = tl.load(address(segments.order, 0, position, 0), wanted, 0)
        if segments.is_given:
            wanted &= is_within(listed, segments.n_rows)
        position = listed.to(position.dtype)
    return position, wanted


@triton.jit
def rows(
    total: tl.tensor, count: tl.tensor, walked: Range, operands: Operands, segments: Segments,
    slot: tl.tensor, tiling: Tiling, TERM: tl.constexpr, REDUCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Only edges are counted, since only they can be dropped here."""
    if len(operands.edges) > 0:
        total, count = _edges(total, count, walked, operands, segments, slot, tiling, TERM, REDUCE)
    else:
        _, col = tile(tiling, total.shape[0], total.shape[1])
        for taken in range(0, tl.max(walked.length), UNROLL):
            for i in tl.static_range(UNROLL):
                row, active = _row_at(segments, *_position(walked, taken + i))
                mask = active & (col < tiling.n_cols)
                value = encode(
                    evaluate(TERM, operands, None, row, slot, col, mask), REDUCE, total.dtype
                )
                total = tl.where(active, combine(total, value, REDUCE), total)
    return total, count


@triton.jit
def _edges(
    total: tl.tensor, count: tl.tensor, walked: Range, operands: Operands, segments: Segments,
    slot: tl.tensor, tiling: Tiling, TERM: tl.constexpr, REDUCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """An edge's row is three dependent loads away, so each is issued for several edges at once."""
    for taken in range(0, tl.max(walked.length), EDGE_UNROLL):
        listed, sources, values = (), (), ()
        for i in tl.static_range(EDGE_UNROLL):
            listed += (_row_at(segments, *_position(walked, taken + i)),)  # type: ignore[assignment]
        for i in tl.static_range(EDGE_UNROLL):
            sources += (slot_of(operands.edges.sources, *listed[i]),)  # type: ignore[assignment]
        for i in tl.static_range(EDGE_UNROLL):
            edge, source = listed[i][0], sources[i]  # type: ignore[misc, var-annotated]
            values += (edges.evaluate(TERM, operands, edge, source, slot, tiling, total.shape[1]),)  # type: ignore[assignment]
        for i in tl.static_range(EDGE_UNROLL):
            kept, value = sources[i] != DROPPED, encode(values[i], REDUCE, total.dtype)  # type: ignore[misc]
            total = tl.where(kept, combine(total, value, REDUCE), total)
            count += kept.to(count.dtype)
    return total, count


@triton.jit
def partial_results(
    total: tl.tensor, count: tl.tensor, walked: Range, partials: Partials, tiling: Tiling,
    REDUCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    _, col = tile(tiling, total.shape[0], total.shape[1])
    for taken in range(0, tl.max(walked.length), UNROLL):
        for i in tl.static_range(UNROLL):
            row, active = _position(walked, taken + i)
            value = tl.load(
                address(partials.totals, 0, row, col), active & (col < tiling.n_cols), 0
            )
            total = tl.where(active, combine(total, value, REDUCE), total)
            if partials.counts is not None:
                count += tl.load(partials.counts + row, active, 0)
    return total, count
