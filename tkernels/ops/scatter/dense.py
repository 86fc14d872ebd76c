"""Size functions, for the short path of `runtime/dense.py`: a graph's rows, reduced by atomics."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.ops.scatter import configs
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.ops.scatter.problem import VECTOR
from tkernels.ops.scatter.strategies import needs_order, sum_or_max
from tkernels.runtime.call import Call
from tkernels.runtime.dense import MAX_ELEMENTS, Sizes
from tkernels.runtime.layout import cdiv, divisor
from tkernels.tuning import configure

_INDEX_ROWS = configs.INDICES_ONLY["ROWS"]


def tiles(
    call: Call,
    tuned_as: str,
    dtype: torch.dtype,
    index: Tensor,
    n_rows: int,
    n_slots: int,
    features: Sequence[int],
    operands: int = 1,
) -> Sizes:
    """For passes over `[n_rows, *features]` and `[n_slots, *features]`."""
    cols = math.prod(features)
    if n_rows < 2 or n_slots < 2 or not 0 < (n_rows + n_slots) * cols < MAX_ELEMENTS:
        return None
    if index.shape != (n_rows,) or len(features) > 2 or (len(features) == 2 and 1 in features):
        return None
    if tuned_as != "gather" and n_slots * cols * 8 > configs.SLAB_BYTES:  # it may go by slabs
        return None
    config = configure(call, configs.tile_space(tuned_as, n_rows, n_slots), dtype, n_rows, cols)
    height, width, warps = config["ROWS"], config["COLS"], config["num_warps"]
    col_tiles = cdiv(cols, width)
    return (cols == 1, cols % VECTOR == 0, height, width, warps), (
        n_rows,
        n_slots,
        cols,
        *features,
        divisor(col_tiles),
        cdiv(n_rows, height) * col_tiles,
        cdiv(n_slots, height) * col_tiles,
        cdiv(n_rows, configs.atomics(height, width, warps, True, operands).height) * col_tiles,
        cdiv(n_rows, configs.atomics(height, width, warps, False, operands).height) * col_tiles,
        cdiv(n_rows, _INDEX_ROWS),
    )


def scatter(
    call: Call,
    dtype: torch.dtype,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Sizes:
    n_rows, *features = src.shape
    if dim or order is not None or needs_order(dtype, reduce, deterministic):
        return None
    return tiles(call, sum_or_max(dtype, reduce), dtype, index, n_rows, dim_size, features)


def scatter_arg(
    call: Call,
    _: torch.dtype,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Sizes:
    if dim or order is not None:
        return None
    n_rows, *features = src.shape
    return tiles(call, "max", src.dtype, index, n_rows, dim_size, features)


def scatter_exp(
    call: Call,
    dtype: torch.dtype,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    function: str,
    deterministic: bool,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Sizes:
    if dim or order is not None or deterministic:
        return None
    n_rows, *features = src.shape
    return tiles(call, "softmax", dtype, index, n_rows, dim_size, features)


def have_shape(shape: tuple[int, ...], *operands: Tensor | None) -> bool:
    for x in operands:  # noqa: SIM110 (a generator would cost as much as the comparisons)
        if x is not None and x.shape != shape:
            return False
    return True


def scatter_term(
    call: Call,
    dtype: torch.dtype,
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor | None,
    dim: int,
    dim_size: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Sizes:
    like, reduce = index if a is None else a, FORMULAS[name].reduce
    if dim or order is not None or needs_order(dtype, reduce, deterministic):
        return None
    n_rows, *features = shape = like.shape
    if not (have_shape(shape, b) and have_shape((dim_size, *features), p)):
        return None
    operands = (a is not None) + (b is not None) + (p is not None)
    return tiles(
        call, sum_or_max(dtype, reduce), like.dtype, index, n_rows, dim_size, features, operands
    )


def gather_term(
    call: Call,
    dtype: torch.dtype,
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor,
    q: Tensor | None,
    dim: int,
    length: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Sizes:
    n_slots, *features = shape = p.shape
    if dim or not (have_shape((length, *features), a, b) and have_shape(shape, q)):
        return None
    return tiles(call, "gather", dtype, index, length, n_slots, features)
