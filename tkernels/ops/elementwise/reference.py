"""The elementwise operators in plain torch: the CPU path, and what `torch.compile` traces."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import definitions
from tkernels.ops.elementwise.definitions import PREDICATES, Number, Types
from tkernels.ops.elementwise.quantization import Rescale

AS_IN_TORCH = ("add", "sub", "mul", "minimum", "maximum", *PREDICATES)
"""On two tensors of one dtype torch computes these as we do, and widens no half type in memory."""


def binary(
    a: Any,
    b: Any,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> Tensor:
    types = definitions.promote(op, definitions.operands(a, b, number))
    return in_types(types, a, b, number, alpha, op, out_dtype)


def in_types(
    types: Types,
    a: Any,
    b: Any,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> Tensor:
    device = (b if a is None else a).device
    a, b = number if a is None else a, number if b is None else b
    x = _cast(_as_tensor(a, device), types.a, types.math)
    y = _cast(_as_tensor(b, device), types.b, types.math)
    if x.device != y.device:  # one is a 0-d tensor on the host
        x, y = (
            (x.to(y.device, non_blocking=True), y)
            if x.is_cpu
            else (x, y.to(x.device, non_blocking=True))
        )
    definition = definitions.OPERATORS[op].in_torch
    if alpha is None:
        value = definition(x, y)
    elif types.math.is_floating_point:
        value = definition(x, y, alpha=alpha)
    else:  # wraps, as integer operands do
        value = definition(x, y * _as_tensor(alpha, y.device).to(types.math))
    return _cast(value, types.result, out_dtype or types.result)


def binary_out(out: Tensor, a: Any, b: Any, number: Any, alpha: Any, op: str) -> None:
    if op in AS_IN_TORCH and alpha is None and _need_no_copy(out, a, b, op):
        definitions.OPERATORS[op].in_torch(a, b, out=out)
    else:
        out.copy_(binary(a, b, number, alpha, op, None))


def _need_no_copy(out: Tensor, a: Tensor | None, b: Tensor | None, op: str) -> bool:
    """Whether torch can write straight to `out`.

    Nothing may need a cast, and no operand may be another view of `out`, which torch may refuse.
    """
    if a is None or b is None or a.dtype != b.dtype:
        return False
    start = out.data_ptr()
    are_apart = (a is out or a.data_ptr() != start) and (b is out or b.data_ptr() != start)
    return are_apart and out.dtype == (torch.bool if op in PREDICATES else a.dtype)


def quantized(
    a: Tensor,
    b: Tensor,
    a_zero_point: int,
    a_multiplier: int,
    a_shift: int,
    b_zero_point: int,
    b_multiplier: int,
    b_shift: int,
    op: str,
    out_dtype: torch.dtype,
) -> Tensor:
    x = _rescale(a, Rescale(a_zero_point, a_multiplier, a_shift))
    y = _rescale(b, Rescale(b_zero_point, b_multiplier, b_shift))
    return definitions.OPERATORS[op].in_torch(x, y).to(out_dtype)


def _as_tensor(x: Tensor | Number, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x
    exact = torch.float64 if isinstance(x, float | torch.SymFloat) else torch.int64
    return torch.scalar_tensor(x, dtype=exact, device=device)


def _cast(x: Tensor, first: torch.dtype, second: torch.dtype) -> Tensor:
    """`x.to(first).to(second)`. Comparing dtypes is cheaper than a cast that does nothing."""
    x = x if x.dtype == first else x.to(first)
    return x if first == second else x.to(second)


def _rescale(codes: Tensor, by: Rescale) -> Tensor:
    high = ((codes.long() - by.zero_point) * 256 * by.multiplier + 2**30) >> 31
    return high.sign() * ((high.abs() + (1 << by.shift >> 1)) >> by.shift)
