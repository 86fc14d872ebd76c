"""Attention in plain torch, a chunk of edges at a time: the CPU path.

`kernels/attention_backward.py` derives the gradients.
"""

import math

import torch
from torch import Tensor

from tkernels.ops.graphs.attention import checks, formulas
from tkernels.ops.graphs.attention.operands import Operands, Scoring
from tkernels.ops.graphs.checks import promoted
from tkernels.ops.graphs.chunks import Chunk, KeptEdges
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.scatter.reference import sort_index
from tkernels.runtime import dtypes
from tkernels.runtime.groups import grouped


def _rows(given: Operands, chunk: Chunk, dtype: torch.dtype, *names: str) -> Operands:
    """For each edge of the chunk, its rows of these operands. The other operands are None."""
    at = chunk.target, chunk.source, chunk.source, chunk.edge, slice(None), chunk.edge

    def rows(x: Tensor, index: Tensor | slice) -> Tensor:
        return (x[index] if isinstance(index, slice) else x.index_select(0, index)).to(dtype)

    operands = zip(Operands._fields, given, at, strict=True)
    return Operands._make(
        rows(x, index) if x is not None and name in names else None for name, x, index in operands
    )


@grouped
def graph_attention(given: Operands, edges: Edges, scoring: Scoring) -> tuple[Tensor, ...]:
    (n_targets, heads, _), dtype = given.query.shape, dtypes.working_float(promoted(*given))
    kept = KeptEdges(checks.FN, edges, len(given.key), n_targets)
    chunks = [*kept.chunks(given.key, given.value)]

    peak, logits = torch.full((n_targets, heads), -math.inf, dtype=dtype), []
    for chunk in chunks:
        rows = _rows(given, chunk, dtype, "query", "key", "edge", "att")
        logits.append(formulas.logit(rows, scoring, formulas.scored(rows, scoring)))
        peak.scatter_reduce_(0, chunk.target[:, None].expand(-1, heads), logits[-1], "amax")

    shift, total = peak.masked_fill(peak.isneginf(), 0), torch.zeros_like(peak)
    out = peak.new_zeros(n_targets, heads, given.value.shape[2])
    for chunk, logit in zip(chunks, logits, strict=True):
        rows = _rows(given, chunk, dtype, "value", "edge", "keep")
        weight = logit.sub_(shift[chunk.target]).exp_()
        total.index_add_(0, chunk.target, weight)
        weight = weight if rows.keep is None else weight * rows.keep
        out.index_add_(0, chunk.target, weight[..., None] * formulas.message(rows, scoring))
    has_edges = kept.target.bincount(minlength=n_targets) > 0
    out /= total.where(has_edges[:, None], 1)[..., None]

    order, offsets = (torch.empty(0, dtype=torch.int64) for _ in range(2))
    if edges.target_order is None:
        _, order, offsets = sort_index(edges.target, n_targets, edges.target_range)
    return out.to(promoted(*given)), torch.stack([peak, total], -1), order, offsets


@grouped
def backward(
    grad: Tensor,
    given: Operands,
    out: Tensor,
    statistics: Tensor,
    edges: Edges,
    scoring: Scoring,
    wanted: str,
) -> tuple[Tensor, ...]:
    dtype, factor = statistics.dtype, scoring.number(given.query.shape[2])
    results = checks.backward(grad, *given, out, statistics, *edges, *scoring, wanted)
    names = {"query", *wanted.split()}
    # Sums are rounded at the end. An edge's own gradients are written once, so rounded as they are.
    gradients = {
        name: torch.zeros(result.shape, dtype=result.dtype if name in ("edge", "keep") else dtype)
        for name, result in zip(Operands._fields, results, strict=True)
    }
    delta = torch.linalg.vecdot(grad.to(dtype), out.to(dtype))
    kept = KeptEdges(checks.FN, edges, len(given.key), len(given.query))
    for chunk in kept.chunks(given.key, given.value):
        rows = _rows(given, chunk, dtype, *Operands._fields)
        incoming, scored = (
            grad.index_select(0, chunk.target).to(dtype),
            formulas.scored(rows, scoring),
        )
        peak, total = statistics[chunk.target].unbind(-1)
        p = (formulas.logit(rows, scoring, scored) - peak).exp_() / total
        d_weight = (incoming * formulas.message(rows, scoring)).sum(-1)
        keep = 1 if rows.keep is None else rows.keep
        d_logit = (p * (keep * d_weight - delta[chunk.target]))[..., None]
        d_value = (p * keep)[..., None] * incoming
        if scoring.score == "dot":
            d_query, d_key = factor * d_logit * scored, factor * d_logit * rows.query
        else:
            d_activated = d_logit.where(scored > 0, factor * d_logit)
            d_query = d_key = d_activated if rows.att is None else d_activated * rows.att

        gradients["query"].index_add_(0, chunk.target, d_query)
        for name, part in (("key", d_key), ("value", d_value)):
            if name in names:
                gradients[name].index_add_(0, chunk.source.long(), part)
        if "att" in names:
            gradients["att"] += (d_activated * scored).sum(0)
        if "edge" in names:
            d_edge = d_key + d_value if scoring.score == "dot" else d_key
            gradients["edge"][chunk.edge] = d_edge.to(gradients["edge"].dtype)
        if "keep" in names:
            gradients["keep"][chunk.edge] = (p * d_weight).to(gradients["keep"].dtype)
    return tuple(x.to(result.dtype) for x, result in zip(gradients.values(), results, strict=True))
