"""What `graph_attention` accepts, and what its operators return."""

import math

import torch
from torch import Tensor

from tkernels.ops.graphs import checks as graph_checks
from tkernels.ops.graphs.attention.operands import Operands, Scoring
from tkernels.ops.graphs.edges import Edges
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result
from tkernels.runtime.groups import grouped

FN = "graph_attention"
SCORES = ("dot", "additive")

MAX_FEATURES = 4096
"""Of one head, whose features stay in one program's registers."""

_AXES = {
    "query": ("targets", "heads", "features"),
    "key": ("sources", "heads", "features"),
    "value": ("sources", "heads", "value features"),
    "edge": ("edges", "heads", "features"),
    "att": ("heads", "features"),
    "keep": ("edges", "heads"),
}


def tensors(given: Operands) -> None:
    """As the user gives them: `att` has two axes."""
    for name, x in zip(Operands._fields, given, strict=True):
        if x is not None or name in ("query", "key", "value"):
            checks.tensor(FN, name, x, dtypes.FLOATS)
        if x is not None:
            checks.rank(FN, name, x, len(_AXES[name]), f"[{', '.join(_AXES[name])}]")


def scoring(score: str, att: Tensor | None, scale: float | None, negative_slope: float) -> Scoring:
    checks.option(FN, "score", score, SCORES)
    unused, given = ("att", att) if score == "dot" else ("scale", scale)
    if given is not None:
        raise ValueError(f"{FN}: {unused} must be None for score={score!r}, which does not use it")
    if score == "additive":
        return Scoring(score, checks.real(FN, "negative_slope", negative_slope))
    return Scoring(score, None if scale is None else checks.real(FN, "scale", scale))


def _shapes(given: Operands, n_edges: int, score: str) -> None:
    _, heads, features = given.query.shape
    n_sources, values = given.key.shape[0], given.value.shape[2]
    if score == "dot" and given.edge is not None:  # which is added to both
        values = features
    wanted = {
        "key": [n_sources, heads, features],
        "value": [n_sources, heads, values],
        "edge": [n_edges, heads, features],
        "att": [heads, features],
        "keep": [n_edges, heads],
    }
    for (name, shape), x in zip(wanted.items(), given[1:], strict=True):
        if x is not None and list(x.shape[-len(shape) :]) != shape:
            raise ValueError(
                f"{FN}: {name} must have shape {shape}, which is [{', '.join(_AXES[name])}], "
                f"got {list(x.shape[-len(shape) :])}"
            )
    for name, size in (("query", features), ("value", values)):
        if isinstance(size, int) and size > MAX_FEATURES:
            raise ValueError(
                f"{FN}: {name} must have at most {MAX_FEATURES} features in a head, got {size}"
            )


@grouped
def graph_attention(given: Operands, edges: Edges, scoring: Scoring) -> list[Result]:
    """The result; each (target, head)'s statistics; and the targets' sort, unless it was given."""
    n_edges, (n_targets, heads, _) = edges.source.shape[0], given.query.shape
    checks.option(FN, "score", scoring.score, SCORES)
    if isinstance(scoring.factor, float) and not math.isfinite(scoring.factor):
        name = "scale" if scoring.score == "dot" else "negative_slope"
        raise ValueError(f"{FN}: {name} must be finite, got {scoring.factor}")
    _shapes(given, n_edges, scoring.score)
    graph_checks.edges_fit(FN, edges, given.key.shape[0], n_targets)
    names = *Operands._fields, "source", "target"
    device = checks.same_device(FN, names, *given, edges.source, edges.target)
    dtype, sorts = graph_checks.promoted(*given), edges.target_order is None
    return [
        Result((n_targets, heads, given.value.shape[2]), dtype, device),
        Result((n_targets, heads, 2), dtypes.working_float(dtype), device),
        Result((n_edges if sorts else 0,), torch.int64, device),
        Result((n_targets + 1 if sorts else 0,), torch.int64, device),
    ]


@grouped
def backward(
    grad: Tensor,
    given: Operands,
    out: Tensor,
    statistics: Tensor,
    edges: Edges,
    scoring: Scoring,
    wanted: str,
) -> list[Result]:
    """The query's gradient costs nothing more, so it is always there."""
    return graph_checks.gradients(f"query {wanted}", grad, **given._asdict())
