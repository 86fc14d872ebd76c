"""Argmax matching, written over a score function so that no matrix need exist.

    force="none"        assign
    force="best"        assign -> row_best -> force_best
    force="ties"        assign -> row_best -> assign again, only the tiles that hold a row's best
    force="bipartite"   scan -> bid -> assign

For "best" and "ties" the first pass notes each row's best score in each tile of columns, which
tells the later ones the few places where to compute scores again. An IoU is tested for
equality only with those of its own launch, since another kernel might round it differently.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.box_scores import hull_of, may_meet_hull
from tkernels.ops.matching.kernels.problems import (
    IGNORED,
    LOWEST,
    NONE,
    UNMATCHED,
    Problems,
    Scores,
    batch_row,
    first_best,
    locate,
    real_columns,
    real_rows,
    row_range,
    score_at,
)
from tkernels.runtime.kernels import convert, divide, program_index
from tkernels.runtime.layout import Divisor

GROUP = tl.constexpr(32)
"""Rows taken at once, one for each lane: to test against a hull, or to compare claims."""

SPAN = tl.constexpr(256)
"""Entries of scratch that a row's program reads at once."""


class Forcing(NamedTuple):
    """The scratch that the launches for one value of `force` share.

    What they do not need is None.
    """

    tile_best_ptr: Any = None  # [rows of the batch, tiles]: the row's best score in the tile
    row_best_ptr: Any = None  # "ties": each row's best score, or NaN if not above `force_above`
    revisit_ptr: Any = None  # "ties": [problems, tiles], nonzero where some row has that score
    row_col_ptr: Any = None  # "best": each row's first column with that score, or NONE
    holder_ptr: Any = None  # "bipartite": the row that holds each column


class ColumnTile(NamedTuple):
    """A program's columns."""

    problem: Any
    number: Any
    count: Any  # of tiles in a problem
    real: Any
    columns: Any  # from `Scores.of_columns`


