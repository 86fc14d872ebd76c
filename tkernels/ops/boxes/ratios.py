"""Quotients that stay finite, in torch. `kernels/ratios.py` has the same for kernels."""

import math

import torch
from torch import Tensor

NEGLIGIBLE = {torch.float32: 2.0**-103, torch.float64: 2.0**-970}
"""No gradient passes through a smaller denominator, whose inverse would soon overflow."""


def share(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole, or 0 where `part` is. A sum is the fastest way to look for a NaN."""
    quotient = part / whole
    return quotient.masked_fill_(part == 0, 0) if math.isnan(quotient.sum()) else quotient


def ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or 0 where b is 0."""
    quotient = a / b
    if math.isfinite(quotient.sum()):
        return quotient
    return quotient.masked_fill_((a == 0) | (b == 0), 0)


def inverse_of(x: Tensor) -> Tensor:
    return x.reciprocal().masked_fill_(x.abs() <= NEGLIGIBLE[x.dtype], 0)
