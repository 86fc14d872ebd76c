"""Every elementwise operator, one row each, and the dtypes that a call to it works in."""

from collections.abc import Callable
from typing import NamedTuple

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


class Row(NamedTuple):
    """An operator. `functions.py` has its device function under the same name."""

    definition: Callable[..., Tensor]  # on operands of one dtype that is neither half type
    promotes_to: tuple[torch.dtype, ...] = ALL  # what the operands may have in common
    floating: bool = False  # integers become the default float dtype
    public: str | None = None  # the function that users call, if it has another name


def _power(exponent: float) -> Row:
    return Row(lambda a, b: torch.pow(a, exponent), NUMBERS, public="pow")


TABLE = {
    "add": Row(torch.add),
    "sub": Row(torch.sub, NUMBERS),
    "mul": Row(torch.mul),
    "div": Row(torch.div, floating=True),
    "div_trunc": Row(division.div_trunc, NUMBERS, public="div"),
    "floor_divide": Row(division.floor_divide, NUMBERS),
    "remainder": Row(division.remainder, NUMBERS),
    "fmod": Row(division.fmod, NUMBERS),
    "pow": Row(torch.pow, NUMBERS),
    **{name: _power(exponent) for name, exponent in FIXED_POWERS.items()},
    "atan2": Row(torch.atan2, floating=True),
    "minimum": Row(torch.minimum),
    "maximum": Row(torch.maximum),
    "squared_difference": Row(lambda a, b: (a - b) * (a - b), NUMBERS),
    "bitwise_and": Row(torch.bitwise_and, BITS),
    "bitwise_or": Row(torch.bitwise_or, BITS),
    "bitwise_xor": Row(torch.bitwise_xor, BITS),
    "bitwise_left_shift": Row(torch.bitwise_left_shift, dtypes.INTEGERS),
    "bitwise_right_shift": Row(torch.bitwise_right_shift, dtypes.INTEGERS),
    **{name: Row(getattr(torch, name)) for name in PREDICATES},
}


class Typed(NamedTuple):
    """An operand as promotion sees it. A tensor with axes outranks a 0-d one, and that a number."""

    dtype: torch.dtype
    rank: int

    @classmethod
    def number(cls, floating: bool, boolean: bool) -> "Typed":
        integer = torch.bool if boolean else torch.int64
        return cls(torch.get_default_dtype() if floating else integer, 0)

    @classmethod
    def tensor(cls, dtype: torch.dtype, ndim: int) -> "Typed":
        return cls(dtype, 2 if ndim else 1)

    @classmethod
    def of(cls, x: Tensor | Number) -> "Typed":
        if isinstance(x, Tensor):
            return cls.tensor(x.dtype, x.dim())
        return cls.number(
            isinstance(x, float | torch.SymFloat), isinstance(x, bool | torch.SymBool)
        )


class Types(NamedTuple):
    """Each operand is cast to its own entry, then to `math`; the value is rounded to `result`."""

    a: torch.dtype
    b: torch.dtype
    common: torch.dtype
    math: torch.dtype
    result: torch.dtype


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def promote(op: str, a: Typed, b: Typed) -> Types:
    """torch's promotion: the lower rank has a say only if its kind of number is more general."""
    low, high = (a, b) if a.rank < b.rank else (b, a)
    if low.rank == high.rank:
        common = torch.promote_types(a.dtype, b.dtype)
    else:
        common = low.dtype if _category(low.dtype) > _category(high.dtype) else high.dtype
    if TABLE[op].floating and not common.is_floating_point:
        common = torch.get_default_dtype()
    math = torch.float32 if common in dtypes.HALVES else common
    if op in PREDICATES:
        return Types(common, common, common, math, torch.bool)
    # Arithmetic rounds once, so a scalar is not first rounded to a half type.
    return Types(
        common if a.rank == 2 else math, common if b.rank == 2 else math, common, math, common
    )