@triton.jit
def _top(score: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """The best score among the columns where `counts`.

    `tl.max` passes over NaN, unless there is nothing else.
    """
    return tl.max(tl.where(counts, score, LOWEST), -1, keep_dims=True)


@triton.jit
def _all_rows(
    scores: Scores,
    problems: Problems,
    forcing: Forcing,
    tile: ColumnTile,
    DTYPE: tl.constexpr,
    PASS: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """Each column's best score and row, and whether it ties with some row's best."""
    first_row, end = row_range(problems, tile.problem)
    best = tl.full([ROWS, tile.real.shape[0]], LOWEST, DTYPE)
    best_row, tied = tl.full(best.shape, NONE, tl.int32), tl.zeros(best.shape, tl.int1)
    # Rows are visited last to first, so `>=` gives a tie to the lowest row.
    for first in range(first_row + (end - first_row - 1) // ROWS * ROWS, first_row - 1, -ROWS):
        row = tl.cast(first, end.dtype) + tl.arange(0, ROWS)[:, None]
        present = real_rows(problems, tile.problem, row, end)
        score = scores.in_row(scores.source, tile.columns, tile.problem, row, present & tile.real)
        better = present & (score >= best)
        best, best_row = tl.where(better, score, best), tl.where(better, row.to(tl.int32), best_row)
        flat_row = batch_row(problems, tile.problem, row)
        if PASS == "note":
            at = flat_row * tile.count + tile.number
            tl.store(forcing.tile_best_ptr + at, _top(score, tile.real), present)
        elif PASS == "ties":
            tied |= score == tl.load(forcing.row_best_ptr + flat_row, present, float("nan"))
    best, best_row = first_best(best, best_row, best_row != NONE)
    return best, best_row, tl.max(tied.to(tl.int32), 0) > 0


@triton.jit
def _near_rows(
    scores: Scores,
    problems: Problems,
    forcing: Forcing,
    tile: ColumnTile,
    DTYPE: tl.constexpr,
    PASS: tl.constexpr,
) -> tl.tuple:
    """`_all_rows` for boxes. Neighbouring anchors lie close together, so most rows' boxes miss a
    whole tile, and score 0 there with no IoU computed.
    """
    hull = hull_of(tile.columns, tile.real)
    best = tl.full(tile.real.shape, LOWEST, DTYPE)
    best_row, tied = tl.full(best.shape, NONE, tl.int32), tl.zeros(best.shape, tl.int1)
    first_far = tl.full([GROUP], NONE, tl.int32)  # each lane's lowest row that misses the hull
    for first in range((problems.n_rows - 1) // GROUP * GROUP, -1, -GROUP):
        rows = tl.cast(first, tl.int32) + tl.arange(0, GROUP)
        present = real_rows(problems, tile.problem, rows, problems.n_rows)
        if tl.max(present.to(tl.int32)) > 0:
            flat_rows = batch_row(problems, tile.problem, rows)
            near = present & may_meet_hull(scores.source, tile.problem, rows, present, hull)
            at = flat_rows * tile.count + tile.number
            if PASS == "ties":
                row_best = tl.load(forcing.row_best_ptr + flat_rows, present, 1)
                near |= row_best == 0  # a box that meets no anchor ties with them all
                has_best = tl.load(forcing.tile_best_ptr + at, near, float("nan")) == row_best
            first_far = tl.where(present & ~near, rows, first_far)
            tops, row = tl.zeros([GROUP], DTYPE), tl.max(tl.where(near, rows, -1))
            while row >= 0:
                score = scores.in_row(scores.source, tile.columns, tile.problem, row, tile.real)
                better = score >= best
                best, best_row = tl.where(better, score, best), tl.where(better, row, best_row)
                if PASS == "note":
                    tops = tl.where(rows == row, _top(score, tile.real), tops)
                elif PASS == "ties":
                    if tl.max((has_best & (rows == row)).to(tl.int32)) > 0:
                        tied |= score == _top(score, tile.real)
                row = tl.max(tl.where(near & (rows < row), rows, -1))
            if PASS == "note":
                tl.store(forcing.tile_best_ptr + at, tops, present)
    # No IoU is below 0, so the first row that was passed over can only tie with a best of 0.
    far = tl.min(first_far)
    is_far = (far != NONE) & (best <= 0)
    best_row = tl.where(is_far, tl.minimum(far, best_row), best_row)
    return tl.where(is_far, 0.0, best), best_row, tied


@triton.jit
def assign_kernel(
    indices_ptr: tl.tensor,
    best_ptr: tl.tensor,
    scores: Scores,
    problems: Problems,
    high: tl.tensor,
    low: tl.tensor,
    forcing: Forcing,
    tiles: Divisor,
    PASS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Each column's best row, thresholded or forced. A program keeps COLS columns as rows go by.

    ROWS is how many rows of a matrix are loaded at once, or None if the scores are IoUs. PASS is:

        "none"        thresholds only
        "note"        the same, and it notes each row's best score in this tile, for later launches
        "ties"        again, and a column whose score is some row's best passes the thresholds
        "bipartite"   a column that `bid_kernel` has given to a row goes to that row
    """
    # Last to first: detectors list their largest anchors last, and those meet the most boxes.
    program = problems.count * tiles.value - 1 - program_index(problems.n_cols)
    if PASS == "ties":
        if tl.load(forcing.revisit_ptr + program) == 0:
            return
    elif forcing.revisit_ptr is not None:
        tl.store(forcing.revisit_ptr + program, 0)
    problem, number = divide(program, tiles)
    col = number * COLS + tl.arange(0, COLS)
    at, inside = problem * problems.n_cols + col, col < problems.n_cols
    real = real_columns(problems, problem, col)
    columns = scores.of_columns(scores.source, problem, col, real)
    tile = ColumnTile(problem, number, tiles.value, real, columns)
    if ROWS is None:
        best, best_row, forced = _near_rows(scores, problems, forcing, tile, high.dtype, PASS)
    else:
        best, best_row, forced = _all_rows(scores, problems, forcing, tile, high.dtype, PASS, ROWS)

    if PASS == "bipartite":
        holder = tl.load(forcing.holder_ptr + at, inside, NONE)
        forced = holder != NONE
        held = scores.in_row(scores.source, columns, problem, holder, forced)
        best, best_row = tl.where(forced, held, best), tl.where(forced, holder, best_row)

    found = real & (best_row != NONE)
    first_row, _ = row_range(problems, problem)
    index = tl.where(best >= low, IGNORED, UNMATCHED)
    index = tl.where((best >= high) | forced, best_row - first_row, index)
    tl.store(indices_ptr + at, tl.where(found, index, tl.where(real, UNMATCHED, IGNORED)), inside)
    tl.store(best_ptr + at, convert(tl.where(found, best, 0.0), best_ptr.dtype.element_ty), inside)


@triton.jit
def row_best_kernel(
    scores: Scores,
    problems: Problems,
    force_above: tl.tensor,
    forcing: Forcing,
    rows_each: Divisor,
    n_tiles: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    """One program a row: it finds where the row's best score lies, from its best in each tile."""
    flat_row = program_index(n_tiles)
    problem, row = locate(problems, flat_row, rows_each, 1)
    first_row, end = row_range(problems, problem)
    n_tiles = tl.where((row >= first_row) & real_rows(problems, problem, row, end), n_tiles, 0)
    tops_ptr, lane = forcing.tile_best_ptr + flat_row * n_tiles, tl.arange(0, SPAN)
    tops = tl.zeros([SPAN], force_above.dtype) + force_above  # so only higher scores are found
    top_tiles = tl.full([SPAN], NONE, tl.int32)
    for first in range(0, n_tiles, SPAN):
        number = tl.cast(first, tl.int32) + lane
        top = tl.load(tops_ptr + number, number < n_tiles, LOWEST)
        tops, top_tiles = tl.where(top > tops, top, tops), tl.where(top > tops, number, top_tiles)
    best, best_tile = first_best(tops, top_tiles, top_tiles != NONE)

    if forcing.revisit_ptr is not None:  # "ties": mark every tile that holds the best score
        best = tl.where(best_tile == NONE, float("nan"), best)
        tl.store(forcing.row_best_ptr + flat_row, best)
        for first in range(0, n_tiles, SPAN):
            number = first + lane
            holds = tl.load(tops_ptr + number, number < n_tiles, float("nan")) == best
            tl.store(forcing.revisit_ptr + problem * n_tiles + number, 1, holds)
    else:  # "best": find the first column that has it
        best_col = best_tile
        if best_tile != NONE:
            col = best_tile.to(problem.dtype) * COLS + tl.arange(0, COLS)
            real = real_columns(problems, problem, col)
            columns = scores.of_columns(scores.source, problem, col, real)
            score = scores.in_row(scores.source, columns, problem, row, real)
            top = _top(score, real) if scores.is_computed else best
            best_col = tl.min(tl.where(real & (score == top), col.to(tl.int32), NONE))
        tl.store(forcing.row_col_ptr + flat_row, best_col)


@triton.jit
def force_best_kernel(
    indices_ptr: tl.tensor,
    best_ptr: tl.tensor,
    scores: Scores,
    problems: Problems,
    row_col_ptr: tl.tensor,
    rows_each: Divisor,
) -> None:
    """One program a row: it takes its best column, unless a higher row does."""
    flat_row = program_index(problems.n_rows)
    col = tl.load(row_col_ptr + flat_row).to(flat_row.dtype)
    if col == NONE:
        return
    problem, row = locate(problems, flat_row, rows_each, 1)
    first_row, end = row_range(problems, problem)
    rivals = tl.zeros([GROUP], tl.int32)
    for first in range(row + 1, end, GROUP):
        later = first + tl.arange(0, GROUP)
        wanted = tl.load(row_col_ptr + batch_row(problems, problem, later), later < end, NONE)
        rivals += (wanted == col).to(tl.int32)
    if tl.sum(rivals) == 0:
        at, score = problem * problems.n_cols + col, score_at(scores, problem, row, col)
        tl.store(indices_ptr + at, row - first_row)
        tl.store(best_ptr + at, convert(score, best_ptr.dtype.element_ty))
