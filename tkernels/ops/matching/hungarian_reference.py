"""Optimal assignment on the CPU: SciPy's solver, with masks, batches and forbidden pairs added."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.matching.reference import UNMATCHED

SCALE = 2.0**-32
"""Leaves room above the largest float64 for sums and for OUTWEIGHS. It is exact down to 1e-298."""

OUTWEIGHS = -(2.0**14)
"""Times a problem's largest finite cost, this stands in for the infinity on the good side.

Two totals of up to 4,096 finite costs differ by less. More would only take more of their digits.
"""


def linear_assignment(
    cost: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any, maximize: bool
) -> tuple[Tensor, ...]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    *batch, _, n_cols = cost.shape
    values = (cost if cost.itemsize > 2 else cost.float()).numpy(force=True)
    row_to_col = np.full(values.shape[:-1], UNMATCHED)
    problems: Any
    if offsets is None:
        problems = [(at, at) for at in itertools.product(*map(range, batch))]
    else:
        batch = [len(offsets) - 1]
        problems = enumerate(itertools.starmap(slice, itertools.pairwise(offsets.tolist())))
    col_to_row = np.full((*batch, n_cols), UNMATCHED)
    col_scores = np.zeros(col_to_row.shape, values.dtype)
    real_rows, real_cols = _shaped(row_mask, row_to_col), _shaped(col_mask, col_to_row)

    for problem, its_rows in problems:
        matrix = whole = values[its_rows]
        if real_rows is not None:
            matrix = matrix.take(row_numbers := real_rows[its_rows].nonzero()[0], 0)
        if real_cols is not None:
            matrix = matrix[:, col_numbers := real_cols[problem].nonzero()[0]]
        if matrix.itemsize == 8:
            matrix = matrix * SCALE
        try:
            rows, cols = linear_sum_assignment(matrix, maximize)
        except ValueError:  # NaN, the infinity on the good side, or no complete matching
            rows, cols = _largest_matching(matrix.astype(np.float64) * (-1 if maximize else 1))
        rows = rows if real_rows is None else row_numbers[rows]
        cols = cols if real_cols is None else col_numbers[cols]
        row_to_col[its_rows][rows], col_to_row[problem][cols] = cols, rows
        col_scores[problem][cols] = whole[rows, cols]
    scores = torch.from_numpy(col_scores).to(cost.dtype)
    return torch.from_numpy(row_to_col), torch.from_numpy(col_to_row), scores


def _shaped(mask: Tensor | None, like: np.ndarray) -> Any:
    return None if mask is None else mask.expand(like.shape).numpy()


def _largest_matching(cost: np.ndarray) -> tuple[np.ndarray, ...]:
    """The cheapest among the largest: each row that must go unmatched gets a column of zeros."""
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import csgraph, csr_matrix

    n_rows, n_cols = cost.shape
    if n_rows > n_cols:
        return _largest_matching(cost.T)[::-1]
    allowed = cost < math.inf
    largest = np.abs(cost).max(where=np.isfinite(cost), initial=0) or 1
    cost = np.where(allowed, cost.clip(min=OUTWEIGHS * largest), math.inf)
    unmatched = (csgraph.maximum_bipartite_matching(csr_matrix(allowed), "column") < 0).sum()
    rows, cols = linear_sum_assignment(np.pad(cost, ((0, 0), (0, unmatched))))
    return rows[cols < n_cols], cols[cols < n_cols]
