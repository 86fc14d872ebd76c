"""How kernels see strided memory: any tensor as batch x rows x columns, read in place.

Each of the three is a *composite axis*: some of the tensor's axes, numbered as one in row-major
order and merged wherever the strides allow. `kernels.step` turns that number into an offset.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.runtime.arguments import const, multiple_of, number_of

VECTOR_BYTES = 16
"""The widest load or store, and the alignment that it needs."""

NARROW_LIMIT = 2**31 - 2**24
"""Index arithmetic is 32-bit below this. The margin is for lanes that overrun the last tile."""

OUTERMOST = const(0)
"""The size of the axis that takes what is left of an index.

It must be a constant: Triton 3.6 tells instances of a device function apart by their arguments'
leaves and by where the constants stand, and would otherwise mistake a row for a column.
"""

MEMO_SIZE = 1024
memoised = functools.lru_cache(maxsize=MEMO_SIZE)
"""Caches a function of sizes or strides. Shapes change often, so it must be quick on a miss too."""

new = tuple.__new__
"""`new(Axis, (size, stride))` makes a named tuple in half the time of its constructor."""

_UINT32 = number_of(torch.uint32)


class Divisor(NamedTuple):
    """A divisor with the constants that turn 32-bit division into a multiply and a shift."""

    value: Any
    magic: Any
    shift: Any


class Axis(NamedTuple):
    size: Any  # a Divisor, or OUTERMOST
    stride: Any


class Strided(NamedTuple):
    """A pointer and three composite axes, each innermost first and empty if nothing varies."""

    ptr: Any
    batch: Any
    rows: Any
    cols: Any


class Indices(Strided):
    """A `Strided` whose alignment is not compiled in.

    Indices are loaded one by one, so knowing it would gain nothing. And the alignment of
    `edge_index[1]` changes with the number of edges, which would compile every kernel again in
    mid-training.
    """

    __slots__ = ()


Axes = tuple[Axis, ...]
Layout = tuple[Axes, Axes, Axes, str]
"""The axes of a `Strided`, then its *layout class*: all that they compile in, as text.

