"""Rows that are a graph's edges: each has a *source*, whose row it loads in place of its own.

The term of an edge takes an `Edge`, then the operands of its source and of its slot. An edge whose
source is out of range is dropped. Zeros are loaded for it, of which a term in floats must make 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.slots import DROPPED, Tiling, pass_round, tile
from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided


class Edge(NamedTuple):
    """What an edge has of its own. Each may be None."""

    weight: Any
    features: Any
    activation: Any  # "relu", or the negative slope of a leaky one


class EdgeViews(NamedTuple):
    own: Any  # an Edge, whose tensors are Strided
    sources: Any  # a Slots
    per_source: Any
    head_width: Any  # a power of two: so many columns, from any multiple of it, share a weight


@triton.jit
def _load(
    view: Strided,
    row: tl.tensor,
    wanted: tl.tensor,
    tiling: Tiling,
    COLS: tl.constexpr,
    SHARED: tl.constexpr = 1,
) -> tl.tensor:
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
def weights_of(
    edges: EdgeViews, batch: tl.tuple, sources: tl.tuple, COUNT: tl.constexpr
) -> tl.tuple:
    """Loaded side by side like indices, and passed round. Empty unless each serves a whole row."""
    weights: tl.tuple = ()
    if edges.own.weight is not None and len(edges.own.weight.cols) == 0:
        for i in tl.static_range(len(batch)):
            weights += (
                tl.load(address(edges.own.weight, 0, batch[i], 0), sources[i] != DROPPED, 0),
            )
        weights = pass_round(weights, 0, COUNT)
    return weights


@triton.jit
def evaluate(
    TERM: tl.constexpr,
    edges: EdgeViews,
    edge: tl.tensor,
    source: tl.tensor,
    of_slot: tl.tuple,
    tiling: Tiling,
    COLS: tl.constexpr,
    loaded: tl.tuple,
) -> tl.tensor:
    """`loaded` holds the edge's weight if that is from `weights_of`, and is empty otherwise."""
    has_source, weight, features = source != DROPPED, None, None
    arguments: tl.tuple = ()
    for i in tl.static_range(len(edges.per_source)):
        arguments += (_load(edges.per_source[i], source, has_source, tiling, COLS),)
    if len(loaded) > 0:
        weight = loaded[0]
    elif edges.own.weight is not None:
        SHARED: tl.constexpr = min(edges.head_width, COLS)
        weight = _load(edges.own.weight, edge, has_source, tiling, COLS, SHARED)
    if edges.own.features is not None:
        features = _load(edges.own.features, edge, has_source, tiling, COLS)
    value = TERM(Edge(weight, features, edges.own.activation), *(arguments + of_slot))
    return tl.broadcast_to(value, [edge.shape[0], COLS])


@triton.jit
def one(edge: Edge) -> tl.tensor:
    return tl.full([], 1, tl.int32)
