"""Maps an elementwise call onto tiles. Every layout is one launch that reads in place."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import definitions, tiling
from tkernels.ops.elementwise.definitions import Number, OperandKinds, Types
from tkernels.ops.elementwise.kernels import functions
from tkernels.ops.elementwise.kernels.binary import binary_kernel
from tkernels.ops.elementwise.quantization import Rescale
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import Const, const, number_of
from tkernels.runtime.call import Call
from tkernels.runtime.layout import VECTOR_BYTES, Strided
from tkernels.tuning import configure


@dataclass(eq=False)
class _Variant:
    """What a call compiles in, layouts aside. There is one object for each, to serve as a key."""

    function: Const
    constants: tuple[Any, ...]  # compiled in, as the last arguments of `function`
    types: Types
    widest: torch.dtype  # of the result and the operands that have axes


@functools.cache
def _variant(op: str, operands: OperandKinds, out_dtype: torch.dtype, has_alpha: bool) -> _Variant:
    types = definitions.promote(op, operands)
    constants: tuple[Any, ...] = ()
    if has_alpha:
        function, constants = functions.add_scaled, (const(-1 if op == "sub" else 1), types.common)
    elif op in definitions.FIXED_POWERS:
        function, constants = functions.fixed_power, (const(definitions.FIXED_POWERS[op]),)
    else:
        function = functions.OPERATORS[op]
    if types.math == torch.bool:  # one-bit arithmetic wraps, where torch's saturates
        types = types._replace(math=torch.int8)
    a_dtype, a_priority, b_dtype, b_priority, _ = operands
    streamed = [out_dtype, *[a_dtype] * (a_priority == 2), *[b_dtype] * (b_priority == 2)]
    return _Variant(const(function), constants, types, tiling.widest(*streamed))


def binary(
    call: Call,
    out: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None = None,
) -> None:
    """An operand that is None stands for `number`."""
    variant = _variant(op, definitions.operands(a, b, number), out.dtype, alpha is not None)
    params = variant.constants
    if alpha is not None:
        params = _by_value(call, alpha, variant), *params
    if a is None or (not a.ndim and a.is_cpu):
        a = _by_value(call, number if a is None else a, variant)
    if b is None or (not b.ndim and b.is_cpu):
        b = _by_value(call, number if b is None else b, variant)
    _launch(call, out, a, b, variant, params)


@functools.cache
def _quantized_variant(
    op: str, a_dtype: torch.dtype, b_dtype: torch.dtype, out_dtype: torch.dtype
) -> _Variant:
    types = Types(torch.int32, torch.int32, torch.int32, torch.int32, torch.bool)
    return _Variant(const(functions.quantized), (functions.OPERATORS[op],), types, out_dtype)


def quantized(
    call: Call,
    out: Tensor,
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
) -> None:
    variant, int32 = _quantized_variant(op, a.dtype, b.dtype, out_dtype), number_of(torch.int32)
    a_by = Rescale(int32(a_zero_point), int32(a_multiplier), int32(a_shift))
    b_by = Rescale(int32(b_zero_point), int32(b_multiplier), int32(b_shift))
    x, y = (_by_value(call, x, variant) if not x.ndim and x.is_cpu else x for x in (a, b))
    _launch(call, out, x, y, variant, (a_by, b_by, *variant.constants))


def _by_value(call: Call, x: Any, variant: _Variant) -> Any:
    """A Python number, or a 0-d tensor on the host, as a kernel argument."""
    floating = x.is_floating_point() if isinstance(x, Tensor) else type(x) is float
    call.key.append(floating)
    return number_of(dtypes.working_float(variant.types.math) if floating else torch.int64)(x)


def _launch(
    call: Call, out: Tensor, a: Any, b: Any, variant: _Variant, params: tuple[Any, ...]
) -> None:
    """Each of `a` and `b` is a tensor or a number."""
    n, shape = out.numel(), out.shape
    if n == 0:
        return
    vector = VECTOR_BYTES // variant.widest.itemsize
    strides = out.stride(), _strides(a, shape), _strides(b, shape)
    space, rows, cols, layouts = tiling.arrange(shape, *strides, vector)
    call.key += variant, isinstance(a, Tensor), isinstance(b, Tensor)
    views = [
        call.view(x, axes) if isinstance(x, Tensor) else Strided(x, (), (), ())
        for x, axes in zip((out, a, b), layouts, strict=True)
    ]
    if cols is None:
        config = configure(call, space, variant.widest, n)
    else:
        config = configure(call, space, variant.widest, rows or n // cols, cols)
        rows, cols = call.index(rows, vector) if rows else n // cols, call.index(cols, vector)
    programs, extent, blocks = tiling.grid(config, n, rows, cols)
    args = *views, params, variant.types, *extent
    call.launch(binary_kernel, programs, config["num_warps"], args, variant.function, *blocks)


def _strides(x: Any, shape: Sequence[int]) -> Sequence[int]:
    if isinstance(x, Tensor):
        return layout.broadcast_strides(x.shape, x.stride(), shape)
    return [0] * len(shape)
