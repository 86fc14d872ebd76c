"""The gradients that each edge has to itself: of its weight, and of its features."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.graphs.kernels.terms import activated, is_best, share_if_active
from tkernels.ops.scatter.kernels.edges import Edge
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, is_within, slot_of
from tkernels.ops.scatter.kernels.terms import widen
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


class Rows(NamedTuple):
    """Each is a Strided of nodes or edges x heads x features. All but two may be None."""

    x: Any
    share: Any  # of the gradient, for each edge of a target
    best: Any  # the result of a max or min: only the messages that equal it get their share
    weight: Any
    features: Any


class Gradients(NamedTuple):
    """Likewise. A weight has the first if it is a head's, and the second if it is a feature's."""

    summed_weight: Any
    weight: Any
    features: Any


@triton.jit
def _of_edge(
    view: Strided,
    edge: tl.tensor,
    head: tl.tensor,
    feature: tl.tensor,
    kept: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    if len(view.cols) == 0:  # one value for all the features
        value = tl.load(address(view, edge, head, 0), kept, 0)
    else:
        value = tl.load(address(view, edge, head, feature), mask, 0)
    return value


@triton.jit
def _gradients(own: Edge, x: tl.tensor, share: tl.tensor, best: tl.tensor | None) -> tl.tuple:
    """Of a weight for each feature, and of the edge's features."""
    of_weight, of_features = activated(own, x) * widen(share), share_if_active(own, share, x)
    if best is not None:
        wins = is_best(own, x, best)
        of_weight, of_features = tl.where(wins, of_weight, 0), tl.where(wins, of_features, 0)
    return of_weight, of_features


@triton.jit
def _store(
    view: Strided,
    edge: tl.tensor,
    head: tl.tensor,
    feature: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(address(view, edge, head, feature), convert(value, view.ptr.dtype.element_ty), mask)


@triton.jit
def edge_gradients_kernel(
    gradients: Gradients,
    rows: Rows,
    sources: Slots,
    targets: Slots,
    order: Strided | None,
    heads: Divisor,
    n_features: tl.tensor,
    ACTIVATION: tl.constexpr,
    DTYPE: tl.constexpr,
    PAIRS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """A program takes some (edge, head) pairs, and computes in DTYPE. A dropped edge gets 0.

    In the `order` of either end, neighbouring edges read the same row there, which stays in cache.
    """
    edge, head = divide(program_index(n_features) * PAIRS + tl.arange(0, PAIRS)[:, None], heads)
    real = edge < sources.n_rows
    if order is not None:
        listed = tl.load(address(order, 0, edge, 0), real, 0)
        real &= is_within(listed, sources.n_rows)
        edge = listed.to(edge.dtype)
    source, target = slot_of(sources, edge, real), slot_of(targets, edge, real)
    kept = (source != DROPPED) & (target != DROPPED)

    total = tl.zeros([PAIRS, FEATURES], DTYPE)
    for first in range(0, n_features, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, :]
        mask, stored = kept & (feature < n_features), real & (feature < n_features)
        x = tl.load(address(rows.x, source, head, feature), mask, 0)
        share = tl.load(address(rows.share, target, head, feature), mask, 0)
        weight, features = None, None
        if rows.weight is not None:
            weight = _of_edge(rows.weight, edge, head, feature, kept, mask)
        if rows.features is not None:
            features = _of_edge(rows.features, edge, head, feature, kept, mask)
        best = None
        if rows.best is not None:
            best = tl.load(address(rows.best, target, head, feature), mask, 0)
        of_weight, of_features = _gradients(Edge(weight, features, ACTIVATION), x, share, best)
        total += of_weight
        if gradients.weight is not None:
            _store(gradients.weight, edge, head, feature, of_weight, stored)
        if gradients.features is not None:
            _store(gradients.features, edge, head, feature, of_features, stored)
    if gradients.summed_weight is not None:
        _store(gradients.summed_weight, edge, head, 0, tl.sum(total, 1, keep_dims=True), real)
