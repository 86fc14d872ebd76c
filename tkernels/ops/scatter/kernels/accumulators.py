"""Values to and from the type that they are reduced in.

Integers of 8 or 16 bits have no atomics, and half-precision sums would round at every step, so both
widen. For max and min a value becomes a *sort key*, a signed integer that sorts as it does:

    -inf < ... < -0.0 < +0.0 < ... < +inf, and NaN beyond whichever end wins

The far end is then free to mean "nothing yet", except for integers as wide as their key.
"""

import triton
import triton.language as tl

from tkernels.runtime.kernels import convert, exact_divide


@triton.jit
def _mirror_negatives(bits: tl.tensor) -> tl.tensor:
    """Sign and magnitude to two's complement order, and back: it is its own inverse."""
    SIGN: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return bits ^ ((bits >> SIGN) & (2**SIGN - 1))


@triton.jit
def encode(value: tl.tensor, REDUCE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    LAST: tl.constexpr = 2 ** (BITS - 1) - 1
    if value.dtype.is_floating() and DTYPE.is_int():
        value = convert(value, tl.float64 if DTYPE == tl.int64 else tl.float32)
        key = _mirror_negatives(value.to(DTYPE, bitcast=True))
        encoded = tl.where(value != value, LAST if REDUCE == "max" else -LAST - 1, key)
    elif value.dtype.is_int_unsigned() and value.dtype.primitive_bitwidth == BITS:
        encoded = value.to(DTYPE, bitcast=True) ^ DTYPE.get_int_min_value()
    else:
        encoded = convert(value, DTYPE)
    return encoded


@triton.jit
def decode(encoded: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = encoded.dtype.primitive_bitwidth
    if encoded.dtype.is_int() and DTYPE.is_floating():
        FLOAT: tl.constexpr = tl.float64 if BITS == 64 else tl.float32
        encoded = _mirror_negatives(encoded).to(FLOAT, bitcast=True)
    elif DTYPE.is_int_unsigned() and DTYPE.primitive_bitwidth == BITS:
        encoded ^= encoded.dtype.get_int_min_value()
    return convert(encoded, DTYPE)


@triton.jit
def identity(REDUCE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The accumulator that has received nothing."""
    if REDUCE == "max":
        start = tl.full([], DTYPE.get_int_min_value(), DTYPE)
    elif REDUCE == "min":
        start = tl.full([], DTYPE.get_int_max_value(), DTYPE)
    else:
        start = tl.full([], 1 if REDUCE == "mul" else 0, DTYPE)
    return start


@triton.jit
def combine(total: tl.tensor, value: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    if REDUCE == "max":
        total = tl.maximum(total, value)
    elif REDUCE == "min":
        total = tl.minimum(total, value)
    elif REDUCE == "mul":
        total *= value
    else:
        total += value
    return total


@triton.jit
def _mean(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    count = tl.maximum(count, 1).to(total.dtype)
    if total.dtype.is_floating():
        mean = exact_divide(total, tl.broadcast_to(count, total.shape))
    else:
        mean = total // count  # towards zero, and so one too high below it
        mean -= ((total < 0) & (mean * count != total)).to(total.dtype)
    return mean


@triton.jit
def finalize(
    total: tl.tensor, count: tl.tensor, REDUCE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The result for a slot whose accumulator has received `count` values."""
    if REDUCE == "mean":
        total = _mean(total, count)
    elif REDUCE == "max" or REDUCE == "min":
        total = tl.where(count > 0, total, encode(tl.full([], 0, DTYPE), REDUCE, total.dtype))
    return decode(total, DTYPE)
