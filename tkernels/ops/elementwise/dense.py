"""The size function, for the short path of `runtime/dense.py`."""

import math
from time import monotonic
from typing import Any

import torch

from tkernels.ops.elementwise import tiling
from tkernels.ops.elementwise.configs import FLAT, SHORT
from tkernels.runtime import checks
from tkernels.runtime.call import Call
from tkernels.runtime.dense import Sizes
from tkernels.runtime.layout import (
    NARROW_LIMIT,
    VECTOR_BYTES,
    broadcast_strides,
    dense_strides,
    memoised,
)
from tkernels.tuning import configure
from tkernels.tuning.lookup import RECHECK_SECONDS

Shape = tuple[int, ...]


def binary(
    call: Call,
    dtype: torch.dtype,
    a: Any,
    b: Any,
    number: float | None,
    alpha: float | None,
    op: str,
    out_dtype: torch.dtype | None,
) -> Sizes:
    if (number == 0 and _is_negative(number)) or (alpha == 0 and _is_negative(alpha)):
        return None  # -0.0 equals 0.0, so a template could pass one for the other
    if a is None or b is None:
        a = b = b if a is None else a
    shape = a.shape
    if a is b or shape == (other := b.shape):
        return _flat(call, shape, dtype, a.dtype, b.dtype, monotonic() // RECHECK_SECONDS)
    return _broadcast(call, tiling.widest(dtype, a.dtype, b.dtype), tuple(shape), tuple(other))


def _is_negative(zero: Any) -> bool:
    return math.copysign(1, zero) < 0


@memoised
def _flat(
    call: Call, shape: Shape, out: torch.dtype, a: torch.dtype, b: torch.dtype, period: float
) -> Sizes:
    """The sizes for operands of equal shapes, or a tensor and a number.

    `period` is only part of the memo's key. It changes every RECHECK_SECONDS, so that new tuning
    entries are noticed.
    """
    if not 1 < (n := math.prod(shape)) < NARROW_LIMIT:
        return None
    config = configure(call, FLAT, tiling.widest(out, a, b), n)
    programs, _, _ = tiling.grid(config, n, None, None)
    return (config["COLS"], config["num_warps"]), (n, programs, *shape, *dense_strides(shape))


def _broadcast(call: Call, widest: torch.dtype, a: Shape, b: Shape) -> Sizes:
    if not a or not b:
        return None  # a 0-d tensor may be on the host, and then goes by value
    a_rows, b_rows = a[0] if len(a) >= len(b) else 1, b[0] if len(b) >= len(a) else 1
    if a_rows != b_rows and a_rows != 1 and b_rows != 1:
        return None
    # The first size is the one that usually changes, and all values from SHORT up are tiled alike.
    # So it is capped, to keep `_tiles` from missing its memo.
    a, b = (SHORT, *a[1:]) if a_rows > SHORT else a, (SHORT, *b[1:]) if b_rows > SHORT else b
    if (tiles := _tiles(a, b, VECTOR_BYTES // widest.itemsize)) is None:
        return None
    space, cols, row_elements, layout_class, numbers = tiles
    length = b_rows if a_rows == 1 else a_rows
    if not 1 < (n := length * row_elements) < NARROW_LIMIT:
        return None
    rows = cols and n // cols
    config = configure(call, space, widest, *((rows, cols) if cols else (n,)))
    programs, extent, _ = tiling.grid(config, n, rows, cols)
    size_class = layout_class, config.get("ROWS"), config["COLS"], config["num_warps"]
    return size_class, (length, programs, *extent, *numbers)


@memoised
def _tiles(a: Shape, b: Shape, vector: int) -> Any:
    """The part of a broadcast's tiling that does not depend on the result's first size.

    It is None if the shapes do not broadcast.
    """
    try:
        shape = checks.broadcast("", "", a, b)
    except ValueError:
        return None
    out, x, y = (broadcast_strides(each, dense_strides(each), shape) for each in (shape, a, b))
    space, _, cols, layouts = tiling.arrange(shape, out, x, y, vector)
    layout_class = space, cols and cols % vector == 0, *(each[3] for each in layouts)
    axes = [axis for each in layouts for composite in each[:3] for axis in composite]
    numbers = *shape[1:], *out, *(number for axis in axes for number in axis)
    return space, cols, math.prod(shape[1:]), layout_class, numbers
