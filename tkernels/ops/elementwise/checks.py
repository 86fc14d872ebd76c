"""What the elementwise operators accept, and the shape, dtype and layout of what they return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.elementwise import table
from tkernels.ops.elementwise.table import Number, Typed
from tkernels.runtime import checks, dtypes
from tkernels.runtime.layout import byte_range, is_dense, may_overlap
from tkernels.runtime.plan import Result

QUANTIZED = (torch.uint8, torch.int8)


def binary(
    a: Tensor | None,
    b: Tensor | None,
    number: Number | None,
    alpha: Number | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> list[Result]:
    """An operand that is None stands for `number`."""
    row = table.TABLE[op]
    fn = row.public or op
    tensors = {name: x for name, x in (("a", a), ("b", b)) if x is not None}
    for name, x in tensors.items():
        checks.tensor(fn, name, x, table.ALL)
    operands: list[Any] = [number if x is None else x for x in (a, b)]
    typed = [Typed.of(x) for x in operands]
    types = table.promote(op, typed[0], typed[1])
    checks.dtype(fn, "a and b, once promoted,", types.common, row.promotes_to)
    if op == "sub" and torch.bool in (typed[0].dtype, typed[1].dtype):
        raise TypeError("sub: a and b must be numbers, got bool; use logical_xor")
    if alpha is not None:
        _alpha(fn, alpha, types.common)
    if out_dtype is not None:
        checks.dtype(fn, "out_dtype", out_dtype, table.ALL)
    return [_result(fn, tensors, out_dtype or types.result)]


def binary_out(out: Tensor, a: Tensor | None, b: Tensor | None, *rest: Any) -> list[Result]:
    *_, op = rest
    fn = table.TABLE[op].public or op
    (result,) = binary(a, b, *rest, None)  # type: ignore[call-arg]
    checks.tensor(fn, "out", out, [to for to in table.ALL if _can_cast(result.dtype, to)])
    on_host = all(x is None or checks.is_host_scalar(x) for x in (a, b))
    if out.device != result.device and not on_host:
        raise ValueError(
            f"{fn}: out must be on {result.device} like the operands, got {out.device}"
        )
    if tuple(out.shape) != result.shape:
        raise ValueError(f"{fn}: out must have shape {list(result.shape)}, got {list(out.shape)}")
    checks.writable(fn, "out", out)
    return []


def separate_from_out(out: Tensor, a: Any, b: Any, *rest: Any) -> tuple[Any, ...] | None:
    """Operands that are safe to read while `out` is written, if these are not.

    As in torch, an operand may be `out` itself, and a partial overlap of dense tensors is an
    error. Where gaps make the overlap hard to decide torch takes the risk; this takes a copy.
    """

    def separate(name: str, x: Tensor | None) -> Tensor | None:
        if x is None or x is out or not may_overlap(out, x):
            return x
        if byte_range(x) == byte_range(out) and _steps(x) == _steps(out):
            return x
        if is_dense(x.shape, x.stride()) and is_dense(out.shape, out.stride()):
            op = rest[-1]
            raise checks.OverlapError(
                f"{table.TABLE[op].public or op}: out must be {name} itself or lie apart from it, "
                f"got a partial overlap; clone {name} first"
            )
        return x.clone()

    x, y = separate("a", a), separate("b", b)
    return None if x is a and y is b else (out, x, y, *rest)


def quantized(a: Tensor, b: Tensor, *rest: Any) -> list[Result]:
    *_, op, out_dtype = rest
    fn = "quantized_compare"
    checks.tensor(fn, "a", a, QUANTIZED)
    checks.tensor(fn, "b", b, QUANTIZED)
    checks.option(fn, "op", op, table.COMPARISONS)
    checks.dtype(fn, "out_dtype", out_dtype, table.ALL)
    return [_result(fn, {"a": a, "b": b}, out_dtype)]


def _steps(x: Tensor) -> list[tuple[int, int, int]]:
    """Each axis that has a step: its place from the right, its size and its stride in bytes."""
    axes = enumerate(zip(reversed(x.shape), reversed(x.stride()), strict=True))
    return [(place, n, stride * x.element_size()) for place, (n, stride) in axes if n > 1]


def _can_cast(source: torch.dtype, to: torch.dtype) -> bool:
    return (
        to.is_floating_point
        or source == torch.bool
        or (to != torch.bool and not source.is_floating_point)
    )


def _alpha(fn: str, alpha: Number, dtype: torch.dtype) -> None:
    kind = Typed.of(alpha).dtype
    if (kind.is_floating_point and not dtype.is_floating_point) or (
        kind == torch.bool and dtype != torch.bool
    ):
        raise TypeError(
            f"{fn}: alpha must suit a result of {dtypes.name(dtype)}, got {type(alpha).__name__}"
        )


def _result(fn: str, tensors: dict[str, Tensor], dtype: torch.dtype) -> Result:
    placed = {name: x for name, x in tensors.items() if not checks.is_host_scalar(x)}
    device = checks.same_device(fn, **(placed or tensors))
    operands = list(tensors.values())
    shape = checks.broadcast(fn, "the shapes of a and b", operands[0].shape, operands[-1].shape)
    return Result(shape, dtype, device, _memory_order(shape, operands))


def _memory_order(shape: Sequence[int], operands: list[Tensor]) -> tuple[int, ...]:
    """The result's axes, innermost first, by torch's rule: the first operand to tell decides."""
    rank = len(shape)
    order = list(reversed(range(rank)))
    if all(x.is_contiguous() for x in operands):
        return tuple(order)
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
