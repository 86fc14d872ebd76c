"""The elementwise operators.

Each follows the torch function of its name: broadcasting, type promotion, result layout and
gradients. Either operand may be a Python number. float16 and bfloat16 are computed in float32 and
rounded once. `out=` may be strided, or an operand itself; an empty one is resized.
"""

import numbers

import torch
from torch import Tensor

from tkernels.ops.elementwise import checks, quantization, reference
from tkernels.ops.elementwise.definitions import FIXED_POWERS, Number
from tkernels.ops.elementwise.operators import QUANTIZED, apply, as_number
from tkernels.runtime import checks as shared_checks

Value = Tensor | Number

_DIVISIONS = {None: "div", "trunc": "div_trunc", "floor": "floor_divide"}


def add(a: Value, b: Value, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`a + alpha * b`. Integers wrap, and bool is `or`.

    >>> tkernels.add(torch.tensor([[1], [2]]), torch.tensor([10, 20]))
    tensor([[11, 21],
            [12, 22]])
    """
    return apply("add", a, b, out, alpha=alpha)


def sub(a: Value, b: Value, *, alpha: Number = 1, out: Tensor | None = None) -> Tensor:
    """`a - alpha * b`. Integers wrap, and bool is refused.

    >>> tkernels.sub(10, torch.tensor([1, 2]), alpha=2)
    tensor([8, 6])
    """
    return apply("sub", a, b, out, alpha=alpha)


def div(
    a: Value, b: Value, *, rounding_mode: str | None = None, out: Tensor | None = None
) -> Tensor:
    """`a / b`, correctly rounded; or rounded to a whole number by "trunc" or "floor".

    With a rounding mode integers stay integers, and a divisor of 0 gives 0.

    >>> tkernels.div(torch.tensor([-7, 7]), 2)
    tensor([-3.5000,  3.5000])
    >>> tkernels.div(torch.tensor([-7, 7]), 2, rounding_mode="trunc")
    tensor([-3,  3])
    """
    shared_checks.option("div", "rounding_mode", rounding_mode, _DIVISIONS)
    return apply(_DIVISIONS[rounding_mode], a, b, out)


def pow(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a ** b`. Among integers a negative power is 0, unless the base is 1 or -1.

    >>> tkernels.pow(torch.tensor([2, 3]), 3)
    tensor([ 8, 27])
    """
    b = b if isinstance(b, Tensor) else as_number("pow", "b", b)
    if type(b) is bool and isinstance(a, Tensor) and a.dtype == torch.bool:
        return apply("maximum", a, not b, out)
    op = "pow"
    if isinstance(a, Tensor) and type(b) in (int, float):
        floating = isinstance(b, float) or a.is_floating_point()
        op = next((name for name, e in FIXED_POWERS.items() if b == e and (floating or e > 0)), op)
    return apply(op, a, b, out)


def mul(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a * b`. Integers wrap, and bool is `and`.

    >>> tkernels.mul(torch.tensor([1.5, 2.0]), 2)
    tensor([3., 4.])
    """
    return apply("mul", a, b, out)


def floor_divide(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """Python's `a // b`. An integer divisor of 0 gives 0, and the lowest integer over -1 wraps.

    >>> tkernels.floor_divide(torch.tensor([-7, 7, 7]), torch.tensor([2, -2, 0]))
    tensor([-4, -4,  0])
    """
    return apply("floor_divide", a, b, out)


def remainder(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """Python's `a % b`, with the sign of `b`. An integer divisor of 0 gives 0.

    >>> tkernels.remainder(torch.tensor([-7, 7]), torch.tensor([2, -2]))
    tensor([ 1, -1])
    """
    return apply("remainder", a, b, out)


def fmod(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """C's exact remainder, with the sign of `a`. An integer divisor of 0 gives 0.

    >>> tkernels.fmod(torch.tensor([-7, 7]), torch.tensor([2, -2]))
    tensor([-1,  1])
    """
    return apply("fmod", a, b, out)


def atan2(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """The angle of the point with y = `a` and x = `b`.

    >>> tkernels.atan2(torch.tensor([1.0, 0.0]), -1)
    tensor([2.3562, 3.1416])
    """
    return apply("atan2", a, b, out)


def minimum(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """The smaller value, or NaN if either is.

    >>> tkernels.minimum(torch.tensor([1.0, 5.0, torch.nan]), 2)
    tensor([1., 2., nan])
    """
    return apply("minimum", a, b, out)


def maximum(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """The larger value, or NaN if either is.

    >>> tkernels.maximum(torch.tensor([1.0, 5.0, torch.nan]), 2)
    tensor([2., 5., nan])
    """
    return apply("maximum", a, b, out)


def squared_difference(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`(a - b) ** 2`.

    >>> tkernels.squared_difference(torch.tensor([1, 5]), 2)
    tensor([1, 9])
    """
    return apply("squared_difference", a, b, out)


def bitwise_and(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a & b`, for integers and bool.

    >>> tkernels.bitwise_and(torch.tensor([12, 5]), 6)
    tensor([4, 4])
    """
    return apply("bitwise_and", a, b, out)


def bitwise_or(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a | b`, for integers and bool.

    >>> tkernels.bitwise_or(torch.tensor([12, 5]), 6)
    tensor([14,  7])
    """
    return apply("bitwise_or", a, b, out)


def bitwise_xor(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a ^ b`, for integers and bool.

    >>> tkernels.bitwise_xor(torch.tensor([12, 5]), 6)
    tensor([10,  3])
    """
    return apply("bitwise_xor", a, b, out)


def bitwise_left_shift(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a << b`. A count that is negative or beyond the width gives 0.

    >>> tkernels.bitwise_left_shift(1, torch.tensor([3, 64]))
    tensor([8, 0])
    """
    return apply("bitwise_left_shift", a, b, out)


def bitwise_right_shift(a: Value, b: Value, *, out: Tensor | None = None) -> Tensor:
    """`a >> b`. A count that is negative or beyond the width leaves the sign: 0 or -1.

    >>> tkernels.bitwise_right_shift(-8, torch.tensor([2, 64]))
    tensor([-2, -1])
    """
    return apply("bitwise_right_shift", a, b, out)


def eq(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a == b`.

    >>> tkernels.eq(torch.tensor([1, 2, 3]), 2)
    tensor([False,  True, False])
    """
    return apply("eq", a, b, out, out_dtype or torch.bool)


def ne(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a != b`, the only comparison that holds for NaN.

    >>> tkernels.ne(torch.tensor([1, 2, 3]), 2)
    tensor([ True, False,  True])
    """
    return apply("ne", a, b, out, out_dtype or torch.bool)


def gt(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a > b`.

    >>> tkernels.gt(torch.tensor([1, 2, 3]), 2)
    tensor([False, False,  True])
    """
    return apply("gt", a, b, out, out_dtype or torch.bool)


def ge(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a >= b`.

    >>> tkernels.ge(torch.tensor([1, 2, 3]), 2)
    tensor([False,  True,  True])
    """
    return apply("ge", a, b, out, out_dtype or torch.bool)


def lt(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a < b`.

    >>> tkernels.lt(torch.tensor([1, 2, 3]), 2)
    tensor([ True, False, False])
    """
    return apply("lt", a, b, out, out_dtype or torch.bool)


def le(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """`a <= b`.

    >>> tkernels.le(torch.tensor([1, 2, 3]), 2)
    tensor([ True,  True, False])
    """
    return apply("le", a, b, out, out_dtype or torch.bool)


def logical_and(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """Whether both are non-zero.

    >>> tkernels.logical_and(torch.tensor([0, 0, 3]), torch.tensor([0, 1, 1]))
    tensor([False, False,  True])
    """
    return apply("logical_and", a, b, out, out_dtype or torch.bool)


def logical_or(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """Whether either is non-zero.

    >>> tkernels.logical_or(torch.tensor([0, 0, 3]), torch.tensor([0, 1, 1]))
    tensor([False,  True,  True])
    """
    return apply("logical_or", a, b, out, out_dtype or torch.bool)


def logical_xor(
    a: Value, b: Value, *, out: Tensor | None = None, out_dtype: torch.dtype = torch.bool
) -> Tensor:
    """Whether exactly one is non-zero.

    >>> tkernels.logical_xor(torch.tensor([0, 0, 3]), torch.tensor([0, 1, 1]))
    tensor([False,  True, False])
    """
    return apply("logical_xor", a, b, out, out_dtype or torch.bool)


def quantized_compare(
    a: Tensor,
    b: Tensor,
    op: str,
    a_scale: float,
    a_zero_point: int,
    b_scale: float,
    b_zero_point: int,
    *,
    rescale: str = "onert",
    out_dtype: torch.dtype = torch.bool,
) -> Tensor:
    """Compare uint8 or int8 codes by the values `(code - zero_point) * scale` that they stand for.

    The arithmetic is an inference runtime's fixed-point rule, bit for bit, so values closer than
    its unit may compare equal. The unit is `max(a_scale, b_scale) / 128` for "onert", and 1/256
    for "litert", which needs scales below 1.

    Args:
        op: "eq", "ne", "gt", "ge", "lt" or "le".

    >>> a, b = torch.tensor([[10, 20], [30, 20]], dtype=torch.uint8)
    >>> tkernels.quantized_compare(a, b, "eq", 0.5, 0, 0.25, 10)
    tensor([ True, False])
    """
    fn = "quantized_compare"
    shared_checks.option(fn, "rescale", rescale, quantization.RULES)
    a_by, b_by = quantization.multipliers(
        shared_checks.real(fn, "a_scale", a_scale),
        shared_checks.real(fn, "b_scale", b_scale),
        rescale,
    )
    a_zero, b_zero = _zero_point("a", a, a_zero_point), _zero_point("b", b, b_zero_point)
    args = (a, b, a_zero, *a_by, b_zero, *b_by, op, out_dtype)
    if torch.compiler.is_compiling():
        checks.quantized(*args)
        return reference.quantized(*args)
    return QUANTIZED(*args)


def _zero_point(name: str, codes: Tensor, value: int) -> int:
    fn = "quantized_compare"
    shared_checks.tensor(fn, name, codes, checks.CODE_DTYPES)
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{fn}: {name}_zero_point must be an integer, got {type(value).__name__}")
    lowest = 0 if codes.dtype == torch.uint8 else -128
    if not lowest <= value <= lowest + 255:
        raise ValueError(
            f"{fn}: {name}_zero_point must be from {lowest} to {lowest + 255}, got {value}"
        )
    return int(value)
