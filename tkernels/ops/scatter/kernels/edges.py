"""Rows that are a graph's edges: each has a *source*, whose row it loads in place of its own.

The term of an edge takes its weight, or None, then the operands of its source and of its slot, all
in the dtypes in which they are stored. An edge whose source is out of range is dropped.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.slots import DROPPED, Tiling, tile
from tkernels.ops.scatter.kernels.terms import Operands
from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided


class Edges(NamedTuple):
    head_width: Any  # a power of two: so many columns, from any multiple of it, share a weight
    sources: Any  # a Slots
    per_source: Any


@triton.jit
def _load(
    view: Strided, row: tl.tensor, wanted: tl.tensor, tiling: Tiling,
    COLS: tl.constexpr, SHARED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """This program's columns of each row, with one load for every SHARED of them."""
    ROWS: tl.constexpr = row.shape[0]
    if len(view.cols) == 0:
        x = tl.load(address(view, 0, row, 0), wanted, 0)
    else:
        col = tile(tiling, ROWS, COLS // SHARED)[1] * SHARED
        x = tl.load(address(view, 0, row, col), wanted & (col < tiling.n_cols), 0)
        if SHARED > 1:
            x = x[:, :, None].broadcast_to(ROWS, COLS // SHARED, SHARED).reshape(ROWS, COLS)
    return x


@triton.jit
def evaluate(
    TERM: tl.constexpr, operands: Operands, edge: tl.tensor, source: tl.tensor, slot: tl.tensor,
    tiling: Tiling, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Where `source` is DROPPED nothing is loaded, and the value means nothing."""
    has_source, arguments = source != DROPPED, ()
    for i in tl.static_range(len(operands.edges.per_source)):
        arguments += (_load(operands.edges.per_source[i], source, has_source, tiling, COLS, 1),)  # type: ignore[assignment]
    for i in tl.static_range(len(operands.per_slot)):
        has_both = has_source & (slot != DROPPED)
        arguments += (_load(operands.per_slot[i], slot, has_both, tiling, COLS, 1),)  # type: ignore[assignment]
    if len(operands.per_row) > 0:
        SHARED: tl.constexpr = min(operands.edges.head_width, COLS)
        value = TERM(_load(operands.per_row[0], edge, has_source, tiling, COLS, SHARED), *arguments)
    else:
        value = TERM(None, *arguments)
    return tl.broadcast_to(value, [edge.shape[0], COLS])


@triton.jit
def one(weight: None) -> tl.tensor:
    return tl.full([], 1, tl.int32)
