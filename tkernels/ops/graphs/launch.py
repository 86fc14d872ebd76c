"""The launches of message passing. A reduction is a scatter whose term loads its source's row."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs import configs
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import FORMULAS, Edge, leading
from tkernels.ops.graphs.kernels import per_edge, terms
from tkernels.ops.scatter import strategies
from tkernels.ops.scatter.problem import EdgeOperands, ScatterProblem, Term, column, slots_of
from tkernels.runtime import dtypes, layout
from tkernels.runtime.autograd import only_wanted
from tkernels.runtime.call import Call
from tkernels.runtime.groups import grouped
from tkernels.runtime.layout import VECTOR_BYTES, Strided, cdiv, divisor

_TERMS = {name: getattr(terms, name) for name in FORMULAS}


def reduce_edges(
    call: Call,
    out: Tensor,
    edges: Edges,
    term: Any,
    own: Edge,
    per_source: Sequence[Tensor | None],
    per_target: Sequence[Tensor | None] = (),
    reduce: str = "add",
    counts: Tensor | None = None,
) -> None:
    """Reduce a term of `kernels/terms.py` into the edges' targets, the rows of `out`.

    `own` is what the edges have of their own. The term's other operands are those that are not
    None, and the first of them has a whole row for each source.
    """
    x, *others = [rows for rows in per_source if rows is not None]
    shape, sorting = (*edges.source.shape, *x.shape[1:]), (edges.target_order, edges.target_offsets)
    problem = ScatterProblem.along(
        call, x.dtype, shape, edges.target, 0, out.shape[0], edges.target_range, *sorting
    )
    out, x, reduce = strategies.simplify(out, x, reduce)
    sources = slots_of(call, edges.source, x.shape[0], edges.source_range)
    bound = Term(
        term,
        per_slot=[problem.per_slot(rows) for rows in per_target if rows is not None],
        edges=EdgeOperands(
            sources,
            [(rows, x.shape) for rows in (x, *others)],
            own.weight,
            own.features,
            own.activation,
        ),
    )
    counts = counts if reduce == "mean" else None
    strategies.reduce_term(problem, out, bound, reduce, edges.deterministic, counts=counts)


def _edge_gradients(
    call: Call,
    grad_weight: Tensor | None,
    grad_features: Tensor | None,
    edges: Edges,
    own: Edge,
    x: Tensor,
    share: Tensor,
    best: Tensor | None,
) -> None:
    is_summed = grad_weight is not None and (grad_weight.ndim < x.ndim or x.ndim == 1)
    weights = (grad_weight, None) if is_summed else (None, grad_weight)
    gradients, rows = (*weights, grad_features), (x, share, best, own.weight, own.features)
    given = [each for each in (*gradients, *rows) if each is not None]
    vector = VECTOR_BYTES // max([each.itemsize for each in given if each.ndim == x.ndim])
    feature_axis = max(x.ndim - 1, 1)
    n_heads, n_features = math.prod(x.shape[1:feature_axis]), math.prod(x.shape[feature_axis:])

    def by_head(x: Tensor | None) -> Strided | None:
        call.key.append(x is None)
        if x is None:
            return None
        axes = [0], range(1, feature_axis), range(feature_axis, x.ndim)
        return call.view(x, layout.strided(x.shape, x.stride(), *axes, vector))

    order = edges.source_order if edges.target_order is None else edges.target_order
    args = (
        per_edge.Gradients(*map(by_head, gradients)),
        per_edge.Rows(*map(by_head, rows)),
        slots_of(call, edges.source, x.shape[0], edges.source_range),
        slots_of(call, edges.target, share.shape[0], edges.target_range),
        None if order is None else column(call, order),
        divisor(n_heads),
        call.index(n_features, vector),
    )
    config = configs.per_edge(n_features, vector)
    pairs, features, warps = config["PAIRS"], config["FEATURES"], config["num_warps"]
    constants = own.activation, dtypes.working_float(*[y.dtype for y in given]), pairs, features
    programs = cdiv(edges.source.shape[0] * n_heads, pairs)
    call.launch(per_edge.edge_gradients_kernel, programs, warps, args, *constants)


@grouped
def gather_scatter(
    call: Call,
    out: Tensor,
    counts: Tensor,
    x: Tensor,
    weight: Tensor | None,
    at_source: Tensor | None,
    at_target: Tensor | None,
    edges: Edges,
    dim_size: int,
    reduce: str,
    term: str,
) -> None:
    own = Edge(weight)
    reduce_edges(call, out, edges, _TERMS[term], own, (x, at_source), [at_target], reduce, counts)


@grouped
def edge_dot(
    call: Call,
    out: Tensor,
    at_source: Tensor,
    at_target: Tensor,
    best: Tensor | None,
    weight: Tensor | None,
    edges: Edges,
    is_summed: bool,
) -> None:
    _edge_gradients(call, out, None, edges, Edge(weight), at_source, at_target, best)


@grouped
def gather_add_scatter(
    call: Call,
    out: Tensor,
    counts: Tensor,
    x: Tensor,
    weight: Tensor | None,
    features: Tensor,
    edges: Edges,
    dim_size: int,
    reduce: str,
    activation: str | None,
) -> None:
    own = Edge(weight, features, activation)
    reduce_edges(call, out, edges, terms.message, own, [x], (), reduce, counts)


def _divide_among(share: Tensor, grad: Tensor, counts: Tensor) -> None:
    share.copy_(grad).div_(leading(counts.clamp(min=1), grad.ndim))


@grouped
def gather_add_scatter_backward(
    call: Call,
    grad_x: Tensor,
    grad_weight: Tensor,
    grad_features: Tensor,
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
) -> None:
    own, share, names = Edge(weight, features, activation), grad, wanted.split()
    call.key += wanted, best is None, counts is None
    if best is not None:
        counts = call.empty(tuple(grad.shape), torch.int32)
        reduce_edges(call, counts, edges, terms.is_best, own, [x], [best])
    if counts is not None:
        share = call.empty(tuple(grad.shape), dtypes.working_float(grad.dtype))
        call.torch_step(_divide_among, [share], [grad, counts])
    if "x" in names:
        if best is None and activation is None:  # then the features need not be read again
            reduce_edges(call, grad_x, edges.reversed(), terms.message, Edge(weight), [share])
        else:
            term = terms.share_if_active if best is None else terms.share_if_best
            reduce_edges(call, grad_x, edges.reversed(), term, own, (share, best), [x])
    if "weight" in names or "edge" in names:
        of_weight, of_features = only_wanted(
            wanted, ("weight", "edge"), (grad_weight, grad_features)
        )
        _edge_gradients(call, of_weight, of_features, edges, own, x, share, best)
