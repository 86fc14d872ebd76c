"""What the elementwise operators accept, and the shape, dtype and layout of what they return."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tkernels.ops.elementwise import definitions
from tkernels.ops.elementwise.definitions import ALL, OPERATORS, Number, OperandKinds
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Arguments, Result
from tkernels.runtime.layout import byte_range, has_no_gaps, may_overlap

CODE_DTYPES = (torch.uint8, torch.int8)
_CASTS = {dtype: [to for to in ALL if torch.can_cast(dtype, to)] for dtype in ALL}


def public_name(op: str) -> str:
    return OPERATORS[op].public or op


def binary(
    a: Tensor | None,
    b: Tensor | None,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    """An operand that is None stands for `number`."""
    by_dtypes = promoted if is_dynamo_compiling() else _cached_promoted
    fn, dtype = by_dtypes(op, definitions.operands(a, b, number), type(alpha))
    if a is not None and (a.is_nested or a.layout is not torch.strided):
        checks.tensor(fn, "a", a, ALL)
    if b is not None and (b.is_nested or b.layout is not torch.strided):
        checks.tensor(fn, "b", b, ALL)
    if out_dtype is not None:
        checks.dtype(fn, "out_dtype", dtype := out_dtype, ALL)
    return [_result(fn, b if a is None else a, a if b is None else b, dtype)]  # type: ignore[arg-type]


def promoted(op: str, operands: OperandKinds, alpha_type: type) -> tuple[str, torch.dtype]:
    """The checks that need only dtypes.

    Returns the function's public name and the result's dtype.
    """
    fn, (a_kind, _, b_kind, _, default) = public_name(op), operands
    a, b = definitions.dtype_of(a_kind, default), definitions.dtype_of(b_kind, default)
    checks.dtype(fn, "a", a, ALL)
    checks.dtype(fn, "b", b, ALL)
    types = definitions.promote(op, operands)
    checks.dtype(fn, "a and b, once promoted,", types.common, OPERATORS[op].promotes_to)
    if op == "sub" and torch.bool in (a, b):
        raise TypeError("sub: a and b must be numbers, got bool; use logical_xor")
    alpha = definitions.dtype_of(alpha_type, default)  # int64 for None, which suits all
    if (alpha.is_floating_point and not types.common.is_floating_point) or (
        alpha == torch.bool and types.common != torch.bool
    ):
        raise TypeError(
            f"{fn}: alpha must suit a result of {dtypes.name(types.common)}, "
            f"got {alpha_type.__name__}"
        )
    return fn, types.result


_cached_promoted = functools.cache(promoted)  # not under torch.compile, which warns of caches


def binary_out(
    out: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    number: Number | None,
    alpha: Number | None,
    op: str,
    any_shape: bool = False,
) -> list[Result]:
    fn, (result,) = public_name(op), binary(a, b, number, alpha, op, None)
    checks.tensor(fn, "out", out, _CASTS[result.dtype])
    on_host = (a is None or checks.is_host_scalar(a)) and (b is None or checks.is_host_scalar(b))
    if out.device != result.device and not on_host:
        raise ValueError(
            f"{fn}: out must be on {result.device} like the operands, got {out.device}"
        )
    if not any_shape and tuple(out.shape) != result.shape:
        raise ValueError(f"{fn}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    checks.writable(fn, "out", out)
    return []


def separate_from_out(name: str, args: Arguments) -> Arguments | None:
    """Arguments whose operands are safe to read while `out` is written, or None if these are.

    As in torch, an operand may be `out` itself, and a partial overlap of dense tensors is an
    error. Where gaps make the overlap hard to decide torch takes the risk; this takes a copy.
    """
    out, a, b, number, alpha, op = args

    def separate(name: str, x: Tensor | None) -> Tensor | None:
        if x is None or x is out or not may_overlap(out, x):
            return x
        if byte_range(x) == byte_range(out) and _steps(x) == _steps(out):
            return x
        if has_no_gaps(x.shape, x.stride()) and has_no_gaps(out.shape, out.stride()):
            raise checks.OverlapError(
                f"{public_name(op)}: out must be {name} itself or lie apart from it, "
                f"got a partial overlap; clone {name} first"
            )
        return x.clone()

    x, y = separate("a", a), separate("b", b)
    return None if x is a and y is b else (out, x, y, number, alpha, op)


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
) -> list[Result]:
    fn = "quantized_compare"
    checks.tensor(fn, "a", a, CODE_DTYPES)
    checks.tensor(fn, "b", b, CODE_DTYPES)
    checks.option(fn, "op", op, definitions.COMPARISONS)
    checks.dtype(fn, "out_dtype", out_dtype, ALL)
    return [_result(fn, a, b, out_dtype)]


def _steps(x: Tensor) -> list[tuple[int, int, int]]:
    """For each axis longer than 1: its place from the right, its size and its stride in bytes."""
    axes = enumerate(zip(reversed(x.shape), reversed(x.stride()), strict=True))
    return [(place, n, stride * x.element_size()) for place, (n, stride) in axes if n > 1]


def _result(fn: str, a: Tensor, b: Tensor, dtype: torch.dtype) -> Result:
    device, shape = a.device, a.shape
    if b.device != device and not checks.is_host_scalar(b):
        device = b.device if checks.is_host_scalar(a) else checks.same_device(fn, "ab", a, b)
    if len(shape) == len(other := b.shape) and shape == other:
        sizes = tuple(shape)
    else:
        sizes = checks.broadcast(fn, "the shapes of a and b", shape, other)
    order = None if a.is_contiguous() and b.is_contiguous() else _memory_order(sizes, [a, b])
    return Result(sizes, dtype, device, order)


def _memory_order(shape: Sequence[int], operands: list[Tensor]) -> tuple[int, ...]:
    """The result's axes, innermost first, by torch's rule: the first operand whose strides order
    two axes decides their order.
    """
    rank = len(shape)
    order = list(reversed(range(rank)))
    all_strides = [
        [0] * (rank - x.dim())
        + [
            0 if n == 1 and full != 1 else s
            for n, s, full in zip(x.shape, x.stride(), shape[rank - x.dim() :], strict=True)
        ]
        for x in operands
    ]

    def is_outside(axis: int, other: int) -> bool | None:
        for strides in all_strides:
            if strides[axis] == 0 or strides[other] == 0:
                continue
            if strides[axis] != strides[other]:
                return bool(strides[axis] > strides[other])
            if shape[axis] > shape[other]:
                return True
        return None

    # An insertion sort that passes over pairs which no operand orders.
    for start in range(1, rank):
        moving = start
        for place in reversed(range(start)):
            outside = is_outside(order[place], order[moving])
            if outside:
                order[place], order[moving], moving = order[moving], order[place], place
            elif outside is not None:
                break
    return tuple(order)
