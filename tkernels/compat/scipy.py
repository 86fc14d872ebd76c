"""SciPy's optimal assignment."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tkernels
from tkernels.ops.matching.checks import MAX_SIDE
from tkernels.ops.matching.hungarian_reference import linear_assignment as on_host
from tkernels.runtime import checks, dtypes

_NUMBERS = (torch.bool, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED, *dtypes.FLOATS)


def linear_sum_assignment(cost: Any, maximize: bool = False) -> tuple[Any, Any]:
    """The matched rows of `[R, C]`, in rising order, and their columns. It waits for the GPU.

    A tensor gives int64 tensors on its device; an array or nested lists give arrays. As in SciPy,
    NaN, the infinity on the good side and a matrix with no complete matching are a `ValueError`.

    >>> tkernels.compat.scipy.linear_sum_assignment(torch.tensor([[4, 1], [9, 9], [2, 1]]))
    (tensor([0, 2]), tensor([1, 0]))
    """
    fn = "scipy.linear_sum_assignment"
    if not isinstance(cost, Tensor):
        array = np.asarray(cost)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{fn}: cost must hold real numbers, got dtype {array.dtype}")
        rows, cols = linear_sum_assignment(torch.from_numpy(array.astype(np.float64)), maximize)
        return rows.numpy(), cols.numpy()
    checks.tensor(fn, "cost", cost, _NUMBERS)
    checks.rank(fn, "cost", cost, 2, "[R, C]")
    cost = cost if cost.is_floating_point() else cost.double()
    if max(cost.shape) <= MAX_SIDE:
        row_to_col = tkernels.linear_assignment(cost, maximize).row_to_col
    else:
        row_to_col = on_host(cost.cpu(), None, None, None, maximize, None)[0].to(cost.device)
    best = math.inf if maximize else -math.inf
    if (cost.isnan() | (cost == best)).any():
        raise ValueError(f"{fn}: matrix contains invalid numeric entries, NaN or {best}")
    (rows,) = (row_to_col >= 0).nonzero(as_tuple=True)
    if len(rows) < min(cost.shape):
        raise ValueError(
            f"{fn}: cost matrix is infeasible: {min(cost.shape)} pairs are needed, and its finite "
            f"entries allow {len(rows)}"
        )
    return rows, row_to_col[rows]
