"""Greedy and argmax matching on the CPU, a few rows at a time, so that no matrix need be held."""

import functools
import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes.reference import Boxes, Measure, matrix
from tkernels.ops.matching.groups import BoxSets, Matrices, Thresholds
from tkernels.ops.matching.host_problems import (
    IGNORED,
    UNMATCHED,
    HostBatch,
    HostProblem,
    as_array,
    as_results,
    rounded,
)
from tkernels.runtime import checks
from tkernels.runtime.groups import grouped

ReadScores = Callable[[slice], np.ndarray]
"""Reads or computes a problem's scores, for a slice of its real rows and all its real columns."""

_BLOCK = 2**22  # scores at a time
_COUNTDOWN = np.arange(255, 0, -1, dtype=np.uint8)[:, None]
"""A block's row numbers, counted from its last row.

They are bytes, so a block has at most 255 rows.
"""

Eligible = Callable[[np.ndarray], np.ndarray]
"""Which scores are high enough to be matched or forced. NaN never is."""


class ThresholdRule(NamedTuple):
    """`Thresholds`, rounded to the dtype that the scores are compared in."""

    high: Any
    low: Any
    is_forcible: Eligible
    force: str


class Pair(NamedTuple):
    """These sort best first, and then by the lowest row."""

    minus_score: float
    row: int
    col: int


@grouped
def bipartite_match(matrices: Matrices, min_score: float, order: str) -> tuple[Tensor, ...]:
    score, offsets, row_mask, col_mask = matrices
    values, batch = as_array(score), HostBatch(score.shape, offsets, row_mask, col_mask)
    row_to_col, col_to_row = batch.by_row(UNMATCHED), batch.by_col(UNMATCHED)
    col_scores, (lowest,) = batch.by_col(0, values.dtype), rounded(values.dtype, min_score)
    eligible = functools.partial(np.less_equal, lowest)
    match = _by_rows if order == "rows" else _greedy
    for problem in batch:
        scores = functools.partial(problem.real, values[problem.by_row])
        favourites = [x for at in _blocks(problem) for x in _favourites(scores(at), at, eligible)]
        if pairs := match(scores, favourites, eligible, len(problem.cols)):
            minus_scores, rows, cols = map(np.array, zip(*pairs, strict=True))
            rows, cols = problem.rows[rows], problem.cols[cols]
            row_to_col[problem.by_row][rows], col_to_row[problem.by_col][cols] = cols, rows
            col_scores[problem.by_col][cols] = -minus_scores
    return as_results((row_to_col, col_to_row), col_scores, score.dtype)


@grouped
def argmax_match(matrices: Matrices, thresholds: Thresholds) -> tuple[Tensor, ...]:
    score, offsets, row_mask, col_mask = matrices
    values, batch = as_array(score), HostBatch(score.shape, offsets, row_mask, col_mask)

    def scores_of(problem: HostProblem) -> ReadScores:
        return functools.partial(problem.real, values[problem.by_row])

    rule = _rule(values.dtype, thresholds)
    indices, col_scores = _assign_each(batch, scores_of, rule)
    return as_results([indices], col_scores, score.dtype)


@grouped
def assign_boxes(boxes: BoxSets, thresholds: Thresholds, fmt: str) -> tuple[Tensor, ...]:
    gt, anchors, gt_mask, anchor_mask, offset = boxes
    images = checks.broadcast("", "", gt.shape[:-2], anchors.shape[:-2])
    batch = HostBatch((*images, gt.shape[-2], anchors.shape[-2]), None, gt_mask, anchor_mask)
    measure = Measure("iou", offset, 0, False)
    all_gt, all_anchors = measure.as_corners(fmt, gt, anchors)

    def real(boxes: Boxes, image: tuple[int, ...], numbers: np.ndarray) -> Boxes:
        *sizes, count = boxes.area.shape
        at: Any = (..., *[i % size for i, size in zip(image, sizes, strict=True)], slice(None))
        if len(numbers) == count:
            return type(boxes)(*(x[at] for x in boxes))
        return type(boxes)(*(x[at].index_select(-1, torch.from_numpy(numbers)) for x in boxes))

    def scores_of(problem: HostProblem) -> ReadScores:
        a = real(all_gt, problem.by_row, problem.rows)
        b = real(all_anchors, problem.by_col, problem.cols)
        return lambda rows: matrix(a.part(rows), b, measure).numpy()

    rule = _rule(all_gt.area.numpy().dtype, thresholds)
    indices, col_scores = _assign_each(batch, scores_of, rule)
    return as_results([indices], col_scores, all_gt.area.dtype)


def _rule(dtype: np.dtype, thresholds: Thresholds) -> ThresholdRule:
    high, low, force_above, force = thresholds
    upper, lower, above = rounded(dtype, high, low, force_above)
    return ThresholdRule(upper, lower, functools.partial(np.less, above), force)


