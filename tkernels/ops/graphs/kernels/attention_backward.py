"""The gradients of attention: the same walk again, which recomputes each edge's probability `p`.

With `delta = grad . out` for a (target, head) pair, each of its edges has

    weight = p * keep                   of the edge's message
    d_logit = p * (keep * (grad . message) - delta)

The walk stores those two, and sums the query's gradient. The keys' and the values' are sums over
the reversed edges, which the kernels of `gather_scatter` take from there.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.graphs.kernels.attention import (
    Blocks,
    Inputs,
    dot,
    jobs_of,
    leak,
    load_rows,
    logit_of,
    pair_of,
    place_of,
    read_edge,
    store_rows,
)
from tkernels.ops.scatter.kernels import walk
from tkernels.ops.scatter.kernels.edges import Edge
from tkernels.ops.scatter.kernels.slots import DROPPED, is_within
from tkernels.ops.scatter.kernels.stages import Segments, Stage, is_idle
from tkernels.runtime.kernels import address, convert, exact_divide, program_index
from tkernels.runtime.layout import Divisor, Strided


class EdgeResults(NamedTuple):
    """What backward stores for each edge. Each is a Strided, or None if nothing needs it."""

    weight: Any
    d_logit: Any  # times the scale, for "dot"
    d_edge: Any
    d_keep: Any


class _Backward(NamedTuple):
    grad: Any
    delta: Any
    peak: Any
    inverse_total: Any
    pair: Any
    results: Any
    inputs: Any
    tile: Any


@triton.jit
def _store_for_head(
    view: Strided | None, edge: tl.tensor, head: tl.tensor, value: tl.tensor
) -> None:
    if view is not None:
        tl.store(
            address(view, edge, head, 0), convert(value, view.ptr.dtype.element_ty), edge != DROPPED
        )


@triton.jit
def _differentiate(
    state: tl.tuple, context: _Backward, edges: tl.tuple, sources: tl.tuple
) -> tl.tuple:
    """The state is the query's gradient and, if that is wanted, this target's part of `att`'s."""
    pair = context.pair
    read: tl.tuple = ()
    for i in tl.static_range(len(edges)):  # no load could be moved above the stores below
        read += (read_edge(context.inputs, pair, edges[i], sources[i]),)
    for i in tl.static_range(len(edges)):
        scored, message, keep = read[i]
        is_kept = sources[i] != DROPPED
        logit = logit_of(context.inputs, pair, scored, context.tile)
        p = tl.exp(logit - context.peak) * context.inverse_total
        d_weight = dot(context.grad, message, context.tile)
        weight = tl.where(is_kept, p * keep, 0)
        d_logit = tl.where(is_kept, p * (keep * d_weight - context.delta), 0)
        if context.inputs.score == "dot":
            d_logit *= context.inputs.factor
            state = (tl.fma(d_logit, scored, state[0]),)
            if context.results.d_edge is not None:
                d_edge = tl.where(is_kept, tl.fma(d_logit, pair.query, weight * context.grad), 0)
        else:
            d_activated = leak(scored, d_logit, context.inputs.factor)
            d_edge = d_activated * pair.att
            d_query = tl.fma(d_activated, pair.att, state[0])
            if len(state) == 1:
                state = (d_query,)
            else:
                state = d_query, tl.fma(d_activated, scored, state[1])

        head = pair.of_keys.head
        _store_for_head(context.results.weight, edges[i], head, weight)
        _store_for_head(context.results.d_logit, edges[i], head, d_logit)
        _store_for_head(context.results.d_keep, edges[i], head, tl.where(is_kept, p * d_weight, 0))
        if context.results.d_edge is not None:
            store_rows(context.results.d_edge, edges[i], edges[i] != DROPPED, pair.of_keys, d_edge)
    return state


@triton.jit
def _add_partial(state: tl.tuple, context: _Backward, partial: tl.tuple) -> tl.tuple:
    total: tl.tuple = ()
    for i in tl.static_range(len(state)):
        total += (state[i] + partial[i],)
    return total


@triton.jit
def attention_backward_kernel(
    d_query: Strided,
    d_att: Strided | None,
    att_mask: tl.tensor,
    results: EdgeResults,
    grad: Strided,
    out: Strided,
    statistics: Strided,
    inputs: Inputs,
    stage: Stage,
    heads: Divisor,
    tile: Blocks,
) -> None:
    """A target adds its part of `att`'s gradient to the row `target & att_mask` of `d_att`."""
    DTYPE: tl.constexpr = inputs.factor.dtype
    job, head = jobs_of(stage, heads, tile)
    if is_idle(stage, job):
        return
    pair = pair_of(inputs, job, head, tile)
    node = job.segment
    incoming = load_rows(grad, node, job.real, pair.of_values, DTYPE)
    delta = dot(incoming, load_rows(out, node, job.real, pair.of_values, DTYPE), tile)
    peak = tl.load(address(statistics, job.segment, head, 0), job.real, 0)
    total = tl.load(address(statistics, job.segment, head, 1), job.real, 1)
    inverse_total = exact_divide(tl.full(total.shape, 1, DTYPE), total)

    zeros = tl.zeros([tile.key_pieces, tile.rows, tile.key_width], DTYPE)
    state, count = walk.reduce(
        stage,
        job,
        head,
        (zeros,) if d_att is None else (zeros, zeros),
        _Backward(incoming, delta, peak, inverse_total, pair, results, inputs, tile),
        _differentiate,
        _add_partial,
        tile.unroll,
    )
    if stage.name == "segments":
        store_rows(d_query, node, job.real, pair.of_keys, state[0])
        if d_att is not None:
            # If all its edges are skipped, a target's query may hold anything, even NaN.
            ptr, mask = place_of(d_att, node & att_mask, job.real & (count > 0), pair.of_keys)
            tl.atomic_add(ptr, state[1].reshape(ptr.shape), mask, sem="relaxed")


@triton.jit
def additive_key_share(
    edge: Edge, query: tl.tensor, key: tl.tensor, att: tl.tensor | None = None
) -> tl.tensor:
    """A term for the reversed edges: each one's part of its key's gradient, weighted by d_logit.

    The edge's activation is the leaky ReLU's negative slope.
    """
    DTYPE: tl.constexpr = edge.weight.dtype
    scored = key.to(DTYPE) + query.to(DTYPE)
    if edge.features is not None:
        scored += edge.features.to(DTYPE)
    share = leak(scored, edge.weight, edge.activation)
    if att is not None:
        share *= att.to(DTYPE)
    return share


@triton.jit
def clear_skipped_kernel(
    out_ptr: tl.tensor,
    width: tl.tensor,
    segments: Segments,
    EDGES: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Zeros for edges whose target is skipped. They sort first, and no walk meets them."""
    first = program_index(width) * EDGES
    n_skipped = tl.minimum(tl.load(segments.offsets.ptr), segments.n_rows)
    if first < n_skipped:
        position = first + tl.arange(0, EDGES)[:, None]
        edge = tl.load(address(segments.order, 0, position, 0), position < n_skipped, DROPPED)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            mask = is_within(edge, segments.n_rows) & (col < width)
            tl.store(out_ptr + edge.to(width.dtype) * width + col, 0, mask)
