"""Values to and from the type that they are reduced in.

There are no atomics on 8 or 16 bits, and half-precision sums would round at every step, so those
widen. For max and min a float becomes an integer *key* that sorts as it does:

    -inf < ... < -0.0 < +0.0 < ... < +inf, and NaN beyond whichever end wins
"""

import triton
import triton.language as tl

from tkernels.runtime.device import convert


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Sign and magnitude to two's complement order, and back: it is its own inverse."""
    SIGN: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return bits ^ ((bits >> SIGN) & (2**SIGN - 1))


@triton.jit
def encode(value: tl.tensor, REDUCE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if value.dtype.is_floating() and DTYPE.is_int():
        LAST: tl.constexpr = 2 ** (DTYPE.primitive_bitwidth - 1) - 1
        value = convert(value, tl.float64 if DTYPE == tl.int64 else tl.float32)
        key = _mirror_negatives(value.to(DTYPE, bitcast=True))
        encoded = tl.where(value != value, LAST if REDUCE == "max" else -LAST - 1, key)
    else:
        encoded = convert(value, DTYPE)
    return encoded


@triton.jit
def decode(encoded: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if encoded.dtype.is_int() and DTYPE.is_floating():
        FLOAT: tl.constexpr = tl.float64 if encoded.dtype == tl.int64 else tl.float32
        encoded = _mirror_negatives(encoded).to(FLOAT, bitcast=True)
    return convert(encoded, DTYPE)
