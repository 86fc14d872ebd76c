"""Optimal assignment on the CPU: SciPy's solver, with masks, batches and forbidden pairs added."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from tkernels.ops.matching.groups import Matrices
from tkernels.ops.matching.host_problems import UNMATCHED, HostBatch, as_array, as_results, rounded
from tkernels.runtime.groups import grouped

SCALE = 2.0**-32
"""Costs are multiplied by this, so that sums and OUTWEIGHS cannot overflow float64.

The product is exact for costs down to 1e-298.
"""

OUTWEIGHS = -(2.0**14)
"""Times a problem's largest finite cost, this stands in for the infinity on the good side.

Two totals of up to 8,192 finite costs differ by less than that. A larger factor would only round
away more digits of the finite costs.
"""


@grouped
def linear_assignment(
    matrices: Matrices, maximize: bool, limit: float | None
) -> tuple[Tensor, ...]:
    """A limit caps every cost. The pairs that end up paying the cap are then dropped."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    cost, offsets, row_mask, col_mask = matrices
    values, batch = as_array(cost), HostBatch(cost.shape, offsets, row_mask, col_mask)
    row_to_col, col_to_row = batch.by_row(UNMATCHED), batch.by_col(UNMATCHED)
    col_scores = batch.by_col(0, values.dtype)
    (bound,) = rounded(values.dtype, limit or 0)
    sign = -1 if maximize else 1
    for problem in batch:
        matrix = problem.real(whole := values[problem.by_row])
        if limit is not None:
            matrix = sign * _capped(sign * matrix, sign * bound)
        if matrix.itemsize == 8:
            matrix = matrix * SCALE
        try:
            rows, cols = linear_sum_assignment(matrix, maximize)
        except ValueError:  # NaN, the infinity on the good side, or no complete matching
            rows, cols = _largest_matching(matrix.astype(np.float64) * sign)
        rows, cols = problem.rows[rows], problem.cols[cols]
        if limit is not None:
            pays = sign * whole[rows, cols] < sign * bound
            rows, cols = rows[pays], cols[pays]
        row_to_col[problem.by_row][rows], col_to_row[problem.by_col][cols] = cols, rows
        col_scores[problem.by_col][cols] = whole[rows, cols]
    return as_results((row_to_col, col_to_row), col_scores, cost.dtype)


def _capped(cost: np.ndarray, limit: Any) -> np.ndarray:
    """The costs, capped at the limit.

    A limit that dwarfs the costs below it is lowered first, which keeps their digits and changes no
    optimum.
    """
    largest = np.abs(cost).max(where=(cost < limit) & (cost > -math.inf), initial=0) or 1
    return np.fmin(cost, min(float(limit), -OUTWEIGHS * float(largest)))


def _largest_matching(cost: np.ndarray) -> tuple[np.ndarray, ...]:
    """The cheapest among the matchings with the most pairs.

    A column of zeros is added for each row that must go unmatched.
    """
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
