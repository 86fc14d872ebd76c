"""Comparing a result with the expected one, for tuning, `tkernels check` and the benchmarks."""

import torch
from torch import Tensor

SUM_TOLERANCE = 1e-4
"""How far float32 sums may differ when added in another order, as a share of the largest."""


def largest(values: Tensor) -> float:
    """The largest finite magnitude. Terms may cancel, so an error scales with this."""
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def mismatches(actual: Tensor, expected: Tensor, rtol: float = 0, atol: float = 0) -> int:
    """How many values differ. Only floats have a tolerance, and NaN equals NaN."""
    if not actual.is_floating_point():
        return int((actual != expected).count_nonzero())
    close = torch.isclose(actual, expected.to(actual.dtype), rtol, atol, equal_nan=True)
    return actual.numel() - int(close.count_nonzero())
