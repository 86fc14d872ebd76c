"""Greedy matching by bidding, which needs no barrier between programs and no loop on the host.

Each row claims the best column that it can win. A column is held by the best row to claim it so
far, and a row that is displaced bids again. Whatever the order of bids, this ends in the matching
that the serial rule gives, because all pairs are ranked by one order. Under ORDER "score" the best
row for a column is the one that scores highest there. Under "rows" it is the lowest.

A column records only its holder's row. Under "score" it is claimed by compare-and-swap: packing the
score in as well would allow an atomic max, but has no room for float64.

The first scan leaves each row one *candidate* in each chunk of columns. Columns only get harder
to win, so a candidate is an upper bound for its chunk, and a lost bid rescans that chunk alone.

Under "score", each bid of a program ranks below its last one: a displaced row ranks below the row
that took its column, and has already lost every column that it likes better. If scores are
computed, a `Ceiling` enforces that, so bidding ends even if two places round a score differently.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.problems import (
    LOWEST,
    NONE,
    Problems,
    Scores,
    batch_row,
    beats,
    first_best,
    real_columns,
    score_at,
)

MAX_CHUNKS = tl.constexpr(128)


class Candidates(NamedTuple):
    """For each row and chunk, the best eligible score and its column."""

    score_ptr: Any
    col_ptr: Any
    chunks: Any  # a Divisor
    chunk_cols: Any


class MinScore(NamedTuple):
    """The score that a pair must reach, or exceed if `strict`."""

    value: Any
    strict: Any


class Ceiling(NamedTuple):
    """A row may bid only below this score, or at this score for a later column."""

    score: Any
    col: Any


@triton.jit
def _is_below(ceiling: Ceiling, score: tl.tensor, col: tl.tensor) -> tl.tensor:
    return beats(ceiling.score, ceiling.col, score, col)


@triton.jit
def eligible(score: tl.tensor, min_score: MinScore) -> tl.tensor:
    return score > min_score.value if min_score.strict else score >= min_score.value


@triton.jit
def load_candidates(candidates: Candidates, flat_row: tl.tensor) -> tl.tuple:
    chunk = tl.arange(0, MAX_CHUNKS)
    at, inside = flat_row * candidates.chunks.value + chunk, chunk < candidates.chunks.value
    return tl.load(candidates.score_ptr + at, inside, LOWEST), tl.load(
        candidates.col_ptr + at, inside, NONE
    )


@triton.jit
def _claim(
    scores: Scores,
    holder_ptr: tl.tensor,
    problem: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    score: tl.tensor,
) -> tl.tuple:
    """Take `col` unless a better row holds it. Returns whether it did, and the row displaced.

    The holder is learnt from the swap itself, whose result all warps share. A retry means that
    another program has just won the column, and each program makes only so many bids.
    """
    expected = tl.full([], NONE, tl.int32)
    won, trying = False, True
    while trying:
        holder = tl.atomic_cas(holder_ptr + col, expected, row, sem="relaxed")
        won = holder == expected
        trying = ~won
        if trying:
            rival = score_at(scores, problem, holder, col)
            trying, expected = beats(score, row, rival, holder), holder
    return won, expected


@triton.jit
def _rescan(
    scores: Scores,
    problems: Problems,
    min_score: MinScore,
    holder_ptr: tl.tensor,
    problem: tl.tensor,
    row: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    ceiling: Ceiling,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The best column from `start` to `end` that `row` could win now."""
    best, best_col = tl.full([], LOWEST, min_score.value.dtype), tl.full([], NONE, tl.int32)
    for first in range(start, end, BLOCK):
        col = first + tl.arange(0, BLOCK)
        real = real_columns(problems, problem, col)
        columns = scores.of_columns(scores.source, problem, col, real)
        score = scores.in_row(scores.source, columns, problem, row, real)
        holder = tl.load(holder_ptr + col, col < problems.n_cols, NONE, volatile=True)
        wanted = real & eligible(score, min_score)
        if ORDER == "rows":
            wanted &= row < holder
        else:
            if scores.is_computed:
                wanted &= _is_below(ceiling, score, col)
            held = wanted & (holder != NONE)
            rival = scores.in_row(scores.source, columns, problem, holder, held)
            wanted &= ~held | beats(score, row, rival, holder)
        top, top_col = first_best(score, col, wanted)
        better = beats(top, top_col, best, best_col)
        best, best_col = tl.where(better, top, best), tl.where(better, top_col, best_col)
    return best, best_col


@triton.jit
def bid(
    scores: Scores,
    problems: Problems,
    min_score: MinScore,
    candidates: Candidates,
    holder_ptr: tl.tensor,
    problem: tl.tensor,
    row: tl.tensor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Bid as `row`, then as each row displaced in turn. `holder_ptr` is this problem's.

    Every pass either improves a column's holder or rules a column out for a row, so it ends. With
    computed scores, every pass either lowers the ceiling or brings one candidate below it.
    """
    ceiling = Ceiling(tl.full([], float("inf"), min_score.value.dtype), tl.full([], -1, tl.int32))
    options, option_cols = load_candidates(candidates, batch_row(problems, problem, row))
    while row != NONE:
        score, col = first_best(options, option_cols, option_cols != NONE)
        if col == NONE:
            row = col
        else:
            at = col.to(problem.dtype)
            if ORDER == "rows":
                displaced = tl.atomic_min(holder_ptr + at, row, sem="relaxed")
                won = row < displaced
            elif not scores.is_computed:
                won, displaced = _claim(scores, holder_ptr, problem, row, at, score)
            else:
                won, displaced = False, row
                if _is_below(ceiling, score, col):
                    won, displaced = _claim(scores, holder_ptr, problem, row, at, score)
                    # Ties go to the lower row: a later row may bid this score, an earlier may not.
                    for_displaced = tl.where(displaced > row, -1, NONE)
                    ceiling = Ceiling(score, tl.where(won, for_displaced, col))
            if won:
                row = displaced
                if row != NONE:
                    options, option_cols = load_candidates(
                        candidates, batch_row(problems, problem, row)
                    )
            else:
                start = col // candidates.chunk_cols * candidates.chunk_cols
                end = tl.minimum(start + candidates.chunk_cols, problems.n_cols)
                best, best_col = _rescan(
                    scores,
                    problems,
                    min_score,
                    holder_ptr,
                    problem,
                    row,
                    start,
                    end,
                    ceiling,
                    ORDER,
                    BLOCK,
                )
                stale = option_cols == col
                options, option_cols = (
                    tl.where(stale, best, options),
                    tl.where(stale, best_col, option_cols),
                )
