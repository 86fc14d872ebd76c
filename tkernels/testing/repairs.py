"""Makes Triton's interpreter compute what compiled code does, where the two are known to differ."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tkernels.testing.faults import KernelFault

Patch = tuple[Any, str, Any]

_cast, _binary = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op
_fp_to_fp = InterpreterBuilder.create_fp_to_fp

# libdevice is a set of stubs outside the compiler. These may differ from it in the last bit.
_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    "atan": np.arctan,
    "atan2": np.arctan2,
    "copysign": np.copysign,
    "div_rn": np.divide,
    "exp": np.exp,
    "expm1": np.expm1,
    "fast_dividef": np.divide,
    "fmod": np.fmod,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "trunc": np.trunc,
}


def _cast_impl(builder: Any, value: TensorHandle, to: tl.dtype) -> TensorHandle:
    """bfloat16 is stored as uint16. The stock cast truncates, and knows float32 only."""
    if value.dtype.scalar == to.scalar:
        return value
    if value.dtype.scalar == tl.bfloat16:
        value = TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if to.scalar != tl.bfloat16:
        return _cast(builder, value, to)
    floats = value.data.astype(np.float32)
    bits = floats.view(np.uint32)
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return TensorHandle(
        np.where(np.isnan(floats), 0x7FFF, nearest_even).astype(np.uint16), to.scalar
    )


def _create_fp_to_fp(builder: Any, value: TensorHandle, to: tl.dtype, rounding: Any) -> Any:
    if rounding == stock._ir.ROUNDING_MODE.RTNE and to.scalar in (tl.bfloat16, tl.float16):
        return _cast_impl(builder, value, to)
    return _fp_to_fp(builder, value, to, rounding)


def _binary_op(builder: Any, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
    if a.data.dtype == bool and op in (np.add, np.subtract):
        op = np.logical_xor  # one-bit arithmetic wraps
    dtype = a.dtype.scalar
    if dtype == tl.bfloat16:
        a, b = _cast_impl(builder, a, tl.float32), _cast_impl(builder, b, tl.float32)
    result = _binary(builder, a, b, op)
    if result.data.dtype == bool:  # the stock code leaves a comparison with its operands' type
        return TensorHandle(result.data, tl.int1)
    return _cast_impl(builder, result, dtype)


def _create_fma(builder: Any, a: TensorHandle, b: TensorHandle, c: TensorHandle) -> TensorHandle:
    wide = np.longdouble if c.data.dtype == np.float64 else np.float64
    return TensorHandle(
        (a.data.astype(wide) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )


def _create_umulhi(builder: Any, a: TensorHandle, b: TensorHandle) -> TensorHandle:
    """The operands' bits count as unsigned, whatever their type."""
    unsigned, bits = f"u{a.data.itemsize}", 8 * a.data.itemsize
    wide = np.uint64 if bits <= 32 else object
    high = a.data.astype(unsigned).astype(wide) * b.data.astype(unsigned).astype(wide) >> bits
    return TensorHandle(high.astype(unsigned).view(a.data.dtype), a.dtype.scalar)


def _truth(value: tl.tensor) -> bool:
    """The truth of a tensor.

    In a kernel's `if` that is its value. In Triton's own code, as in `if other:`, it is whether the
    argument was given.
    """
    asker, data = sys._getframe(1).f_globals["__name__"], value.handle.data
    return asker == "triton.language.semantic" or data.size != 1 or bool(data.item())


