"""Matching in torchvision, batched torch, SciPy and torch-linear-assignment, on `[B, R, C]`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf

import numpy as np
import torch
from torch import Tensor

from ..workload import Contender, Inputs


def matcher(high: float, low: float, force: str) -> Callable[[Tensor], Tensor]:
    from torchvision.models.detection._utils import Matcher, SSDMatcher

    return SSDMatcher(high) if force == "best" else Matcher(high, low, force == "ties")


def argmax(score: Tensor, mask: Tensor, high: float, low: float, force: str) -> Tensor:
    """What `matcher` does to each image, with no loop over them."""
    score = score.masked_fill(~mask[..., None], -inf)
    best, row = score.max(1)
    matches = torch.where(best >= high, row, torch.where(best >= low, -2, -1))
    if force == "ties":
        forced = ((score == score.amax(2, keepdim=True)) & mask[..., None]).any(1)
        return torch.where(forced, row, matches)
    if force == "none":
        return matches
    cols = score.argmax(2) if force == "best" else greedy_in_rounds(score, mask)
    rows = torch.where(mask & (cols >= 0), torch.arange(mask.shape[1], device=mask.device), -1)
    owner = torch.full_like(row, -1).scatter_reduce(1, cols.clamp(min=0), rows, "amax")
    return torch.where(owner >= 0, owner, matches)


def _eligible(score: Tensor, mask: Tensor) -> Tensor:
    return score.masked_fill(~(mask[..., None] & (score >= 1e-6)), -inf)


def greedy_serially(score: Tensor, mask: Tensor) -> Tensor:
    """The best pair of every problem, once for each row. It never waits for the GPU."""
    score = _eligible(score, mask)
    batch, rows, cols = score.shape
    row_to_col = torch.full((batch, rows), -1, device=score.device)
    for _ in range(min(rows, cols)):
        best, at = score.flatten(1).max(1, keepdim=True)
        row, col = at // cols, at % cols
        row_to_col.scatter_reduce_(1, row, torch.where(best > -inf, col, -1), "amax")
        score.scatter_(1, row[..., None].expand(-1, 1, cols), -inf)
        score.scatter_(2, col[..., None].expand(-1, rows, 1), -inf)
    return row_to_col


def greedy_in_rounds(score: Tensor, mask: Tensor) -> Tensor:
    """Every pair that is best in both its row and its column, until none is left."""
    score = _eligible(score, mask)
    rows = torch.arange(score.shape[1], device=score.device)
    row_to_col = torch.full(mask.shape, -1, device=score.device)
    while True:
        (best, col), best_row = score.max(2), score.max(1).indices
        won = (best > -inf) & (best_row.gather(1, col) == rows)
        if not won.any():
            return row_to_col
        row_to_col = torch.where(won, col, row_to_col)
        taken = torch.zeros_like(best_row).scatter_add_(1, col, won.long()) > 0
        score.masked_fill_(won[..., None] | taken[:, None], -inf)


def rows_in_turn(score: Tensor, col_mask: Tensor, at: float) -> Tensor:
    """The matching inside mAP, for all images at once. It never waits for the GPU."""
    free, row_to_col = col_mask.clone(), []
    cols = torch.arange(free.shape[1], device=free.device)
    for row in score.where(score >= at, -inf).unbind(1):
        best, col = row.where(free, -inf).max(1, keepdim=True)
        row_to_col.append(col.where(best > -inf, -1))
        free &= cols != row_to_col[-1]
    return torch.cat(row_to_col, 1)


def _optimal_on_host(cost: Tensor, mask: Tensor, counts: Sequence[int]) -> Tensor:
    """DETR's matcher, with one transfer each way for the whole batch."""
    from scipy.optimize import linear_sum_assignment

    col_to_row = np.full(mask.shape, -1)
    for problem, result, count in zip(cost.cpu().numpy(), col_to_row, counts, strict=True):
        rows, cols = linear_sum_assignment(problem[:, :count])
        result[cols] = rows
    return torch.from_numpy(col_to_row).to(cost.device)


def _by_columns(cost: Tensor, mask: Tensor, counts: Sequence[int]) -> Inputs:
    """The solver takes no mask, and would copy a tall matrix in order to transpose it.

    Padding costs the same in every row, so it takes rows that are left over and moves no optimum.
    """
    return cost.masked_fill(~mask[:, None], 0).mT.contiguous(), mask


def _optimal_on_device(cost: Tensor, mask: Tensor) -> Tensor:
    from torch_linear_assignment import batch_linear_assignment

    return batch_linear_assignment(cost).where(mask, -1)


OPTIMAL = (
    Contender("SciPy", _optimal_on_host, needs="scipy"),
    Contender(
        "torch-linear-assignment",
        _optimal_on_device,
        needs="torch_linear_assignment",
        prepare=_by_columns,
        countable=False,  # where there is no GPU it calls SciPy
    ),
)


def _rows_on_host(cost: Tensor) -> Tensor:
    batch, rows, _ = cost.shape
    return _optimal_on_host(cost.mT, cost.new_empty(batch, rows), [rows] * batch)


def limited_on_host(cost: Tensor, limit: float) -> Tensor:
    """Each row's column, as trackers that use SciPy find it."""
    row_to_col = _rows_on_host(cost.clamp(max=limit))
    paid = cost.gather(2, row_to_col.clamp(min=0)[..., None])[..., 0]
    return row_to_col.where(paid < limit, -1)


def _rows_on_device(cost: Tensor) -> Tensor:
    from torch_linear_assignment import batch_linear_assignment

    return batch_linear_assignment(cost)


def _rows_by_kernel(cost: Tensor) -> Tensor:
    """What `batch_linear_assignment` does with a tensor on a GPU, without its checks."""
    from torch_linear_assignment._triton import _solve

    is_tall = cost.shape[1] > cost.shape[2]
    of_agents, of_tasks = _solve((cost.mT if is_tall else cost).contiguous(), "off")
    return (of_tasks if is_tall else of_agents).long()


UNMASKED = (
    replace(OPTIMAL[0], run=_rows_on_host),
    replace(
        OPTIMAL[1], run=_rows_on_device, prepare=lambda cost: (cost,), emulated=_rows_by_kernel
    ),
)
"""These take costs alone, and give each row's column."""
