"""The two operators of message passing, with their gradients. Neither stores the messages.

`gather_scatter` reduces a term of `formulas.py` into the edges' targets, and `edge_dot` gives each
edge the dot product of the rows at its ends. With the term "message", the gradient of each is made
of the two, so sums and means can be differentiated any number of times. So can a max or a min, but
from its second derivative on, that is done in torch, on a row for every edge.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs import batching, checks, reference
from tkernels.ops.graphs.edges import N_TENSORS, SCHEMA, Edges
from tkernels.ops.graphs.formulas import widen
from tkernels.ops.graphs.winners import SOURCE, TARGET, Winners
from tkernels.ops.scatter import axis
from tkernels.runtime.autograd import Gradient, first_gradients
from tkernels.runtime.operator import Operator

_Gradients = tuple[Tensor | None, ...]


def _launches() -> ModuleType:
    from tkernels.ops.graphs import launch  # which imports Triton

    return launch


def _size_functions() -> ModuleType:
    from tkernels.ops.graphs import dense

    return dense


def _save(ctx: Any, edges: Edges, *tensors: Tensor | None) -> None:
    ctx.fn, ctx.options = checks.FN, tuple(edges[N_TENSORS:])
    ctx.save_for_backward(*edges[:N_TENSORS], *tensors)


def _load(ctx: Any) -> tuple[Edges, Any]:
    saved = ctx.saved_tensors
    return Edges(*saved[:N_TENSORS], *ctx.options), saved[N_TENSORS:]


def _sum(
    edges: Edges, dim_size: int, weight: Tensor | None, x: Tensor, term: str = "message",
    at_source: Tensor | None = None, at_target: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return GATHER_SCATTER(x, weight, at_source, at_target, *edges, dim_size, "add", term)[0]


def _context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Only what backward reads is saved: for a plain sum, neither `x` nor the result."""
    x, weight, at_source, at_target, *edges, _, ctx.reduce, ctx.term = inputs
    ctx.n_sources = x.shape[0]
    ctx.set_materialize_grads(False)  # or autograd would make zeros for the counts
    if ctx.term == "share_if_best":
        return _save(ctx, Edges(*edges), x, weight, at_source, at_target)
    is_extreme = ctx.reduce in ("max", "min")
    reads_x = is_extreme or ctx.needs_input_grad[1]
    _save(ctx, Edges(*edges), x if reads_x else None, weight, output[0 if is_extreme else 1])


def _share_backward(ctx: Any, grad: Tensor) -> _Gradients:
    """Of the call that gave each source its winning edges' shares, along the reversed edges."""
    edges, (share, weight, best, x) = _load(ctx)
    winners = Winners(edges.reversed(), x, weight, best)
    rows = winners.gather(grad, SOURCE)
    if weight is None:
        return first_gradients(ctx, winners.sum(rows, TARGET))
    products = rows * winners.gather(share, TARGET)
    return first_gradients(
        ctx,
        winners.sum(rows * winners.per_edge(weight), TARGET),
        products.sum(-1) if products.ndim > 1 else products,
    )


def _backward(ctx: Any, grad: Tensor | None, _: None) -> _Gradients:
    if grad is None:
        return first_gradients(ctx)
    if ctx.term == "share_if_best":
        return _share_backward(ctx, grad)
    edges, (x, weight, kept) = _load(ctx)
    wants_x, wants_weight = ctx.needs_input_grad[:2]
    term: tuple[Any, ...] = ()
    compared: tuple[Any, ...] = None, None
    if ctx.reduce in ("max", "min"):  # the messages that equal the result share its gradient
        with torch.no_grad():
            ties = _sum(edges, grad.shape[0], weight, x, "is_best", at_target=kept)
        grad = widen(grad) / ties.clamp(min=1)
        term, compared = ("share_if_best", kept, x), (kept, weight)
        del ties
    elif ctx.reduce == "mean" and (wants_weight or torch.is_grad_enabled()):
        grad = widen(grad) / axis.aligned(kept.clamp(min=1), grad.ndim, 0)
    elif ctx.reduce == "mean":
        term = "mean_share", kept
    return first_gradients(
        ctx,
        _sum(edges.reversed(), ctx.n_sources, weight, grad, *term) if wants_x else None,
        EDGE_DOT(x, grad, *compared, *edges) if wants_weight else None,
    )


def _dot_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    at_source, at_target, best, weight, *edges = inputs
    _save(ctx, Edges(*edges), at_source, at_target, best, weight)


def _dot_backward(ctx: Any, grad: Tensor) -> _Gradients:
    edges, (at_source, at_target, best, weight) = _load(ctx)
    wants_source, wants_target = ctx.needs_input_grad[:2]
    if best is not None:
        winners = Winners(edges, at_source, weight, best)
        grad = winners.per_edge(grad)
        return first_gradients(
            ctx,
            winners.sum(grad * winners.gather(at_target, TARGET), SOURCE),
            winners.sum(grad * winners.gather(at_source, SOURCE), TARGET),
        )
    return first_gradients(
        ctx,
        _sum(edges.reversed(), at_source.shape[0], grad, at_target) if wants_source else None,
        _sum(edges, at_target.shape[0], grad, at_source) if wants_target else None,
    )


GATHER_SCATTER = Operator(
    f"gather_scatter(Tensor x, Tensor? weight, Tensor? at_source, Tensor? at_target, {SCHEMA},"
    " SymInt dim_size, str reduce, str term) -> (Tensor, Tensor)",
    check=checks.gather_scatter,
    reference=reference.gather_scatter,
    launch=lambda: _launches().gather_scatter,
    size_function=lambda: _size_functions().gather_scatter,
    gradient=Gradient(_context, _backward),
    batch=batching.gather_scatter,
)
"""`at_source` and `at_target` are the term's further operands. A mean also returns its counts."""

EDGE_DOT = Operator(
    f"edge_dot(Tensor at_source, Tensor at_target, Tensor? best, Tensor? weight, {SCHEMA})"
    " -> Tensor",
    check=checks.edge_dot,
    reference=reference.edge_dot,
    launch=lambda: _launches().edge_dot,
    gradient=Gradient(_dot_context, _dot_backward),
    batch=batching.edge_dot,
)