def _block(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _combine(operation: Any, like: Any, left: list[Any], right: list[Any]) -> list[np.ndarray]:
    """A reduction's or scan's own function, applied to whole slices."""
    blocks = [_block(x, t.dtype) for side in (left, right) for x, t in zip(side, like, strict=True)]
    combined = operation.combine_fn(*blocks)
    return [t.handle.data for t in (combined if isinstance(combined, tuple) else [combined])]


def _generic_scan(scan: Any, inputs: Any) -> list[tl.tensor]:
    """A tree of slices, as on a GPU. The stock scan takes an element at a time."""
    values = [np.moveaxis(t.handle.data, scan.axis, 0).copy() for t in inputs]
    distance = 1
    while distance < len(values[0]):
        # Blocks have power-of-two sizes, so combine everything and keep the part that counts.
        before = [np.roll(x, distance, 0) for x in values]
        for x, combined in zip(values, _combine(scan, inputs, before, values), strict=True):
            x[distance:] = combined[distance:]
        distance *= 2
    return [
        _block(np.moveaxis(x, 0, scan.axis), t.dtype) for x, t in zip(values, inputs, strict=True)
    ]


def _generic_reduce(reduction: Any, inputs: Any) -> list[tl.tensor]:
    axis = reduction.axis
    values = [t.handle.data for t in inputs]
    values = [x.ravel() if axis is None else np.moveaxis(x, axis, 0) for x in values]
    while len(values[0]) > 1:
        values = _combine(reduction, inputs, [x[::2] for x in values], [x[1::2] for x in values])
    shape = (
        np.zeros(inputs[0].handle.data.shape).sum(axis, keepdims=bool(reduction.keep_dims)).shape
    )
    return [
        reduction.to_tensor(x.reshape(shape), t.dtype) for x, t in zip(values, inputs, strict=True)
    ]


def _arg_extreme(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled, `tl.argmax` over NaN depends on the order of reduction; refuse it."""

    def min_max(self: Any, block: Any, val_reduce_op: Any, idx_reduce_op: Any = None) -> Any:
        if idx_reduce_op is not None and np.isnan(block.handle.data).any():
            raise KernelFault("argmax or argmin over NaN has no defined result")
        return apply(self, block, val_reduce_op, idx_reduce_op)

    return min_max


def _stand_in(function: Callable[..., np.ndarray]) -> Callable[..., tl.tensor]:
    def call(*args: tl.tensor) -> tl.tensor:
        largest = max(args, key=lambda arg: arg.handle.data.size)
        data = function(*(arg.handle.data for arg in args))
        return tl.tensor(TensorHandle(data, largest.dtype), largest.type)

    return call


def _inline_asm(asm: str, constraints: str, args: Any, *_: Any, **__: Any) -> tl.tensor:
    """The stock interpreter has no assembly, and the kernels use this one instruction."""
    if asm != "rcp.approx.ftz.f32 $0, $1;":
        raise NotImplementedError(f"the interpreter cannot run {asm}")
    return _stand_in(np.reciprocal)(*args)


def patches() -> Iterator[Patch]:
    """(owner, attribute, replacement), to be applied over the stock interpreter's own."""
    builder = InterpreterBuilder
    yield builder, "cast_impl", _cast_impl
    yield builder, "create_fp_to_fp", _create_fp_to_fp
    yield builder, "binary_op", _binary_op
    yield builder, "get_bf16", lambda self, x: self.cast_impl(self.get_fp32(x), tl.bfloat16)
    yield builder, "create_maxnumf", lambda self, a, b: self.binary_op(a, b, np.fmax)
    yield builder, "create_minnumf", lambda self, a, b: self.binary_op(a, b, np.fmin)
    yield builder, "create_fma", _create_fma
    yield builder, "create_umulhi", _create_umulhi
    yield stock.ScanOps, "generic_scan", _generic_scan
    yield stock.ReduceOps, "generic_reduce", _generic_reduce
    yield stock.ReduceOps, "min_max", _arg_extreme(stock.ReduceOps.min_max)
    yield tl, "inline_asm_elementwise", _inline_asm
    yield tl.tensor, "__index__", lambda self: int(self.handle.data.item())
    yield tl.tensor, "__bool__", _truth
    for name, function in _LIBDEVICE.items():
        yield libdevice, name, _stand_in(function)
