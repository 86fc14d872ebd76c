"""Greedy and argmax matching in plain torch: the CPU path and the definition."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes.reference import box_iou
from tkernels.runtime import dtypes

UNMATCHED, IGNORED = -1, -2


def bipartite_match(
    score: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any, min_score: float
) -> tuple[Tensor, ...]:
    def solve(score: Tensor, valid: Tensor, col_mask: Tensor | None) -> tuple[Tensor, ...]:
        row_to_col, col_to_row = _greedy(score, valid & (score >= _rounded(min_score, score)))
        return row_to_col, col_to_row, scores_at(score, col_to_row)

    return for_each_problem(solve, score, offsets, row_mask, col_mask, per_row=1)


def argmax_match(
    score: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any,
    high: float, low: float, force_above: float, force: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    def solve(score: Tensor, valid: Tensor, col_mask: Tensor | None) -> tuple[Tensor, ...]:
        best_row = _first_best(score, valid, -2)
        best = scores_at(score, best_row)
        indices = torch.where((best_row >= 0) & (best >= _rounded(low, score)), IGNORED, UNMATCHED)
        indices = torch.where(best >= _rounded(high, score), best_row, indices)
        if force != "none" and score.numel() > 0:
            forced = _forced(score, valid & (score > _rounded(force_above, score)), best_row, force)
            indices = torch.where(forced >= 0, forced, indices)
            best = torch.where(forced >= 0, scores_at(score, forced), best)
        return indices if col_mask is None else indices.masked_fill(~col_mask, IGNORED), best

    return for_each_problem(solve, score, offsets, row_mask, col_mask, per_row=0)


def assign_boxes(
    gt: Tensor, anchors: Tensor, gt_mask: Tensor | None, anchor_mask: Tensor | None,
    offset: float | None, high: float, low: float, force_above: float, force: str, fmt: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    """An image at a time, and its real boxes only, so that the matrix stays small."""
    batch = torch.broadcast_shapes(gt.shape[:-2], anchors.shape[:-2])
    shape = (*batch, anchors.shape[-2])
    indices = torch.empty(shape, dtype=torch.int64)
    scores = torch.empty(shape, dtype=dtypes.working_float(gt.dtype, anchors.dtype))
    gt, anchors = gt.expand(*batch, -1, 4), anchors.expand(*batch, -1, 4)
    for image in itertools.product(*map(range, batch)):
        rows = torch.arange(gt.shape[-2])
        if gt_mask is not None:
            rows = rows[gt_mask.expand(gt.shape[:-1])[image]]
        col_mask = None if anchor_mask is None else anchor_mask.expand(shape)[image]
        iou = _in_pieces(gt[image][rows], anchors[image], offset, fmt)
        found, scores[image] = argmax_match(
            iou, None, None, col_mask, high, low, force_above, force
        )
        indices[image] = rows[found.clamp(min=0)].where(found >= 0, found) if len(rows) else found
    return indices, scores


def _in_pieces(gt: Tensor, anchors: Tensor, offset: float | None, fmt: str) -> Tensor:
    """The IoU matrix, with temporaries the size of a few rows rather than of all."""
    out = torch.empty(len(gt), len(anchors), dtype=dtypes.working_float(gt.dtype, anchors.dtype))
    step = max(2**21 // max(len(anchors), 1), 1)
    for start in range(0, len(gt), step):
        rows = slice(start, start + step)
        out[rows] = box_iou(gt[rows], anchors, offset, 0, fmt, "iou", "pairwise", None)
    return out


def for_each_problem(
    solve: Callable[..., tuple[Tensor, ...]],
    score: Tensor,
    offsets: Tensor | None,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    per_row: int,
) -> tuple[Tensor, ...]:
    """Run `solve(score, valid pairs, col_mask)`, whose first `per_row` results are by row."""
    wide = score.to(dtypes.working_float(score.dtype))
    valid = ~wide.isnan()
    if row_mask is not None:
        valid = valid & row_mask.unsqueeze(-1)

    def run(score: Tensor, valid: Tensor, col_mask: Tensor | None) -> tuple[Tensor, ...]:
        return solve(score, valid if col_mask is None else valid & col_mask.unsqueeze(-2), col_mask)

    if offsets is None:
        results = run(wide, valid, col_mask)
    elif len(offsets) == 1:
        none = wide.new_zeros(0, *wide.shape)
        results = run(none, none.bool(), None)
        results = (*(each.flatten() for each in results[:per_row]), *results[per_row:])
    else:
        masks = None if col_mask is None else col_mask.expand(len(offsets) - 1, score.shape[-1])
        parts = [
            run(wide[start:end], valid[start:end], None if masks is None else masks[problem])
            for problem, (start, end) in enumerate(itertools.pairwise(offsets.tolist()))
        ]
        results = tuple(
            torch.cat(each) if place < per_row else torch.stack(each)
            for place, each in enumerate(zip(*parts, strict=True))
        )
    return *results[:-1], results[-1].to(score.dtype)


def scores_at(score: Tensor, rows: Tensor) -> Tensor:
    """Each column's score in the row that `rows` gives it, or 0 where that is negative."""
    if score.shape[-2] == 0:
        return score.new_zeros(rows.shape)
    return score.gather(-2, rows.clamp(min=0).unsqueeze(-2)).squeeze(-2).masked_fill(rows < 0, 0)


