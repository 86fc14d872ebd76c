"""What the message passing operators accept, and what they return."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.scatter import checks as scatter_checks
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result

FN = "gather_scatter"
REDUCTIONS = ("sum", "mean", "max", "min", "add", "amax", "amin")


def nodes(x: Tensor, weight: Tensor | None) -> None:
    checks.tensor(FN, "x", x, scatter_checks.DTYPES if weight is None else dtypes.FLOATS)
    checks.min_rank(FN, "x", x, 1, "[nodes, ...]")
    if weight is not None:
        checks.tensor(FN, "weight", weight, dtypes.FLOATS)


def ends(source: Tensor, target: Tensor) -> None:
    for name, index in (("source", source), ("target", target)):
        checks.tensor(FN, name, index, dtypes.INDICES)
        checks.rank(FN, name, index, 1, "[edges]")
    if source.shape[0] != target.shape[0]:
        raise ValueError(
            f"{FN}: target must have shape {list(source.shape)} like source, "
            f"got {list(target.shape)}"
        )


def gather_scatter(
    x: Tensor, weight: Tensor | None, at_source: Tensor | None, at_target: Tensor | None, *rest: Any
) -> list[Result]:
    edges, (dim_size, reduce, term) = Edges(*rest[:-3]), rest[-3:]
    n_edges = edges.source.shape[0]
    if weight is not None and list(weight.shape) != (wanted := [n_edges, *x.shape[1:-1]]):
        raise ValueError(
            f"{FN}: weight must have shape {wanted} for x of shape {list(x.shape)}, "
            f"got {list(weight.shape)}"
        )
    for out_of_range in (edges.source_range, edges.target_range):
        checks.option(FN, "out_of_range", out_of_range, scatter_checks.OUT_OF_RANGE)
    for end, size in ((edges, x.shape[0]), (edges.reversed(), dim_size)):
        if end.source_order is not None:
            sorting = end.source_order, end.source_offsets
            scatter_checks.sorted_like(FN, end.source, n_edges, size, *sorting)
    scatter_checks.slot_count(FN, dim_size)
    scatter_checks.averages_numbers(FN, "x", x, reduce)
    checks.axis_limit(FN, "the number of edges", n_edges)
    names = "x", "source", "target", "weight"
    device = checks.same_device(FN, names, x, edges.source, edges.target, weight)
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    return [
        Result((dim_size, *x.shape[1:]), torch.int32 if term == "is_best" else dtype, device),
        Result((dim_size if reduce == "mean" else 0,), torch.int32, device),
    ]


def edge_dot(
    at_source: Tensor, at_target: Tensor, best: Tensor | None, weight: Tensor | None, *rest: Any
) -> list[Result]:
    shape = Edges(*rest).source.shape[0], *at_source.shape[1:-1]
    dtype = torch.promote_types(at_source.dtype, at_target.dtype)
    return [Result(shape, dtype, at_source.device)]
