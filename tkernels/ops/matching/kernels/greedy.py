"""Greedy matching, written over a score function so that no matrix need exist.

scan -> bid -> collect
"""

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.bidding import Candidates, MinScore, bid, eligible
from tkernels.ops.matching.kernels.problems import (
    LOWEST,
    NONE,
    UNMATCHED,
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


@triton.jit
def _scan(
    scores: Scores,
    problems: Problems,
    min_score: MinScore,
    candidates: Candidates,
    program: tl.tensor,
    row_groups: Divisor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    group, chunk = divide(program, candidates.chunks)
    problem, first_row = locate(problems, group, row_groups, ROWS)
    rows = first_row + tl.arange(0, ROWS)
    any_real = True
    if problems.row_mask is not None:  # padding makes no bid, and needs no candidate
        any_real = tl.max(real_rows(problems, problem, rows, problems.n_rows).to(tl.int32)) > 0
    if any_real:
        best = tl.full([ROWS], LOWEST, min_score.value.dtype)
        best_col = tl.full([ROWS], NONE, tl.int32)
        start = chunk * candidates.chunk_cols
        for first_col in range(
            start, tl.minimum(start + candidates.chunk_cols, problems.n_cols), BLOCK
        ):
            col = first_col + tl.arange(0, BLOCK)
            real = real_columns(problems, problem, col)
            columns = scores.of_columns(scores.source, problem, col, real)
            for row in range(first_row, first_row + ROWS):
                if ROWS == 1 or real_rows(problems, problem, row, problems.n_rows):
                    score = scores.in_row(scores.source, columns, problem, row, real)
                    top, top_col = first_best(score, col, real & eligible(score, min_score))
                    better = (rows == row) & beats(top, top_col, best, best_col)
                    best = tl.where(better, top, best)
                    best_col = tl.where(better, top_col, best_col)
        at = batch_row(problems, problem, rows) * candidates.chunks.value + chunk
        tl.store(candidates.score_ptr + at, best, rows < problems.n_rows)
        tl.store(candidates.col_ptr + at, best_col, rows < problems.n_rows)


@triton.jit
def scan_kernel(
    scores: Scores,
    problems: Problems,
    min_score: MinScore,
    candidates: Candidates,
    holder_ptr: tl.tensor,
    scans: tl.tensor,
    row_groups: Divisor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each row's best column in each chunk of columns. It also frees every column.

    The first `scans` programs take ROWS rows and one chunk each. The rest clear the holders.
    """
    program = program_index(scans)
    if program < scans:
        _scan(scores, problems, min_score, candidates, program, row_groups, ROWS, BLOCK)
    else:
        at = (program - scans) * BLOCK + tl.arange(0, BLOCK)
        tl.store(holder_ptr + at, NONE, at < problems.count * problems.n_cols)


@triton.jit
def bid_kernel(
    scores: Scores,
    problems: Problems,
    min_score: MinScore,
    candidates: Candidates,
    holder_ptr: tl.tensor,
    row_to_col_ptr: tl.tensor,
    rows_each: Divisor,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. `row_to_col` starts out unmatched, for `collect_kernel` to fill in."""
    flat_row = program_index(problems.n_rows)
    problem, row = locate(problems, flat_row, rows_each, 1)
    if row_to_col_ptr is not None:
        tl.store(row_to_col_ptr + flat_row, UNMATCHED)
    if real_rows(problems, problem, row, problems.n_rows):
        holders, bidder = holder_ptr + problem * problems.n_cols, row.to(tl.int32)
        bid(scores, problems, min_score, candidates, holders, problem, bidder, ORDER, BLOCK)


@triton.jit
def collect_kernel(
    row_to_col_ptr: tl.tensor,
    col_to_row_ptr: tl.tensor,
    col_scores_ptr: tl.tensor,
    scores: Scores,
    problems: Problems,
    holder_ptr: tl.tensor,
    col_tiles: Divisor,
    BLOCK: tl.constexpr,
) -> None:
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