def _rounded(threshold: float, like: Tensor) -> Tensor:
    return torch.tensor(threshold, dtype=torch.float64).to(like.dtype)


def _first_best(score: Tensor, valid: Tensor, dim: int) -> Tensor:
    """The lowest index of the best valid score along `dim`, or -1."""
    if score.shape[dim] == 0:
        return torch.full_like(score.sum(dim), UNMATCHED, dtype=torch.int64)
    best, index = score.masked_fill(~valid, -math.inf).max(dim)
    if (best == -math.inf).any():  # a score of -inf may be valid
        any_valid, first_valid = valid.max(dim)
        index = torch.where(
            best == -math.inf, first_valid.masked_fill(~any_valid, UNMATCHED), index
        )
    return index


def _greedy(score: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds that accept each pair which is best in both its row and its column.

    The best free pair overall is one such, and no other can be taken from it by a better pair,
    so this is the serial rule.
    """
    *batch, n_rows, n_cols = score.shape
    row_to_col = torch.full((*batch, n_rows), UNMATCHED)
    col_to_row = torch.full((*batch, n_cols), UNMATCHED)
    while free.any():
        cols, rows = _first_best(score, free, -1), _first_best(score, free, -2)
        row_won = (cols >= 0) & (rows.gather(-1, cols.clamp(min=0)) == torch.arange(n_rows))
        col_won = (rows >= 0) & (cols.gather(-1, rows.clamp(min=0)) == torch.arange(n_cols))
        row_to_col, col_to_row = cols.where(row_won, row_to_col), rows.where(col_won, col_to_row)
        free = free & ~row_won.unsqueeze(-1) & ~col_won.unsqueeze(-2)
    return row_to_col, col_to_row


def _forced(score: Tensor, eligible: Tensor, best_row: Tensor, force: str) -> Tensor:
    """The row that the rule forces on each column, or -1."""
    if force == "bipartite":
        return _greedy(score, eligible)[1]
    if force == "ties":
        row_best = score.masked_fill(~eligible, -math.inf).amax(-1, keepdim=True)
        return best_row.where((eligible & (score == row_best)).any(-2), UNMATCHED)
    cols = _first_best(score, eligible, -1)
    rows = torch.arange(score.shape[-2]).where(cols >= 0, UNMATCHED)
    return torch.full_like(best_row, UNMATCHED).scatter_reduce(-1, cols.clamp(min=0), rows, "amax")
