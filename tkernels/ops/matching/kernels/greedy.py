"""Greedy and argmax matching, written over a score function so that no matrix need exist.

bipartite_match     scan -> bid -> collect
argmax_match        [scan -> row_best, or scan -> bid] -> assign
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.bidding import (
    Candidates,
    MinScore,
    bid,
    eligible,
    load_candidates,
)
from tkernels.ops.matching.kernels.problems import (
    LOWEST,
    NONE,
    Problems,
    Scores,
    batch_row,
    beats,
    first_best,
    locate,
    real_columns,
    real_rows,
    row_range,
)
from tkernels.runtime.kernels import convert, divide, program_index
from tkernels.runtime.layout import Divisor

UNMATCHED = tl.constexpr(-1)
IGNORED = tl.constexpr(-2)


class Forcing(NamedTuple):
    """A rule of `argmax_match`, and what the launches before have found out for it."""

    rule: Any
    row_score_ptr: Any  # "ties" and "best": each row's best eligible score and its column
    row_col_ptr: Any
    holder_ptr: Any  # "bipartite"


@triton.jit
def _scan(
    scores: Scores, problems: Problems, min_score: MinScore, candidates: Candidates,
    program: tl.tensor, row_groups: Divisor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    group, chunk = divide(program, candidates.chunks)
    problem, first_row = locate(problems, group, row_groups, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    best, best_col = tl.full([ROWS], LOWEST, min_score.value.dtype), tl.full([ROWS], NONE, tl.int32)
    start = chunk * candidates.chunk_cols
    end = tl.minimum(start + candidates.chunk_cols, problems.n_cols)
    if problems.row_mask is not None:  # padding is not worth loading the columns for
        any_real = tl.max(real_rows(problems, problem, rows, problems.n_rows).to(tl.int32)) > 0
        end = tl.where(any_real, end, start)

    for first_col in range(start, end, BLOCK):
        col = first_col + tl.arange(0, BLOCK)
        real = real_columns(problems, problem, col)
        columns = scores.of_columns(scores.source, problem, col, real)
        for row in range(first_row, first_row + ROWS):
            if real_rows(problems, problem, row, problems.n_rows):
                score = scores.in_row(scores.source, columns, problem, row, real)
                top, top_col = first_best(score, col, real & eligible(score, min_score))
                better = (rows == row) & beats(top, top_col, best, best_col)
                best, best_col = tl.where(better, top, best), tl.where(better, top_col, best_col)

    at = batch_row(problems, problem, rows) * candidates.chunks.value + chunk
    tl.store(candidates.score_ptr + at, best, rows < problems.n_rows)
    tl.store(candidates.col_ptr + at, best_col, rows < problems.n_rows)


@triton.jit
def scan_kernel(
    scores: Scores, problems: Problems, min_score: MinScore, candidates: Candidates,
    holder_ptr: tl.tensor, scans: tl.tensor, row_groups: Divisor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's best column in each chunk of columns. If bids follow, it frees every column.

    The first `scans` programs take ROWS rows and one chunk each. The rest clear the holders.
    """
    program = program_index(scans)
    if program < scans:
        _scan(scores, problems, min_score, candidates, program, row_groups, ROWS, BLOCK)
    elif holder_ptr is not None:
        at = (program - scans) * BLOCK + tl.arange(0, BLOCK)
        tl.store(holder_ptr + at, NONE, at < problems.count * problems.n_cols)


