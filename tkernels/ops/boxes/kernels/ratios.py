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
def are_moderate(numbers: tl.tuple) -> tl.tensor:
    """Whether each of these float32 coordinates is 0, or of a magnitude from 2^-18 to 2^18.

    Such coordinates are multiples of 2^-41, so their areas are multiples of 2^-82, and below 2^41.
    No step of `moderate_share` on those areas can then overflow, or lose a bit to underflow.
    """
    largest, least = tl.abs(numbers[0]), _magnitude_key(numbers[0])
    for i in tl.static_range(1, len(numbers)):
        largest, least = (
            maximum(largest, tl.abs(numbers[i])),
            tl.minimum(least, _magnitude_key(numbers[i])),
        )
    return (largest <= 2.0**18) & (least >= _magnitude_key(tl.full([], 2.0**-18, tl.float32)))


@triton.jit
def _magnitude_key(x: tl.tensor) -> tl.tensor:
    """An integer that orders magnitudes, except that 0 wraps round to the top."""
    return (x.to(tl.uint32, bitcast=True) << 1) - 1


@triton.jit
def moderate_share(part: tl.tensor, whole: tl.tensor) -> tl.tensor:
    """`share` without a branch, on an NVIDIA GPU, for areas from moderate coordinates. `whole` > 0.

    These are the six instructions of the assembler's own correctly rounded division. The assembler
    follows them with a check of the operands' range and a branch, which keeps one division from
    overlapping the next. `are_moderate` replaces that check.

    An error of one ulp in the first reciprocal is not enough for a proof. The quotient is correctly
    rounded if the refined reciprocal is, and on NVIDIA GPUs it is: the same three instructions are
    what `rcp.rn.f32` compiles to. `tests/ops/boxes/test_division.py` holds both facts.
    """
    inverse = tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [whole], tl.float32, is_pure=True, pack=1
    )
    inverse = tl.fma(inverse, tl.fma(-whole, inverse, 1.0), inverse)
    quotient = tl.fma(part, inverse, 0.0)
    return tl.fma(inverse, tl.fma(-whole, quotient, part), quotient)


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