A stride is "" for 0, "1", "x4" for a multiple of 4, or "s"; "L" follows one that needs 64 bits.
Contiguous float32 rows of 64 are ",x4,1".
"""


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@memoised
def divisor(value: int) -> Divisor:
    """Granlund and Montgomery's round-up method, exact for dividends below 2^31."""
    value = value or 1
    shift = (value - 1).bit_length()
    magic = (((1 << shift) - value << 32) // value + 1) & 0xFFFFFFFF
    return new(Divisor, (value, _UINT32(magic), _UINT32(shift)))


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the axes innermost first; the default is row-major."""
    if order is None and 0 < len(shape) < 3:
        return (1,) if len(shape) == 1 else (shape[1] or 1, 1)
    strides, step = [0] * len(shape), 1
    for axis in range(len(shape) - 1, -1, -1) if order is None else order:
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def broadcast_strides(
    shape: Sequence[int], strides: Sequence[int], to: Sequence[int]
) -> Sequence[int]:
    """The strides of a tensor that is broadcast to the shape `to`.

    Unlike `expand`, this keeps the stride of an axis whose size stays 1, so that such a size needs
    no kernel of its own.
    """
    if shape == to:
        return strides
    missing = len(to) - len(shape)
    expanded = [0] * len(to)
    for axis, size in enumerate(shape):
        if size == to[missing + axis]:
            expanded[missing + axis] = strides[axis]
    return expanded


@memoised
def single_axis(stride: int, vector: int, may_be_constant: bool = True) -> tuple[Axes, str]:
    """A composite axis of one stride, and its class. See `composite` for `vector`."""
    step: Any
    if stride <= 1 and may_be_constant:
        if stride == 0:
            return (), ""
        step, kind = const(1), "1"
    elif vector > 1 and stride % vector == 0:
        step, kind = multiple_of(vector)(stride), f"x{vector}"
    else:
        step, kind = stride, "s"
    return (new(Axis, (OUTERMOST, step)),), kind if stride < NARROW_LIMIT else kind + "L"


UNIT_STRIDE, _ = single_axis(1, 1)


def composite(
    shape: Sequence[int],
    strides: Sequence[int],
    axes: Sequence[int],
    vector: int = 1,
    may_be_constant: bool = True,
) -> tuple[Axes, str]:
    """One composite axis, and its class. Pass `vector` where the kernel streams through it."""
    if len(axes) < 2:
        return single_axis(strides[axes[0]] if axes else 0, vector, may_be_constant)
    sizes: list[int] = []
    steps: list[int] = []
    for axis in reversed(axes):
        if sizes and strides[axis] == sizes[-1] * steps[-1]:  # it continues the axis inside it
            sizes[-1] *= shape[axis]
        elif shape[axis] != 1:
            sizes.append(shape[axis])
            steps.append(strides[axis])
    # A single element keeps its stride, so that it shares a compiled kernel with other sizes.
    outermost = steps.pop() if steps else strides[axes[-1]]
    if not steps:
        return single_axis(outermost, vector, may_be_constant)
    merged, kinds = [], ""
    for size, stride in zip([*map(divisor, sizes[:-1]), OUTERMOST], [*steps, outermost]):  # noqa: B905
        alone, kind = single_axis(stride, vector, may_be_constant)
        merged.append(new(Axis, (size, alone[0].stride if alone else const(0))))
        kinds += kind + " "
    return tuple(merged), kinds


def strided(
    shape: Sequence[int],
    strides: Sequence[int],
    batch: Sequence[int],
    rows: Sequence[int],
    cols: Sequence[int],
    vector: int = 1,
) -> Layout:
    """The layout in which the tensor's axes `batch`, `rows` and `cols` are each one axis."""
    batch_axes, batch_class = composite(shape, strides, batch, vector)
    row_axes, row_class = composite(shape, strides, rows, vector)
    col_axes, col_class = composite(shape, strides, cols, vector)
    return batch_axes, row_axes, col_axes, f"{batch_class},{row_class},{col_class}"


@memoised
def row_major(stride: int, vector: int) -> Layout:
    """A matrix whose columns are adjacent, and which every problem of the batch shares."""
    rows, row_class = single_axis(stride, vector, False)
    return (), rows, UNIT_STRIDE, f",{row_class},1"


def matrix(
    shape: Sequence[int],
    strides: Sequence[int],
    batch: Sequence[int],
    vector: int = 1,
    may_be_constant: bool = True,
) -> Layout:
    """`[..., rows, cols]` broadcast to `batch`. A single row or column compiles as any other."""
    step = 1 if shape[-1] == 1 else strides[-1]
    rows, row_class = single_axis(strides[-2], vector, False)
    cols, col_class = single_axis(step, 1, may_be_constant and step == 1)
    if len(batch) < 2:
        stride = strides[0] if len(shape) == 3 and shape[0] > 1 else 0
        axes, batch_class = single_axis(stride, vector, may_be_constant)
    else:
        outer = broadcast_strides(shape[:-2], strides[:-2], batch)
        axes, batch_class = composite(batch, outer, range(len(batch)), vector, may_be_constant)
    return axes, rows, cols, f"{batch_class},{row_class},{col_class}"


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Elements from the first to the last, gaps included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def has_no_gaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill their extent, in any order of axes."""
    step = 1
    for stride, size in sorted((s, n) for s, n in zip(strides, shape, strict=True) if n != 1):
        if stride != step:
            return False
        step *= size
    return True


def byte_range(tensor: Tensor) -> range:
    """The addresses from a tensor's first element to the end of its last."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():  # as empty tensors are
        return range(start, start + tensor.nbytes)
    return range(start, start + extent(tensor.shape, tensor.stride()) * tensor.itemsize)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    x, y = byte_range(a), byte_range(b)
    shared = x.start < y.stop and y.start < x.stop and bool(x) and bool(y)
    return shared and a.device == b.device and not a.is_meta