def _blocks(problem: HostProblem) -> Iterator[slice]:
    if n_cols := len(problem.cols):
        height = min(math.ceil(_BLOCK / n_cols), len(_COUNTDOWN))
        yield from (slice(row, row + height) for row in range(0, len(problem.rows), height))


def _assign_each(
    batch: HostBatch, scores_of: Callable[[HostProblem], ReadScores], rule: ThresholdRule
) -> tuple[np.ndarray, np.ndarray]:
    indices, col_scores = batch.by_col(IGNORED), batch.by_col(0, rule.high.dtype)
    for problem in batch:
        cols = problem.cols if len(problem.cols) < indices.shape[-1] else slice(None)
        found, best = _assign(problem, scores_of(problem), rule)
        indices[problem.by_col][cols] = np.append(problem.rows, (IGNORED, UNMATCHED))[found]
        col_scores[problem.by_col][cols] = best
    return indices, col_scores


def _assign(
    problem: HostProblem, scores: ReadScores, rule: ThresholdRule
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's row, counted among the real ones, and its score."""
    n_cols = len(problem.cols)
    best, best_row = np.full(n_cols, math.nan, rule.high.dtype), np.full(n_cols, UNMATCHED)
    is_tied, favourites = np.zeros(n_cols, bool), []
    for at in _blocks(problem):
        block = scores(at)
        top, row = _column_maxima(block)
        better = ~(top <= best) & (top == top)
        best, best_row = np.where(better, top, best), np.where(better, row + at.start, best_row)
        if rule.force == "ties":
            is_tied |= (block == _row_maxima(block, rule.is_forcible)).any(0)
        elif rule.force != "none":
            favourites += _favourites(block, at, rule.is_forcible)

    below = np.where(best >= rule.low, IGNORED, UNMATCHED)
    found = np.where((best >= rule.high) | is_tied, best_row, below)
    best[best_row == UNMATCHED] = 0
    if rule.force == "bipartite":
        favourites = _greedy(scores, favourites, rule.is_forcible, n_cols)
    for minus_score, its_row, col in favourites:  # of rows that share a column, the last keeps it
        found[col], best[col] = its_row, -minus_score
    return found, best


def _column_maxima(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's maximum, NaN aside, and the first row that has it.

    `argmax` down columns is not vectorised.
    """
    marks = (block == np.fmax.reduce(block)) * _COUNTDOWN[-len(block) :]
    row = len(block) - marks.max(0, initial=1).astype(np.int64)
    return block[row, np.arange(block.shape[1])], row


def _row_maxima(block: np.ndarray, eligible: Eligible) -> np.ndarray:
    """Each row's maximum, as `[rows, 1]`, with NaN for a row that has no eligible score."""
    top = np.fmax.reduce(block, 1, keepdims=True)
    top[~eligible(top)] = math.nan
    return top


def _favourites(block: np.ndarray, at: slice, eligible: Eligible) -> list[Pair]:
    """Each row's first best column, if its score is eligible."""
    cols = (block == _row_maxima(block, eligible)).argmax(1)
    top = block[np.arange(len(block)), cols]
    (rows,) = eligible(top).nonzero()
    return [*map(Pair, (-top[rows]).tolist(), (rows + at.start).tolist(), cols[rows].tolist())]


def _greedy(
    scores: ReadScores, favourites: list[Pair], eligible: Eligible, n_cols: int
) -> list[Pair]:
    """The serial rule. Each open row has one pair in a heap, and replaces it
    if its column has been taken.

    A row is read again only on its first loss, and cannot lose more often than there are rows.
    """
    free = np.ones(n_cols, bool)
    matched: list[Pair] = []

    def next_best(row: int) -> Iterator[Pair]:
        (values,) = scores(slice(row, row + 1))
        (cols,) = (eligible(values) & free).nonzero()
        cols = cols[(-values[cols]).argsort(kind="stable")[: len(heap) + 1]]
        values = values[cols]
        return (Pair(-values.item(i), row, col) for i, col in enumerate(cols.data) if free[col])

    heap, losers = sorted(favourites), {}
    while heap and len(matched) < n_cols:
        pair = heapq.heappop(heap)
        if free[pair.col]:
            free[pair.col] = False
            matched.append(pair)
            continue
        if pair.row not in losers:
            losers[pair.row] = next_best(pair.row)
        if replacement := next(losers[pair.row], None):
            heapq.heappush(heap, replacement)
    return matched


def _by_rows(
    scores: ReadScores, favourites: list[Pair], eligible: Eligible, n_cols: int
) -> list[Pair]:
    """Each row in turn. It is read again only if its favourite has been taken."""
    free = np.ones(n_cols, bool)
    matched: list[Pair] = []
    for pair in favourites:
        if len(matched) == n_cols:
            break
        if not free[pair.col]:
            (values,) = scores(slice(pair.row, pair.row + 1))
            (cols,) = (eligible(values) & free).nonzero()
            if len(cols) == 0:
                continue
            col = cols.item(values[cols].argmax())
            pair = Pair(-values.item(col), pair.row, col)
        free[pair.col] = False
        matched.append(pair)
    return matched
