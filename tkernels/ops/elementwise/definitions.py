"""Every elementwise operator, and the dtypes that a call to it works in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.elementwise import division
from tkernels.runtime import dtypes

Number = bool | int | float

NUMBERS = (*dtypes.INTEGERS, *dtypes.FLOATS)
ALL = (torch.bool, *NUMBERS)
BITS = (torch.bool, *dtypes.INTEGERS)

COMPARISONS = ("eq", "ne", "gt", "ge", "lt", "le")
PREDICATES = (*COMPARISONS, "logical_and", "logical_or", "logical_xor")

FIXED_POWERS = {f"pow_{exponent}": exponent for exponent in (2, 3, 0.5, -0.5, -1, -2)}
"""Scalar exponents for which torch multiplies or takes a root, and so do we."""


class Definition(NamedTuple):
    """An operator. `kernels/functions.py` has its device function under the same name."""

    in_torch: Callable[..., Tensor]  # on operands of one dtype that is neither half type
    promotes_to: tuple[torch.dtype, ...] = ALL  # the dtypes that promotion may end in
    floating: bool = False  # integers become the default float dtype
    public: str | None = None  # the function that users call, if it has another name


def _power(exponent: float) -> Definition:
    return Definition(lambda a, b: torch.pow(a, exponent), NUMBERS, public="pow")


OPERATORS = {
    "add": Definition(torch.add),
    "sub": Definition(torch.sub, NUMBERS),
    "mul": Definition(torch.mul),
    "div": Definition(division.div, floating=True),
    "div_trunc": Definition(division.div_trunc, NUMBERS, public="div"),
    "floor_divide": Definition(division.floor_divide, NUMBERS),
    "remainder": Definition(division.remainder, NUMBERS),
    "fmod": Definition(division.fmod, NUMBERS),
    "pow": Definition(torch.pow, NUMBERS),
    **{name: _power(exponent) for name, exponent in FIXED_POWERS.items()},
    "atan2": Definition(torch.atan2, floating=True),
    "minimum": Definition(torch.minimum),
    "maximum": Definition(torch.maximum),
    "squared_difference": Definition(lambda a, b: (a - b) * (a - b), NUMBERS),
    "bitwise_and": Definition(torch.bitwise_and, BITS),
    "bitwise_or": Definition(torch.bitwise_or, BITS),
    "bitwise_xor": Definition(torch.bitwise_xor, BITS),
    "bitwise_left_shift": Definition(torch.bitwise_left_shift, dtypes.INTEGERS),
    "bitwise_right_shift": Definition(torch.bitwise_right_shift, dtypes.INTEGERS),
    **{name: Definition(getattr(torch, name)) for name in PREDICATES},
}


OperandKinds = tuple[Any, int, Any, int, torch.dtype]
"""What promotion sees: each operand's dtype and priority, then torch's default dtype.

A tensor with axes has priority 2, a 0-d tensor 1, and a number 0, with its type for a dtype.
"""


def operands(a: Tensor | None, b: Tensor | None, number: Number | None) -> OperandKinds:
    """An operand that is None stands for `number`."""
    a_dtype, a_priority = (type(number), 0) if a is None else (a.dtype, 2 if a.ndim else 1)
    b_dtype, b_priority = (type(number), 0) if b is None else (b.dtype, 2 if b.ndim else 1)
    return a_dtype, a_priority, b_dtype, b_priority, torch.get_default_dtype()


def dtype_of(kind: Any, default: torch.dtype) -> torch.dtype:
    """The dtype of an operand, given its dtype or, for a Python number, its type."""
    if isinstance(kind, torch.dtype):
        return kind
    if kind is float or kind is torch.SymFloat:
        return default
    return torch.bool if kind is bool or kind is torch.SymBool else torch.int64


class Types(NamedTuple):
    """Each operand is cast to its own entry, then to `math`; the value is rounded to `result`."""

    a: torch.dtype
    b: torch.dtype
    common: torch.dtype
    math: torch.dtype
    result: torch.dtype


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def promote(op: str, operands: OperandKinds) -> Types:
    """The dtypes of a call.

    As in torch, the operand of lower priority counts only if its category is higher: bool, then
    integer, then float.
    """
    a_kind, a_priority, b_kind, b_priority, default = operands
    a, b = dtype_of(a_kind, default), dtype_of(b_kind, default)
    if a_priority == b_priority:
        common = torch.promote_types(a, b)
    else:
        low, high = (a, b) if a_priority < b_priority else (b, a)
        common = low if _category(low) > _category(high) else high
    if OPERATORS[op].floating and not common.is_floating_point:
        common = default
    math = torch.float32 if common in dtypes.HALVES else common
    if op in PREDICATES:
        return Types(common, common, common, math, torch.bool)
    # Arithmetic rounds once, so a scalar is not first rounded to a half type.
    return Types(
        common if a_priority == 2 else math,
        common if b_priority == 2 else math,
        common,
        math,
        common,
    )
