"""How kernels see strided memory: any tensor as batch x rows x columns, read in place.

Each of the three is a *composite axis*: some of the tensor's axes, numbered as one in row-major
order and merged wherever the strides allow. `device.step` turns that number into an offset.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from tkernels.runtime.plan import Const, Multiple, Number, Operand


class Divisor(NamedTuple):
    """A divisor with the constants that turn 32-bit division into a multiply and a shift."""

    value: Any
    magic: Any
    shift: Any


class Axis(NamedTuple):
    size: Any  # a Divisor, or OUTERMOST
    stride: Any


OUTERMOST = Const(0)
"""The size of the axis that takes what is left of an index.

It must be a constant: Triton 3.6 tells instances of a device function apart by their arguments'
leaves and by where the constants stand, and would otherwise mistake a row for a column.
"""


class Strided(NamedTuple):
    """A pointer and three composite axes, each innermost first and empty if nothing varies."""

    ptr: Any
    batch: Any
    rows: Any
    cols: Any


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.lru_cache(maxsize=4096)
def divisor(value: int) -> Divisor:
    """Granlund and Montgomery's round-up method, exact for dividends below 2^31."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    magic = (2**32 * (2**shift - value) // value + 1) % 2**32
    return Divisor(value, Number(magic, torch.uint32), Number(shift, torch.uint32))


def multiple(value: int, of: int) -> int | Multiple:
    """`value`, marked as a multiple of `of` if it is one."""
    return Multiple(value, of) if of > 1 and value % of == 0 else value


def merge(operand: Operand, axes: Iterable[int]) -> list[tuple[int, int]]:
    """(size, stride) of `axes`, innermost first, with neighbours joined where they continue."""
    merged: list[tuple[int, int]] = []
    for axis in reversed(list(axes)):
        size, stride = operand.shape[axis], operand.strides[axis]
        if size == 1:
            continue
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * size, merged[-1][1])
        else:
            merged.append((size, stride))
    return merged


def composite(operand: Operand, axes: Iterable[int], vector: int = 1) -> tuple[Axis, ...]:
    """One composite axis. Strides 0 and 1 are compiled in, as is being a multiple of `vector`."""
    if not (axes := list(axes)):
        return ()
    # A single element keeps its stride, so that it shares a compiled kernel with other sizes.
    merged = merge(operand, axes) or [(1, operand.strides[axis]) for axis in axes[-1:]]
    if not any(stride for _, stride in merged):
        return ()
    return tuple(
        Axis(
            divisor(size) if position < len(merged) else OUTERMOST,
            Const(stride) if stride <= 1 else multiple(stride, vector),
        )
        for position, (size, stride) in enumerate(merged, 1)
    )


def strided(
    operand: Operand,
    batch: Iterable[int] = (),
    rows: Iterable[int] = (),
    cols: Iterable[int] = (),
    vector: int = 1,
) -> Strided:
    """Group the axes of `operand`. Pass `vector` where the kernel streams through it."""
    return Strided(operand, *[composite(operand, axes, vector) for axes in (batch, rows, cols)])


def matrix(operand: Operand, vector: int = 1) -> Strided:
    """`[..., rows, cols]`, compiled alike for all sizes: a single row or column is not special."""
    *_, row_stride, col_stride = operand.strides
    step = Const(1) if col_stride == 1 or operand.shape[-1] == 1 else col_stride
    return Strided(
        operand,
        composite(operand, range(operand.ndim - 2), vector),
        (Axis(OUTERMOST, multiple(row_stride, vector)),),
        (Axis(OUTERMOST, step),),
    )


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their extent, in any order of axes."""
    step = 1
    for stride, size in sorted((s, n) for s, n in zip(strides, shape, strict=True) if n != 1):
        if stride != step:
            return False
        step *= size
    return True


def byte_range(tensor: torch.Tensor) -> range:
    """The addresses from a tensor's first element to the end of its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():  # as empty tensors are
        return range(start, start + tensor.nbytes)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.element_size())


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    x, y = byte_range(a), byte_range(b)
    shared = x.start < y.stop and y.start < x.stop and bool(x) and bool(y)
    return shared and a.device == b.device and not a.is_meta
