"""The two operators of message passing, with their gradients. Neither stores the messages.

`gather_scatter` reduces a term of `formulas.py` into the edges' targets. `edge_dot` gives each edge
the product of the rows at its ends, summed over the features unless a weight has one for each. With
the term "message", the gradient of either is made of the two, so sums and means can be
differentiated any number of times. So can a max or a min, but from its second derivative on, that
is done in torch, on a row for every edge.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs import batching, checks, reference
from tkernels.ops.graphs.edges import SCHEMA, Edges, save, saved
from tkernels.ops.graphs.formulas import leading, widen
from tkernels.ops.graphs.stored import SOURCE, TARGET, Winners
from tkernels.ops.scatter import axis
from tkernels.runtime.autograd import Gradient, first_gradients, setup_context
from tkernels.runtime.groups import grouped
from tkernels.runtime.operator import Operator

_Gradients = tuple[Tensor | None, ...]


def launches() -> ModuleType:
    from tkernels.ops.graphs import launch  # which imports Triton

    return launch


def _size_functions() -> ModuleType:
    from tkernels.ops.graphs import dense

    return dense


def reduce_messages(
    x: Tensor, weight: Tensor | None, edges: Edges, dim_size: int, reduce: str
) -> Tensor:
    """The forward call. Only gradients use the operator's further operands and its other terms."""
    out, _counts = GATHER_SCATTER(x, weight, None, None, *edges, dim_size, reduce, "message")
    return out


def _sum(
    edges: Edges,
    dim_size: int,
    weight: Tensor | None,
    x: Tensor,
    term: str = "message",
    at_source: Tensor | None = None,
    at_target: Tensor | None = None,
) -> Tensor:
    return GATHER_SCATTER(x, weight, at_source, at_target, *edges, dim_size, "add", term)[0]


@setup_context
@grouped
def _context(
    ctx: Any,
    output: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    at_source: Tensor | None,
    at_target: Tensor | None,
    edges: Edges,
    dim_size: int,
    reduce: str,
    term: str,
) -> None:
    """Only what backward reads is saved: for a plain sum, neither `x` nor the result."""
    ctx.fn, ctx.n_sources, ctx.reduce, ctx.term = checks.FN, x.shape[0], reduce, term
    ctx.set_materialize_grads(False)  # or autograd would make zeros for the counts
    if ctx.term == "share_if_best":
        return save(ctx, edges, x, weight, at_source, at_target)
    is_extreme = ctx.reduce in ("max", "min")
    reads_x = is_extreme or ctx.needs_input_grad[1]
    save(ctx, edges, x if reads_x else None, weight, output[0 if is_extreme else 1])


def _share_backward(ctx: Any, grad: Tensor) -> _Gradients:
    """Of the call that gave each source its winning edges' shares, along the reversed edges."""
    edges, (share, weight, best, x) = saved(ctx)
    winners = Winners(edges.reversed(), x, weight, best)
    rows = winners.gather(grad, SOURCE)
    if weight is None:
        return first_gradients(ctx, winners.reduce(rows, TARGET))
    products = rows * winners.gather(share, TARGET)
    return first_gradients(
        ctx,
        winners.reduce(rows * leading(winners.of_edges(weight), rows.ndim), TARGET),
        products.sum(-1) if weight.ndim < products.ndim else products,
    )


def _backward(ctx: Any, grad: Tensor | None, _: None) -> _Gradients:
    if grad is None:
        return first_gradients(ctx)
    if ctx.term == "share_if_best":
        return _share_backward(ctx, grad)
    edges, (x, weight, kept) = saved(ctx)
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
        EDGE_DOT(x, grad, *compared, *edges, weight.ndim < x.ndim) if wants_weight else None,
    )


@setup_context
@grouped
def _dot_context(
    ctx: Any,
    output: Tensor,
    at_source: Tensor,
    at_target: Tensor,
    best: Tensor | None,
    weight: Tensor | None,
    edges: Edges,
    is_summed: bool,
) -> None:
    ctx.fn = checks.FN
    save(ctx, edges, at_source, at_target, best, weight)


def _dot_backward(ctx: Any, grad: Tensor) -> _Gradients:
    edges, (at_source, at_target, best, weight) = saved(ctx)
    wants_source, wants_target = ctx.needs_input_grad[:2]
    if best is not None:
        winners = Winners(edges, at_source, weight, best)
        grad = leading(winners.of_edges(grad), at_source.ndim)
        return first_gradients(
            ctx,
            winners.reduce(grad * winners.gather(at_target, TARGET), SOURCE),
            winners.reduce(grad * winners.gather(at_source, SOURCE), TARGET),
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
    launch=lambda: launches().gather_scatter,
    size_function=lambda: _size_functions().gather_scatter,
    gradient=Gradient(_context, _backward),
    batch=batching.gather_scatter,
)
"""`at_source` and `at_target` are the term's further operands. A mean also returns its counts."""

EDGE_DOT = Operator(
    f"edge_dot(Tensor at_source, Tensor at_target, Tensor? best, Tensor? weight, {SCHEMA},"
    " bool is_summed=True) -> Tensor",
    check=checks.edge_dot,
    reference=reference.edge_dot,
    launch=lambda: launches().edge_dot,
    gradient=Gradient(_dot_context, _dot_backward),
    batch=batching.edge_dot,
)
