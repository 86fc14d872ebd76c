"""Message passing in plain torch, a chunk of edges at a time: the CPU path and the definition."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tkernels.ops.graphs import checks, formulas
from tkernels.ops.graphs.chunks import Chunk, KeptEdges
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import FORMULAS, Edge, leading, widen
from tkernels.ops.scatter import reference as scatter
from tkernels.runtime.autograd import only_wanted
from tkernels.runtime.groups import grouped


def _own(own: Edge, chunk: Chunk, rank: int) -> Edge:
    weight, features = (x if x is None else leading(x[chunk.edge], rank) for x in own[:2])
    return Edge(weight, features, own.activation)


def _reduce(
    dtype: torch.dtype,
    n_targets: int,
    edges: Edges,
    term: Callable[..., Tensor],
    own: Edge,
    per_source: Sequence[Tensor | None],
    per_target: Sequence[Tensor | None] = (),
    reduce: str = "add",
) -> tuple[Tensor, Tensor]:
    """The result, and the counts of a mean. It is the twin of `launch.reduce_edges`."""
    x, *others = [rows for rows in per_source if rows is not None]
    of_sources = [x, *[leading(rows, x.ndim) for rows in others]]
    of_targets = [rows for rows in per_target if rows is not None]
    kept = KeptEdges(checks.FN, edges, len(x), n_targets)

    def contributions() -> Iterator[tuple[Tensor, Tensor]]:
        for chunk in kept.chunks(x):
            rows = [scatter.select(each, chunk.source) for each in of_sources]
            rows += [scatter.select(each, chunk.target) for each in of_targets]
            yield chunk.target, term(_own(own, chunk, x.ndim), *rows)

    shape = n_targets, *x.shape[1:]
    total, counts = scatter.reduce_chunks(shape, dtype, kept.target, contributions(), reduce)
    return total, counts.int() if reduce == "mean" else torch.empty(0, dtype=torch.int32)


def _edge_gradients(
    grad_weight: Tensor | None,
    grad_features: Tensor | None,
    edges: Edges,
    own: Edge,
    x: Tensor,
    share: Tensor,
    best: Tensor | None,
) -> None:
    kept = KeptEdges(checks.FN, edges, len(x), len(share))
    kept.clear_skipped(grad_weight, grad_features)
    for chunk in kept.chunks(x):
        edge = _own(own, chunk, x.ndim)
        sent, received = x.index_select(0, chunk.source), share.index_select(0, chunk.target)
        wins = None if best is None else formulas.is_best(edge, sent, best[chunk.target])
        if grad_weight is not None:
            value = formulas.activated(edge, sent) * widen(received)
            value = value if wins is None else value.where(wins, 0)
            value = value.sum(-1) if grad_weight.ndim < x.ndim else value
            grad_weight[chunk.edge] = value.to(grad_weight.dtype)
        if grad_features is not None:
            value = formulas.share_if_active(edge, received, sent)
            value = value if wins is None else value.where(wins, 0)
            grad_features[chunk.edge] = value.to(grad_features.dtype)


@grouped
def gather_scatter(
    x: Tensor,
    weight: Tensor | None,
    at_source: Tensor | None,
    at_target: Tensor | None,
    edges: Edges,
    dim_size: int,
    reduce: str,
    term: str,
) -> tuple[Tensor, Tensor]:
    dtype = torch.int32 if term == "is_best" else checks.promoted(x, weight)
    operands = Edge(weight), (x, at_source), [at_target]
    return _reduce(dtype, dim_size, edges, FORMULAS[term], *operands, reduce)


@grouped
def edge_dot(
    at_source: Tensor,
    at_target: Tensor,
    best: Tensor | None,
    weight: Tensor | None,
    edges: Edges,
    is_summed: bool,
) -> Tensor:
    out = checks.edge_dot(at_source, at_target, best, weight, *edges, is_summed)[0].empty()
    _edge_gradients(out, None, edges, Edge(weight), at_source, at_target, best)
    return out


@grouped
def gather_add_scatter(
    x: Tensor,
    weight: Tensor | None,
    features: Tensor,
    edges: Edges,
    dim_size: int,
    reduce: str,
    activation: str | None,
) -> tuple[Tensor, Tensor]:
    dtype, own = checks.promoted(x, weight, features), Edge(weight, features, activation)
    return _reduce(dtype, dim_size, edges, formulas.message, own, [x], (), reduce)


@grouped
def gather_add_scatter_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    features: Tensor,
    best: Tensor | None,
    counts: Tensor | None,
    edges: Edges,
    reduce: str,
    activation: str | None,
    wanted: str,
) -> tuple[Tensor, Tensor, Tensor]:
    results = checks.gradients(wanted, grad, x=x, weight=weight, edge=features)
    grad_x, grad_weight, grad_features = (result.empty() for result in results)
    own, names = Edge(weight, features, activation), wanted.split()
    if best is not None:
        counts, _ = _reduce(torch.int32, len(grad), edges, formulas.is_best, own, [x], [best])
    share = grad if counts is None else widen(grad) / leading(counts.clamp(min=1), grad.ndim)
    if "x" in names:
        term = formulas.share_if_active if best is None else formulas.share_if_best
        grad_x, _ = _reduce(x.dtype, len(x), edges.reversed(), term, own, (share, best), [x])
    if "weight" in names or "edge" in names:
        of_weight, of_features = only_wanted(
            wanted, ("weight", "edge"), (grad_weight, grad_features)
        )
        _edge_gradients(of_weight, of_features, edges, own, x, share, best)
    return grad_x, grad_weight, grad_features
