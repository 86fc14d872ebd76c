"""The two operators of attention. Neither stores a message; a second derivative does."""

from types import ModuleType
from typing import Any

from torch import Tensor

from tkernels.ops.graphs import edges as edge_lists
from tkernels.ops.graphs.attention import checks, formulas, operands, reference
from tkernels.ops.graphs.attention.operands import Operands, Scoring
from tkernels.ops.graphs.edges import Edges, save, saved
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

_Gradients = tuple[Tensor | None, ...]


def _launches() -> ModuleType:
    from tkernels.ops.graphs.attention import launch  # which imports Triton

    return launch


@setup_context
@grouped
def _context(ctx: Any, output: Any, given: Operands, edges: Edges, scoring: Scoring) -> None:
    out, statistics, order, offsets = output
    ctx.fn, ctx.scoring = checks.FN, scoring
    ctx.set_materialize_grads(False)  # only the first result is used
    if edges.target_order is None:
        edges = edges._replace(target_order=order, target_offsets=offsets)
    save(ctx, edges, out, statistics, *given)


def _backward(ctx: Any, grad: Tensor | None, *unused: None) -> _Gradients:
    if grad is None:
        return first_gradients(ctx)
    edges, (out, statistics, *given) = saved(ctx)
    wanted, kept = wanted_names(ctx, Operands._fields), (out.detach(), statistics.detach())
    gradients = BACKWARD(grad, *given, *kept, *edges, *ctx.scoring, wanted)
    return first_gradients(ctx, *only_wanted(wanted, Operands._fields, gradients))


@setup_context
@grouped
def _second_context(
    ctx: Any,
    output: Any,
    grad: Tensor,
    given: Operands,
    out: Tensor,
    statistics: Tensor,
    edges: Edges,
    scoring: Scoring,
    wanted: str,
) -> None:
    ctx.fn, ctx.scoring, ctx.wanted = checks.FN, scoring, wanted
    ctx.set_materialize_grads(False)
    save(ctx, edges, grad, *given)


def _second_backward(ctx: Any, *cotangents: Tensor | None) -> _Gradients:
    edges, (grad, *inputs) = saved(ctx)
    scoring, ends = ctx.scoring, Ends(edges, inputs[1].shape[0], grad.shape[0])

    @grouped
    def forward(given: Operands) -> Tensor:
        rows = Operands(
            ends.gather(given.query, TARGET),
            ends.gather(given.key, SOURCE),
            ends.gather(given.value, SOURCE),
            None if given.edge is None else ends.of_edges(given.edge),
            given.att,
            None if given.keep is None else ends.of_edges(given.keep),
        )
        weight = ends.softmax(formulas.logit(rows, scoring, formulas.scored(rows, scoring)))
        weight = weight if rows.keep is None else weight * rows.keep
        return ends.reduce(weight[..., None] * formulas.message(rows, scoring), TARGET)

    given = only_wanted(ctx.wanted, Operands._fields, cotangents)
    return first_gradients(ctx, *second_derivatives(forward, grad, inputs, given))


_OPTIONS = f"{edge_lists.SCHEMA}, str score, float? factor"

GRAPH_ATTENTION = Operator(
    f"graph_attention({operands.SCHEMA}, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
    check=checks.graph_attention,
    reference=reference.graph_attention,
    launch=lambda: _launches().graph_attention,
    gradient=Gradient(_context, _backward),
)

BACKWARD = Operator(
    f"graph_attention_backward(Tensor grad, {operands.SCHEMA}, Tensor out, Tensor statistics,"
    f" {_OPTIONS}, str wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    check=checks.backward,
    reference=reference.backward,
    launch=lambda: _launches().backward,
    gradient=Gradient(_second_context, _second_backward),
)
