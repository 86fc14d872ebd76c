"""MNN's `BinaryOp`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import tkernels
from tkernels.ops.elementwise.definitions import NUMBERS
from tkernels.runtime import checks, dtypes


def _is_float(a: Tensor, b: Tensor) -> bool:
    return a.is_floating_point() or b.is_floating_point()


def _real_div(a: Tensor, b: Tensor) -> Tensor:
    return tkernels.div(a, b, rounding_mode=None if _is_float(a, b) else "trunc")


def _floor_div(a: Tensor, b: Tensor) -> Tensor:
    """For floats, the floor of the float64 quotient: unlike Python's, it keeps infinities."""
    if not _is_float(a, b):
        return tkernels.floor_divide(a, b)
    return tkernels.div(a.double(), b.double()).floor().to(torch.result_type(a, b))


def _mod(a: Tensor, b: Tensor) -> Tensor:
    """The dividend's sign for floats, but the divisor's for integers."""
    return tkernels.fmod(a, b) if _is_float(a, b) else tkernels.remainder(a, b)


def _pow(a: Tensor, b: Tensor) -> Tensor:
    """Among integers, 0 to a negative power is the lowest integer."""
    power = tkernels.pow(a, b)
    if _is_float(a, b):
        return power
    return power.masked_fill((a == 0) & (b < 0), torch.iinfo(power.dtype).min)


def _mul_silu(a: Tensor, b: Tensor) -> Tensor:
    checks.dtype("mnn.binary_op", "b, for MUL_SILU,", b.dtype, dtypes.FLOATS)
    gate = torch.nn.functional.silu(b.to(dtypes.working_float(b.dtype)))
    return tkernels.mul(a, gate).to(torch.result_type(a, b))


_PREDICATES: dict[str, Callable[..., Tensor]] = {
    "GREATER": tkernels.gt,
    "GREATER_EQUAL": tkernels.ge,
    "LESS": tkernels.lt,
    "LESS_EQUAL": tkernels.le,
    "EQUAL": tkernels.eq,
    "NOTEQUAL": tkernels.ne,
    "LOGICALOR": tkernels.logical_or,
    "LOGICALXOR": tkernels.logical_xor,
}
_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ADD": tkernels.add,
    "SUB": tkernels.sub,
    "MUL": tkernels.mul,
    "REALDIV": _real_div,
    "FLOORDIV": _floor_div,
    "FLOORMOD": tkernels.remainder,
    "MOD": _mod,
    "POW": _pow,
    "ATAN2": tkernels.atan2,
    "MINIMUM": tkernels.minimum,
    "MAXIMUM": tkernels.maximum,
    "SquaredDifference": tkernels.squared_difference,
    "MUL_SILU": _mul_silu,
    "BITWISE_AND": tkernels.bitwise_and,
    "BITWISE_OR": tkernels.bitwise_or,
    "BITWISE_XOR": tkernels.bitwise_xor,
    "LEFTSHIFT": tkernels.bitwise_left_shift,
    "RIGHTSHIFT": tkernels.bitwise_right_shift,
    **{name: partial(predicate, out_dtype=torch.int32) for name, predicate in _PREDICATES.items()},
}


def binary_op(a: Tensor, b: Tensor, op: str, *, legacy_shapes: bool = False) -> Tensor:
    """The operator that MNN calls `op`. Comparisons give int32.

    None of the x86 build's defects is kept: integers are exact, floats compare as numbers, and
    FLOORMOD always takes the divisor's sign.

    Args:
        legacy_shapes: As before 2020, operands with equally many elements are paired in order
            rather than broadcast, and the result has the shape of `a`.

    >>> tkernels.compat.mnn.binary_op(torch.tensor([-7, 7]), torch.tensor(2), "REALDIV")
    tensor([-3,  3])
    """
    fn = "mnn.binary_op"
    checks.option(fn, "op", op, _OPERATORS)
    checks.tensor(fn, "a", a, NUMBERS)
    checks.tensor(fn, "b", b, NUMBERS)
    if legacy_shapes and a.numel() == b.numel():
        b = b.reshape(a.shape)
    return _OPERATORS[op](a, b)