@triton.jit
def bid_kernel(
    scores: Scores, problems: Problems, min_score: MinScore, candidates: Candidates,
    holder_ptr: tl.tensor, row_to_col_ptr: tl.tensor, rows_each: Divisor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a row. `row_to_col` starts out unmatched, for `collect_kernel` to fill in."""
    flat_row = program_index(problems.n_rows)
    problem, row = locate(problems, flat_row, rows_each, 1)
    if row_to_col_ptr is not None:
        tl.store(row_to_col_ptr + flat_row, UNMATCHED)
    holders = holder_ptr + problem * problems.n_cols
    bid(scores, problems, min_score, candidates, holders, problem, row.to(tl.int32), BLOCK)


@triton.jit
def collect_kernel(
    row_to_col_ptr: tl.tensor, col_to_row_ptr: tl.tensor, col_scores_ptr: tl.tensor,
    scores: Scores, problems: Problems, holder_ptr: tl.tensor, col_tiles: Divisor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A `Matching` from the columns' holders."""
    problem, tile = divide(program_index(problems.n_cols), col_tiles)
    col = tile * BLOCK + tl.arange(0, BLOCK)
    at, inside = problem * problems.n_cols + col, col < problems.n_cols
    holder = tl.load(holder_ptr + at, inside, NONE)
    held = holder != NONE
    columns = scores.of_columns(scores.source, problem, col, held)
    score = tl.where(held, scores.in_row(scores.source, columns, problem, holder, held), 0.0)
    first_row, _ = row_range(problems, problem)
    tl.store(col_to_row_ptr + at, tl.where(held, holder - first_row, UNMATCHED), inside)
    tl.store(col_scores_ptr + at, convert(score, col_scores_ptr.dtype.element_ty), inside)
    tl.store(row_to_col_ptr + batch_row(problems, problem, holder), col, held)


@triton.jit
def row_best_kernel(
    row_score_ptr: tl.tensor, row_col_ptr: tl.tensor, candidates: Candidates
) -> None:
    """The best of each row's candidates. A row with none gets NaN, which ties with nothing."""
    flat_row = program_index(candidates.chunk_cols)
    options, option_cols = load_candidates(candidates, flat_row)
    score, col = first_best(options, option_cols, option_cols != NONE)
    tl.store(row_score_ptr + flat_row, tl.where(col == NONE, float("nan"), score))
    tl.store(row_col_ptr + flat_row, col)


@triton.jit
def assign_kernel(
    indices_ptr: tl.tensor, best_ptr: tl.tensor, scores: Scores, problems: Problems,
    high: tl.tensor, low: tl.tensor, forcing: Forcing, col_tiles: Divisor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Each column's best row, thresholded or forced. A program keeps COLS while the rows go by."""
    problem, tile = divide(program_index(problems.n_cols), col_tiles)
    col = tile * COLS + tl.arange(0, COLS)
    at, inside = problem * problems.n_cols + col, col < problems.n_cols
    real = real_columns(problems, problem, col)
    columns = scores.of_columns(scores.source, problem, col, real)
    first_row, end = row_range(problems, problem)

    lanes = 0 if ROWS == 1 else tl.arange(0, ROWS)[:, None]
    best_row = tl.zeros_like(lanes + col).to(tl.int32) + NONE
    best = tl.full(best_row.shape, LOWEST, high.dtype)
    # A row that forces this column: the highest for "best". "ties" asks only if there is one.
    forced_by = tl.full(best_row.shape, UNMATCHED, tl.int32)
    # Rows are visited last to first, so `>=` gives a tie to the lowest row.
    for first in range(first_row + (end - first_row - 1) // ROWS * ROWS, first_row - 1, -ROWS):
        row = tl.cast(first, end.dtype) + lanes  # lanes past the end may not fit int32
        present = real_rows(problems, problem, row, end)
        row = row.to(tl.int32)
        if ROWS > 1 or present:
            score = scores.in_row(scores.source, columns, problem, row, present & real)
            better = present & (score >= best)
            best, best_row = tl.where(better, score, best), tl.where(better, row, best_row)
            flat_row = batch_row(problems, problem, row)
            if forcing.rule == "ties":
                forces = score == tl.load(forcing.row_score_ptr + flat_row, present, float("nan"))
                forced_by = tl.where(forces, row, forced_by)
            elif forcing.rule == "best":
                forces = col == tl.load(forcing.row_col_ptr + flat_row, present, UNMATCHED)
                forced_by = tl.where(forces, tl.maximum(row, forced_by), forced_by)
    if ROWS > 1:
        best, best_row = first_best(best, best_row, best_row != NONE)
        forced_by = tl.max(forced_by, 0)

    if forcing.rule == "bipartite":
        holder = tl.load(forcing.holder_ptr + at, inside, NONE)
        forced_by = tl.where(holder == NONE, UNMATCHED, holder)
    forced = real & (forced_by >= 0)
    if forcing.rule == "best" or forcing.rule == "bipartite":
        best = tl.where(
            forced, scores.in_row(scores.source, columns, problem, forced_by, forced), best
        )
        best_row = tl.where(forced, forced_by, best_row)

    found = real & (best_row != NONE)
    index = tl.where(found & (best >= low) | ~real, IGNORED, UNMATCHED)
    index = tl.where(found & (best >= high) | forced, best_row - first_row, index)
    tl.store(indices_ptr + at, index, inside)
    tl.store(best_ptr + at, convert(tl.where(found, best, 0.0), best_ptr.dtype.element_ty), inside)
