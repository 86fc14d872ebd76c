"""The two operators of message passing, with their gradients. Neither stores the messages.

`gather_scatter` reduces a term of `formulas.py` into the edges' targets, and `edge_dot` gives each
edge the dot product of the rows at its ends. With the term "message", the gradient of each is made
of the two, so sums and means can be differentiated any number of times.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs import batching, checks, reference
from tkernels.ops.graphs.edges import N_TENSORS, SCHEMA, Edges
from tkernels.ops.graphs.formulas import widen
from tkernels.ops.scatter import axis
from tkernels.runtime.autograd import Gradient, first_gradients
from tkernels.runtime.operator import Operator

_Gradients = tuple[Tensor | None, ...]
_ONLY_ONCE = "gather_scatter: reduce='max' and 'min' have no second derivative"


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
    x, weight, _, _, *edges, _, ctx.reduce, ctx.term = inputs
    ctx.n_sources = x.shape[0]
    ctx.set_materialize_grads(False)  # or autograd would make zeros for the counts
    is_extreme = ctx.reduce in ("max", "min")
    reads_x = is_extreme or ctx.needs_input_grad[1]
    _save(ctx, Edges(*edges), x if reads_x else None, weight, output[0 if is_extreme else 1])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> _Gradients:
    if ctx.term != "message":
        raise NotImplementedError(_ONLY_ONCE)
    if grad is None:
        return first_gradients(ctx)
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
    at_source, at_target, best, _, *edges = inputs
    ctx.is_plain = best is None
    _save(ctx, Edges(*edges), at_source, at_target)


def _dot_backward(ctx: Any, grad: Tensor) -> _Gradients:
    if not ctx.is_plain:
        raise NotImplementedError(_ONLY_ONCE)
    edges, (at_source, at_target) = _load(ctx)
    wants_source, wants_target = ctx.needs_input_grad[:2]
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
