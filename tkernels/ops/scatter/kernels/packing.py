"""A value and its position in one int64, so that an atomic min finds the first extreme value.

    63                           32 31                     1      0
    | key, inverted for a maximum  |        position        | is -0.0 |

The zeros share a key, because they tie; the last bit restores the winner's sign. The low half is
the *tag*. A 64-bit key leaves no room for it, so tags then compete in a second pass.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.accumulators import decode, encode


@triton.jit
def tag(position: tl.tensor, value: tl.tensor) -> tl.tensor:
    tagged = position.to(tl.int64) * 2 + tl.zeros(value.shape, tl.int64)
    if value.dtype.is_floating():
        bits = value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)
        tagged += (bits == bits.dtype.get_int_min_value()).to(tl.int64)
    return tagged


@triton.jit
def pack(position: tl.tensor, value: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    key = encode(value + 0.0 if value.dtype.is_floating() else value, REDUCE, tl.int32)
    return (~key if REDUCE == "max" else key).to(tl.int64) << 32 | tag(position, value)


@triton.jit
def key_of(packed: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    key = (packed >> 32).to(tl.int32)
    return ~key if REDUCE == "max" else key


@triton.jit
def unpack(key: tl.tensor, packed: tl.tensor, length: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The value and its position; 0 and `length` if `packed` is still an atomic min's identity."""
    position = tl.minimum((packed >> 1) & (2**31 - 1), length)
    zero = tl.full([], 0, DTYPE)
    if DTYPE.is_floating():
        # The key of -0.0 is -1, and that of +0.0 is 0.
        key = tl.where((key == 0) | (key == -1), -(packed & 1).to(key.dtype), key)
    return tl.where(position < length, decode(key, DTYPE), zero), position
