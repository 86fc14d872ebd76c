"""Message passing in plain torch, a chunk of edges at a time: the CPU path and the definition."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs import checks
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import FORMULAS, is_best, widen
from tkernels.ops.scatter import reference as scatter

CHUNK_VALUES = 2**17
"""The values of the messages that exist at once: few enough to stay in a core's cache."""


def _kept(edges: Edges, n_sources: int, n_targets: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The two ends of the edges that are not skipped, and which those are unless they are all."""
    source, target = edges.source, edges.target
    if scatter.all_within(source, n_sources) and scatter.all_within(target, n_targets):
        return source, target.long(), None
    source = scatter.resolve(checks.FN, "source", source, n_sources, edges.source_range)
    target = scatter.resolve(checks.FN, "target", target, n_targets, edges.target_range)
    (kept,) = ((source >= 0) & (target >= 0)).nonzero(as_tuple=True)
    return source[kept], target[kept], kept


def _chunks(n_edges: int, x: Tensor) -> Iterator[slice]:
    step = max(CHUNK_VALUES // max(math.prod(x.shape[1:]), 1), 1)
    return (slice(first, first + step) for first in range(0, n_edges, step))


def _leading(x: Tensor, rank: int) -> Tensor:
    return x[(..., *[None] * (rank - x.ndim))]


def gather_scatter(
    x: Tensor, weight: Tensor | None, at_source: Tensor | None, at_target: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor]:
    edges, (dim_size, reduce, term) = Edges(*rest[:-3]), rest[-3:]
    out, _ = checks.gather_scatter(x, weight, at_source, at_target, *rest)
    source, target, kept = _kept(edges, len(x), dim_size)
    if weight is not None:
        weight = _leading(weight if kept is None else weight[kept], x.ndim)
    operands = [(x, source), (at_source, source), (at_target, target)]
    present = [(_leading(rows, x.ndim), end) for rows, end in operands if rows is not None]

    def contributions() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in _chunks(len(source), x):
            rows = [scatter.select(each, end[chunk]) for each, end in present]
            yield target[chunk], FORMULAS[term](weight if weight is None else weight[chunk], *rows)

    total, counts = scatter.reduce_chunks(out.shape, out.dtype, target, contributions(), reduce)
    return total, counts.int() if reduce == "mean" else torch.empty(0, dtype=torch.int32)


def edge_dot(
    at_source: Tensor, at_target: Tensor, best: Tensor | None, weight: Tensor | None, *rest: Any
) -> Tensor:
    (result,) = checks.edge_dot(at_source, at_target, best, weight, *rest)
    source, target, kept = _kept(Edges(*rest), len(at_source), len(at_target))
    if weight is not None:
        weight = _leading(weight if kept is None else weight[kept], at_source.ndim)
    dots = torch.empty((len(source), *result.shape[1:]), dtype=result.dtype)
    for chunk in _chunks(len(source), at_source):
        x = at_source.index_select(0, source[chunk])
        products = widen(x) * widen(at_target.index_select(0, target[chunk]))
        if best is not None and weight is not None:
            products = products.where(is_best(weight[chunk], x, best[target[chunk]]), 0)
        dots[chunk] = products.sum(-1) if x.ndim > 1 else products
    return dots if kept is None else dots.new_zeros(result.shape).index_copy_(0, kept, dots)
