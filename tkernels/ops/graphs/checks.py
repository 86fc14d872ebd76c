"""What the message passing operators accept, and what they return."""

import functools

import torch
from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.scatter import arguments as scatter_arguments
from tkernels.ops.scatter import checks as scatter_checks
from tkernels.ops.scatter.sorted_index import SortedIndex
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result
from tkernels.runtime.groups import grouped

FN = "gather_scatter"
REDUCTIONS = ("sum", "mean", "max", "min", "add", "amax", "amin")
ACTIVATIONS = (None, "relu")


def operands(x: Tensor, weight: Tensor | None, edge: Tensor | None, activation: str | None) -> None:
    checks.option(FN, "activation", activation, ACTIVATIONS)
    is_plain = weight is None and edge is None and activation is None
    checks.tensor(FN, "x", x, scatter_checks.DTYPES if is_plain else dtypes.FLOATS)
    checks.min_rank(FN, "x", x, 1, "[nodes, ...]")
    for name, given in (("weight", weight), ("edge", edge)):
        if given is not None:
            checks.tensor(FN, name, given, dtypes.FLOATS)


def edges_of(
    fn: str,
    source: Tensor | SortedIndex,
    target: Tensor | SortedIndex,
    n_sources: int,
    n_targets: int | None,
    size_names: tuple[str, str],
    out_of_range: str,
    deterministic: bool | None,
) -> tuple[Edges, int | None]:
    """The edges, and the number of targets if known. An error calls the sizes `size_names`."""
    unpack = scatter_arguments.unpack
    source, _, source_range, by_source = unpack(fn, source, n_sources, out_of_range, size_names[0])
    target, n_targets, target_range, by_target = unpack(
        fn, target, n_targets, out_of_range, size_names[1]
    )
    for name, index in (("source", source), ("target", target)):
        checks.tensor(fn, name, index, dtypes.INDICES)
        checks.rank(fn, name, index, 1, "[edges]")
    if source.shape[0] != target.shape[0]:
        raise ValueError(
            f"{fn}: target must have shape {list(source.shape)} like source, "
            f"got {list(target.shape)}"
        )
    deterministic = scatter_arguments.is_deterministic(deterministic)
    edges = Edges(source, target, *by_source, *by_target, source_range, target_range, deterministic)
    return edges, n_targets


def edges_fit(fn: str, edges: Edges, n_sources: int, n_targets: int) -> None:
    """Refuse options and sorted indices that do not suit that many nodes."""
    n_edges = edges.source.shape[0]
    for end, size in ((edges, n_sources), (edges.reversed(), n_targets)):
        checks.option(fn, "out_of_range", end.source_range, scatter_checks.OUT_OF_RANGE)
        if end.source_order is not None:
            sorting = end.source_order, end.source_offsets
            scatter_checks.sorted_like(fn, end.source, n_edges, size, *sorting)
    scatter_checks.slot_count(fn, n_targets)
    checks.axis_limit(fn, "the number of edges", n_edges)


def promoted(*tensors: Tensor | None) -> torch.dtype:
    return functools.reduce(torch.promote_types, [x.dtype for x in tensors if x is not None])


def gradients(wanted: str, like: Tensor, **inputs: Tensor | None) -> list[Result]:
    """Of a backward operator. One whose name is not among the words of `wanted` is empty."""
    return [
        Result(tuple(x.shape), x.dtype, x.device)
        if x is not None and name in wanted.split()
        else Result((0,), like.dtype, like.device)
        for name, x in inputs.items()
    ]


def _reduction(
    x: Tensor, weight: Tensor | None, edge: Tensor | None, edges: Edges, dim_size: int, reduce: str
) -> list[Result]:
    """The result, and the counts of a mean."""
    whole = [edges.source.shape[0], *x.shape[1:]]
    by_head = whole[: max(x.ndim - 1, 1)]
    if weight is not None and list(weight.shape) != (whole if weight.ndim == x.ndim else by_head):
        raise ValueError(
            f"{FN}: weight must have shape {by_head} for x of shape {list(x.shape)}, "
            f"{f'or {whole}, ' if x.ndim > 1 else ''}got {list(weight.shape)}"
        )
    if edge is not None and list(edge.shape) != whole:
        raise ValueError(
            f"{FN}: edge must have shape {whole} for x of shape {list(x.shape)}, "
            f"got {list(edge.shape)}"
        )
    edges_fit(FN, edges, x.shape[0], dim_size)
    scatter_checks.averages_numbers(FN, "x", x, reduce)
    names = "x", "source", "target", "weight", "edge"
    device = checks.same_device(FN, names, x, edges.source, edges.target, weight, edge)
    return [
        Result((dim_size, *x.shape[1:]), promoted(x, weight, edge), device),
        Result((dim_size if reduce == "mean" else 0,), torch.int32, device),
    ]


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
) -> list[Result]:
    out, counts = _reduction(x, weight, None, edges, dim_size, reduce)
    return [out._replace(dtype=torch.int32) if term == "is_best" else out, counts]


@grouped
def edge_dot(
    at_source: Tensor,
    at_target: Tensor,
    best: Tensor | None,
    weight: Tensor | None,
    edges: Edges,
    is_summed: bool = True,
) -> list[Result]:
    shape = edges.source.shape[0], *at_source.shape[1 : -1 if is_summed else None]
    return [Result(shape, promoted(at_source, at_target), at_source.device)]


@grouped
def gather_add_scatter(
    x: Tensor,
    weight: Tensor | None,
    features: Tensor,
    edges: Edges,
    dim_size: int,
    reduce: str,
    activation: str | None,
) -> list[Result]:
    return _reduction(x, weight, features, edges, dim_size, reduce)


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
) -> list[Result]:
    return gradients(wanted, grad, x=x, weight=weight, edge=features)
