"""One device function for each of `definitions.OPERATORS`.

Operands come in one dtype, never a half type, and bool as int8. Where a function is more than an
operator, it is because Triton's arithmetic is not torch's.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.elementwise.quantization import Rescale
from tkernels.runtime import kernels
from tkernels.runtime.kernels import exact_divide


@triton.jit
def add(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def sub(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a - b


@triton.jit
def add_scaled(
    a: tl.tensor, b: tl.tensor, alpha: tl.tensor, SIGN: tl.constexpr, COMMON: tl.constexpr
) -> tl.tensor:
    """`add` and `sub` with `alpha=`. For floats the product is not rounded, as in torch."""
    if COMMON == tl.int1:
        alpha = alpha != 0
    if a.dtype.is_floating():
        result = tl.fma(b, tl.broadcast_to(alpha.to(a.dtype) * SIGN, b.shape), a)
    else:
        result = a + b * (alpha.to(tl.int64) * SIGN).to(a.dtype)
    return result


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return exact_divide(a, b)


@triton.jit
def _integer_division(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Quotient towards zero and remainder. The hardware leaves 0 and -1 as divisors undefined."""
    special = b == 0
    if b.dtype.is_int_signed():
        special |= b == -1
    quotient = tl.where(special, a * b, a // tl.where(special, 1, b))
    return quotient, tl.where(special, 0, a - quotient * b)


@triton.jit
def _crosses_zero(rest: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Whether a remainder has the other sign than its divisor, so that flooring differs."""
    return (rest != 0) & ((rest < 0) != (b < 0))


@triton.jit
def div_trunc(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        quotient = libdevice.trunc(exact_divide(a, b))
    else:
        quotient, _ = _integer_division(a, b)
    return quotient


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        # Python's method: flooring a / b is one too high when the division rounds up.
        ratio, rest = exact_divide(a, b), libdevice.fmod(a, b)
        near = exact_divide(a - rest, b) - _crosses_zero(rest, b).to(a.dtype)
        whole = tl.floor(near)
        whole += (near - whole > 0.5).to(a.dtype)
        quotient = tl.where(
            b == 0, ratio, tl.where(near == 0, libdevice.copysign(near, ratio), whole)
        )
    else:
        quotient, rest = _integer_division(a, b)
        quotient -= _crosses_zero(rest, b).to(a.dtype)
    return quotient


@triton.jit
def fmod(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        rest = libdevice.fmod(a, b)  # `%` rounds the quotient, and is not exact
    else:
        _, rest = _integer_division(a, b)
    return rest


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    rest = fmod(a, b)
    return tl.where(_crosses_zero(rest, b), rest + b, rest)


@triton.jit
def pow(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        power = libdevice.pow(a, b)
    else:
        # By squaring. A negative exponent leaves 0, but for 1 and -1, where its parity decides.
        power, base = tl.zeros_like(a) + 1, a
        bits = tl.where(b < 0, b & 1, b)
        while tl.max(bits) > 0:
            power = tl.where((bits & 1) != 0, power * base, power)
            base *= base
            bits >>= 1
        if a.dtype.is_int_signed():
            power = tl.where((b < 0) & (a != 1) & (a != -1), 0, power)
    return power


@triton.jit
def fixed_power(a: tl.tensor, b: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    if EXPONENT == 3:
        power = a * a * a
    elif EXPONENT * EXPONENT == 4:
        power = a * a
    elif EXPONENT == -1:
        power = a
    elif a.dtype == tl.float32:
        power = tl.sqrt_rn(a)
    else:
        power = tl.sqrt(a)
    if EXPONENT < 0:
        power = exact_divide(tl.zeros_like(a) + 1, power)
    return power


@triton.jit
def atan2(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return libdevice.atan2(a, b)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return kernels.minimum(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return kernels.maximum(a, b)


@triton.jit
def squared_difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a - b) * (a - b)


@triton.jit
def bitwise_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a & b


@triton.jit
def bitwise_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def bitwise_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@triton.jit
def _shift_count(b: tl.tensor) -> tl.tuple:
    """A shift count within the width, as the hardware needs, and whether `b` was within it."""
    LAST: tl.constexpr = b.dtype.primitive_bitwidth - 1
    fits = (b & LAST) == b
    return tl.where(fits, b, LAST), fits


@triton.jit
def bitwise_left_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    count, fits = _shift_count(b)
    if a.dtype == tl.int64:
        # LLVM turns the shorter form below into PTX's clamping shift, whose count is 32 bits
        # wide, so that a count of 2^32 would shift by 0.
        shifted = tl.where(fits, a, 0) << count
    else:
        shifted = tl.where(fits, a << count, 0)
    return shifted


@triton.jit
def bitwise_right_shift(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    count, fits = _shift_count(b)
    return tl.where(fits | (a < 0), a >> count, 0)


@triton.jit
def eq(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a == b


@triton.jit
def ne(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a != b


@triton.jit
def gt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a > b


@triton.jit
def ge(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a >= b


@triton.jit
def lt(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a < b


@triton.jit
def le(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a <= b


@triton.jit
def logical_and(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) & (b != 0)


@triton.jit
def logical_or(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) | (b != 0)


@triton.jit
def logical_xor(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return (a != 0) ^ (b != 0)


@triton.jit
def _rescale(code: tl.tensor, by: Rescale) -> tl.tensor:
    """Two roundings, as the runtimes make them: halves up, then halves away from zero.

    The product's upper word is the first quotient with a bit to spare, so one addend and one shift
    make both. Taken as unsigned, a negative factor leaves that word too high by the multiplier.
    """
    scaled = (code << 10) + by.zero_point * -1024
    upper = tl.umulhi(scaled.to(tl.uint32), tl.cast(by.multiplier, tl.uint32)).to(tl.int32)
    shift = tl.minimum(by.shift, 29)  # any larger shift gives 0 too
    halves = (1 << shift) | 1
    if_negative = halves - by.multiplier - 2 * tl.minimum(shift, 1)
    return (upper + tl.where(scaled < 0, if_negative, halves)) >> (shift + 1)


@triton.jit
def quantized(
    a: tl.tensor, b: tl.tensor, a_by: Rescale, b_by: Rescale, COMPARE: tl.constexpr
) -> tl.tensor:
    return COMPARE(_rescale(a, a_by), _rescale(b, b_by))


OPERATORS = {
    function.__name__: function
    for function in (
        add, sub, mul, div, div_trunc, floor_divide, fmod, remainder, pow, atan2, minimum, maximum,
        squared_difference, bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift,
        bitwise_right_shift, eq, ne, gt, ge, lt, le, logical_and, logical_or, logical_xor,
    )
}  # fmt: skip
