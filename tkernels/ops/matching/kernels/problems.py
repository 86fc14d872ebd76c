"""How the matching kernels see a batch: dense or ragged, masked or not, stored or computed.

A *row* is always a position along the scores' own row axis, so in a ragged batch it counts from
the start of the first problem. Rows and columns fit in int32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.runtime.kernels import address, convert, divide, step
from tkernels.runtime.layout import Strided

NONE = tl.constexpr(2**31 - 1)
"""No row, or no column. It loses every tie, since the lowest index wins."""

LOWEST = tl.constexpr(float("-inf"))
UNMATCHED = tl.constexpr(-1)
IGNORED = tl.constexpr(-2)


class Problems(NamedTuple):
    count: Any
    n_rows: Any  # of each problem; of all together if ragged
    n_cols: Any
    offsets: Any  # a Strided if ragged, else None
    row_mask: Any  # a Strided or None
    col_mask: Any


class Scores(NamedTuple):
    """A score function in two steps: `of_columns` runs once a tile, and `in_row` once a row."""

    source: Any
    of_columns: Any  # (source, problem, col, mask) -> what the columns contribute
    in_row: Any  # (source, columns, problem, row, mask) -> scores, in float32 or float64
    is_computed: Any  # rather than loaded, so that two places could round one score differently


@triton.jit
def matrix_columns(
    matrix: Strided, problem: tl.tensor, col: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return address(matrix, problem, 0, col)


@triton.jit
def matrix_scores(
    matrix: Strided, columns: tl.tensor, problem: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    score = tl.load(step(columns, matrix.rows, row), mask, 0)
    return convert(score, tl.float64 if score.dtype == tl.float64 else tl.float32)


@triton.jit
def score_at(scores: Scores, problem: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """The score of one row and column."""
    wanted = tl.full([], True, tl.int1)
    column = scores.of_columns(scores.source, problem, col, wanted)
    return scores.in_row(scores.source, column, problem, row, wanted)


@triton.jit
def _offset(problems: Problems, problem: tl.tensor) -> tl.tensor:
    """A problem's first row. It is clamped, because offsets on the GPU have not been validated."""
    offset = tl.load(address(problems.offsets, 0, 0, problem))
    return tl.minimum(tl.maximum(offset, 0), problems.n_rows).to(problems.n_rows.dtype)


@triton.jit
def row_range(problems: Problems, problem: tl.tensor) -> tl.tuple:
    if problems.offsets is None:
        first, end = tl.zeros_like(problems.n_rows), problems.n_rows
    else:
        first, end = _offset(problems, problem), _offset(problems, problem + 1)
    return first, end


@triton.jit
def locate(
    problems: Problems, group: tl.tensor, row_groups: tl.tuple, ROWS: tl.constexpr
) -> tl.tuple:
    """The problem and first row of a group of ROWS rows. In a ragged batch a group is one row."""
    if problems.offsets is None:
        problem, group = divide(group, row_groups)
    else:
        tl.static_assert(ROWS == 1)
        problem, beyond = tl.zeros_like(problems.count), problems.count
        while beyond - problem > 1:
            middle = problem + (beyond - problem) // 2
            reached = _offset(problems, middle) <= group
            problem, beyond = tl.where(reached, middle, problem), tl.where(reached, beyond, middle)
    return problem, group * ROWS


@triton.jit
def batch_row(problems: Problems, problem: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The row's place in a buffer with one entry for each row of the batch."""
    if problems.offsets is None:
        row = problem * problems.n_rows + row
    return row


@triton.jit
def real_rows(problems: Problems, problem: tl.tensor, row: tl.tensor, end: tl.tensor) -> tl.tensor:
    real = row < end
    if problems.row_mask is not None:
        real &= tl.load(address(problems.row_mask, problem, 0, row), real, False)
    return real


@triton.jit
def real_columns(problems: Problems, problem: tl.tensor, col: tl.tensor) -> tl.tensor:
    real = col < problems.n_cols
    if problems.col_mask is not None:
        real &= tl.load(address(problems.col_mask, problem, 0, col), real, False)
    return real


@triton.jit
def first_best(score: tl.tensor, index: tl.tensor, valid: tl.tensor) -> tl.tuple:
    """Along axis 0, the best valid score (never NaN) and its lowest index; else LOWEST, NONE."""
    best = tl.max(tl.where(valid, score, LOWEST), 0)
    return best, tl.min(tl.where(valid & (score == best), index.to(tl.int32), NONE), 0)


@triton.jit
def beats(
    score: tl.tensor, index: tl.tensor, rival: tl.tensor, rival_index: tl.tensor
) -> tl.tensor:
    """The one order on candidates: higher score, then lower index."""
    return (score > rival) | ((score == rival) & (index < rival_index))
