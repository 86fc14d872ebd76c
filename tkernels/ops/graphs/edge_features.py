"""The operators for messages that add the edges' own features to their sources' rows."""

from typing import Any

from torch import Tensor

from tkernels.ops.graphs import checks, formulas, reference
from tkernels.ops.graphs.autograd import launches
from tkernels.ops.graphs.edges import SCHEMA, Edges, save, saved
from tkernels.ops.graphs.stored import SOURCE, TARGET, Ends, second_derivatives
from tkernels.runtime.autograd import (
    Gradient,
    first_gradients,
    only_wanted,
    setup_context,
    wanted_names,
)
from tkernels.runtime.groups import grouped
from tkernels.runtime.operator import Operator

_INPUTS = "x", "weight", "edge"


@setup_context
@grouped
def _context(
    ctx: Any,
    output: tuple[Tensor, Tensor],
    x: Tensor,
    weight: Tensor | None,
    features: Tensor,
    edges: Edges,
    dim_size: int,
    reduce: str,
    activation: str | None,
) -> None:
    ctx.fn, ctx.reduce, ctx.activation, (out, counts) = checks.FN, reduce, activation, output
    ctx.set_materialize_grads(False)  # or autograd would make zeros for the counts
    best = out if reduce in ("max", "min") else None
    save(ctx, edges, x, weight, features, best, counts if reduce == "mean" else None)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return first_gradients(ctx)
    edges, (x, weight, features, best, counts) = saved(ctx)
    best, wanted = None if best is None else best.detach(), wanted_names(ctx, _INPUTS)
    options = ctx.reduce, ctx.activation, wanted
    gradients = BACKWARD(grad, x, weight, features, best, counts, *edges, *options)
    return first_gradients(ctx, *only_wanted(wanted, _INPUTS, gradients))


@setup_context
@grouped
def _second_context(
    ctx: Any,
    output: Any,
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
    ctx.fn, ctx.reduce, ctx.activation, ctx.wanted = checks.FN, reduce, activation, wanted
    ctx.set_materialize_grads(False)
    save(ctx, edges, grad, x, weight, features)


def _second_backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    edges, (grad, *inputs) = saved(ctx)
    ends = Ends(edges, inputs[0].shape[0], grad.shape[0])

    def forward(x: Tensor, weight: Tensor | None, features: Tensor) -> Tensor:
        weight = None if weight is None else formulas.leading(ends.of_edges(weight), x.ndim)
        own = formulas.Edge(weight, ends.of_edges(features), ctx.activation)
        messages = formulas.message(own, ends.gather(x, SOURCE))
        if ctx.reduce in ("max", "min"):  # which tie as they are rounded
            messages = messages.to(grad.dtype)
        return ends.reduce(messages, TARGET, ctx.reduce)

    given = only_wanted(ctx.wanted, _INPUTS, cotangents)
    return first_gradients(ctx, *second_derivatives(forward, grad, inputs, given))


GATHER_ADD_SCATTER = Operator(
    f"gather_add_scatter(Tensor x, Tensor? weight, Tensor features, {SCHEMA}, SymInt dim_size,"
    " str reduce, str? activation) -> (Tensor, Tensor)",
    check=checks.gather_add_scatter,
    reference=reference.gather_add_scatter,
    launch=lambda: launches().gather_add_scatter,
    gradient=Gradient(_context, _backward),
)
"""A mean also returns its counts."""

BACKWARD = Operator(
    "gather_add_scatter_backward(Tensor grad, Tensor x, Tensor? weight, Tensor features,"
    f" Tensor? best, Tensor? counts, {SCHEMA}, str reduce, str? activation, str wanted)"
    " -> (Tensor, Tensor, Tensor)",
    check=checks.gather_add_scatter_backward,
    reference=reference.gather_add_scatter_backward,
    launch=lambda: launches().gather_add_scatter_backward,
    gradient=Gradient(_second_context, _second_backward),
)
"""`best` is the result of a max or min, and `counts` are a mean's."""
