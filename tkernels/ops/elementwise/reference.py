"""The elementwise operators in plain torch: the CPU path, and what `torch.compile` traces."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import definitions
from tkernels.ops.elementwise.definitions import Number
from tkernels.ops.elementwise.quantization import Rescale


def binary(
    a: Any,
    b: Any,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> Tensor:
    device = (b if a is None else a).device
    types = definitions.promote(op, definitions.operands(a, b, number))
    a, b = number if a is None else a, number if b is None else b
    x = _as_tensor(a, device).to(types.a).to(types.math)
    y = _as_tensor(b, device).to(types.b).to(types.math)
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
    return value.to(types.result).to(out_dtype or types.result)


def binary_out(out: Tensor, a: Any, b: Any, number: Any, alpha: Any, op: str) -> None:
    out.copy_(binary(a, b, number, alpha, op, None))


def quantized(
    a: Tensor, b: Tensor, a_zero_point: int, a_multiplier: int, a_shift: int,
    b_zero_point: int, b_multiplier: int, b_shift: int, op: str, out_dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    x = _rescale(a, Rescale(a_zero_point, a_multiplier, a_shift))
    y = _rescale(b, Rescale(b_zero_point, b_multiplier, b_shift))
    return definitions.OPERATORS[op].in_torch(x, y).to(out_dtype)


def _as_tensor(x: Tensor | Number, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x
    exact = torch.float64 if isinstance(x, float | torch.SymFloat) else torch.int64
    return torch.scalar_tensor(x, dtype=exact, device=device)


def _rescale(codes: Tensor, by: Rescale) -> Tensor:
    high = ((codes.long() - by.zero_point) * 256 * by.multiplier + 2**30) >> 31
    return high.sign() * ((high.abs() + (1 << by.shift >> 1)) >> by.shift)
