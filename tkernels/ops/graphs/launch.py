"""The launches of message passing. A reduction is a scatter whose term loads its source's row."""

import math
from typing import Any

from torch import Tensor

from tkernels.ops.graphs import configs
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.kernels import dot, terms
from tkernels.ops.scatter import strategies
from tkernels.ops.scatter.problem import Problem, Term, column, slots_of
from tkernels.runtime import layout
from tkernels.runtime.call import Call
from tkernels.runtime.layout import VECTOR_BYTES, Strided, cdiv, divisor

_TERMS = {
    term.__name__: term
    for term in (terms.message, terms.mean_share, terms.is_best, terms.share_if_best)
}


def gather_scatter(
    call: Call, out: Tensor, counts: Tensor, x: Tensor, weight: Tensor | None,
    at_source: Tensor | None, at_target: Tensor | None, *rest: Any,
) -> None:  # fmt: skip
    edges, (dim_size, reduce, name) = Edges(*rest[:-3]), rest[-3:]
    problem = Problem.along(
        call, x.dtype, (*edges.source.shape, *x.shape[1:]), edges.target, 0, dim_size,
        edges.target_range, edges.target_order, edges.target_offsets,
    )  # fmt: skip
    out, x, reduce = strategies.simplify(out, x, reduce)
    term = Term(
        _TERMS[name],
        [] if weight is None else [problem.per_row(weight)],
        [] if at_target is None else [problem.per_slot(at_target)],
        [(rows, x.shape) for rows in (x, at_source) if rows is not None],
        slots_of(call, edges.source, x.shape[0], edges.source_range),
    )
    counted = counts if reduce == "mean" else None
    strategies.reduce_term(problem, out, term, reduce, edges.deterministic, counts=counted)


def edge_dot(
    call: Call, out: Tensor, at_source: Tensor, at_target: Tensor,
    best: Tensor | None, weight: Tensor | None, *rest: Any,
) -> None:  # fmt: skip
    edges, head_axes = Edges(*rest), range(1, out.ndim)
    n_features = at_source.shape[-1] if at_source.ndim > 1 else 1
    vector = VECTOR_BYTES // max(at_source.itemsize, at_target.itemsize)

    def by_head(x: Tensor | None) -> Strided | None:
        if x is None:
            return None
        axes = [0], head_axes, range(out.ndim, x.ndim)
        return call.view(x, layout.strided(x.shape, x.stride(), *axes, vector))

    order = edges.source_order if edges.target_order is None else edges.target_order
    args = (
        out, dot.Rows(*map(by_head, (at_source, at_target, best, weight))),
        slots_of(call, edges.source, at_source.shape[0], edges.source_range),
        slots_of(call, edges.target, at_target.shape[0], edges.target_range),
        None if order is None else column(call, order),
        divisor(math.prod(out.shape[1:])), call.index(n_features, vector),
    )  # fmt: skip
    config = configs.dot(n_features, vector)
    pairs, features, warps = config["PAIRS"], config["FEATURES"], config["num_warps"]
    call.launch(dot.edge_dot_kernel, cdiv(out.numel(), pairs), warps, args, pairs, features)
