"""Quotients that stay finite, and a clamp that keeps NaN."""

import triton
import triton.language as tl

from tkernels.ops.boxes.ratios import NEGLIGIBLE
from tkernels.runtime.kernels import exact_divide, maximum, minimum

NEGLIGIBLE_32, NEGLIGIBLE_64 = map(tl.constexpr, NEGLIGIBLE.values())


@triton.jit
def share(part: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """part / whole, where `whole` is 0 only if `part` is, and 0 / 0 is 0.

    Exact division calls a slow routine for unusual operands, and most boxes do not overlap at all,
    so a zero is kept away from it.
    """
    nothing = part == 0
    return tl.where(nothing, 0.0, exact_divide(tl.where(nothing, 1.0, part), whole))


@triton.jit
def ratio(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a / b, or 0 where b is 0."""
    return share(tl.where(b == 0, 0.0, a), b)


@triton.jit
def inverse_of(x: tl.tensor) -> tl.tensor:
    """1 / x, or 0 if `x` is negligible."""
    least = tl.full([], NEGLIGIBLE_64 if x.dtype == tl.float64 else NEGLIGIBLE_32, x.dtype)
    return share(tl.where(tl.abs(x) <= least, 0, tl.zeros_like(x) + 1), x)


@triton.jit
def between(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return minimum(maximum(x, low), high)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
