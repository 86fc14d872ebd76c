"""Attention over a graph's edges, which are sorted by target: one walk forward, and one backward.

A row of the tile is a (target, head) pair. Its features lie in a few lanes, in pieces of one vector
a lane, so a tile is [PIECES, ROWS, WIDTH] and a logit is summed over few lanes and computed once.

Forward keeps a running softmax, and leaves each pair's maximum and sum of exponentials. Together
they are its log-sum-exp; kept apart, they stay exact beside large logits. From them backward
recomputes each edge's probability `p`. With `delta = grad . out` for the pair,

    weight = p * keep                   of the edge's message
    d_logit = p * (keep * (grad . message) - delta)

It stores those two for each edge, and sums the query's gradient. Those of the keys and values are
sums over the reversed edges, which the kernels of `gather_scatter` take from there.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels import running_softmax, walk
from tkernels.ops.scatter.kernels.edges import Edge
from tkernels.ops.scatter.kernels.slots import DROPPED, is_within
from tkernels.ops.scatter.kernels.stages import Segments, Stage, job_of
from tkernels.runtime.kernels import address, convert, divide, exact_divide, program_index, step
from tkernels.runtime.layout import Divisor, Strided


class Inputs(NamedTuple):
    score: Any  # "dot" or "additive"
    factor: Any  # the scale of the one, or the negative slope of the other, in the working dtype
    n_keys: Any  # features of a head
    n_values: Any
    query: (
        Any  # these are Strided, as nodes or edges x heads x features. The last three may be None
    )
    key: Any
    value: Any
    edge: Any
    att: Any
    keep: Any


class Tile(NamedTuple):
    rows: Any
    lanes: Any
    key_pieces: Any  # these differ from the values' only where a key is a single number
    key_width: Any
    value_pieces: Any
    value_width: Any
    unroll: Any


class Columns(NamedTuple):
    """What a tile holds of each row that it loads."""

    head: Any
    feature: Any
    n_features: Any


class Target(NamedTuple):
    """What all the edges of a pair have in common."""

    of_keys: Any  # Columns
    of_values: Any
    query: Any
    att: Any


@triton.jit
def _place(view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns) -> tl.tuple:
    """Pointers and their mask. The row is added last, so that a walk computes the rest once."""
    PIECES: tl.constexpr = at.feature.shape[0] // row.shape[0]
    ptr = address(view, 0, walk.for_each_piece(at.head, PIECES), at.feature)
    mask = walk.for_each_piece(wanted, PIECES) & (at.feature < at.n_features)
    return step(ptr, view.batch, walk.for_each_piece(row, PIECES)), mask


@triton.jit
def _load(
    view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns, DTYPE: tl.constexpr
) -> tl.tensor:
    """Zeros where the row is not wanted, and past the last feature."""
    ptr, mask = _place(view, row, wanted, at)
    x = tl.load(ptr, mask, 0).to(DTYPE)
    return x.reshape(x.shape[0] // row.shape[0], row.shape[0], x.shape[1])


@triton.jit
def _store(view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns, value: tl.tensor) -> None:
    ptr, mask = _place(view, row, wanted, at)
    tl.store(ptr, convert(value, view.ptr.dtype.element_ty).reshape(ptr.shape), mask)


@triton.jit
def _registers(x: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The up to 16 features of each lane, as tensors of [ROWS, LANES, 1]. No value moves."""
    PIECES: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    VECTOR: tl.constexpr = x.shape[2] // LANES
    x = x.reshape(PIECES, ROWS, LANES, VECTOR).permute(1, 2, 0, 3)
    parts = (x.reshape(ROWS, LANES, PIECES * VECTOR),)
    for _ in tl.static_range(4):
        if parts[0].shape[2] > 1:
            halves = ()
            for i in tl.static_range(len(parts)):
                even, odd = tl.split(parts[i].reshape(ROWS, LANES, parts[i].shape[2] // 2, 2))
                halves += even, odd
            parts = halves
    return parts


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, tile: Tile) -> tl.tensor:
    """Over each pair's features: by multiply-adds in each lane, and then across the lanes.

    A `tl.sum` of the products would take twice the instructions.
    """
    LANES: tl.constexpr = min(tile.lanes, b.shape[2])
    a, b, total = _registers(a, LANES), _registers(b, LANES), tl.zeros([tile.rows, LANES], b.dtype)
    for i in tl.static_range(len(a)):
        total = tl.fma(a[i].reshape(total.shape), b[i].reshape(total.shape), total)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _features(PIECES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.arange(0, PIECES * ROWS)[:, None] // ROWS * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _start(inputs: Inputs, stage: Stage, heads: Divisor, tile: Tile) -> tl.tuple:
    """This program's jobs and their Target."""
    pair = program_index(stage.n_jobs) * tile.rows + tl.arange(0, tile.rows)[:, None]
    number, head = divide(pair, heads)
    job = job_of(stage, number)
    keys = Columns(head, _features(tile.key_pieces, tile.rows, tile.key_width), inputs.n_keys)
    values = Columns(
        head, _features(tile.value_pieces, tile.rows, tile.value_width), inputs.n_values
    )
    has_edges = job.real & (job.n_rows > 0)
    query = _load(inputs.query, job.segment, has_edges, keys, inputs.factor.dtype)
    # Ones that the compiler cannot see, or it would reorder the sum that they leave.
    att = has_edges.to(query.dtype) + tl.zeros_like(query)
    if inputs.att is not None:
        att = _load(inputs.att, tl.zeros_like(head), has_edges, keys, query.dtype)
    return job, Target(keys, values, query, att)


@triton.jit
def _read_edge(inputs: Inputs, target: Target, edge: tl.tensor, source: tl.tensor) -> tl.tuple:
    """What the score is taken of, the message, and `keep`.

    The first is the key for "dot", and the leaky ReLU's input for "additive".
    """
    DTYPE: tl.constexpr = target.query.dtype
    is_kept = source != DROPPED
    scored = _load(inputs.key, source, is_kept, target.of_keys, DTYPE)
    message = _load(inputs.value, source, is_kept, target.of_values, DTYPE)
    if inputs.score == "additive":
        scored += target.query
    if inputs.edge is not None:
        features = _load(inputs.edge, edge, is_kept, target.of_keys, DTYPE)
        scored += features
        if inputs.score == "dot":
            message += features
    keep = tl.full([], 1, DTYPE)
    if inputs.keep is not None:
        keep = tl.load(address(inputs.keep, edge, target.of_keys.head, 0), is_kept, 0).to(DTYPE)
    return scored, message, keep


@triton.jit
def _leak(x: tl.tensor, passed: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`passed` times the slope of the leaky ReLU at `x`."""
    return tl.where(x > 0, passed, passed * slope)


@triton.jit
def _logit(inputs: Inputs, target: Target, scored: tl.tensor, tile: Tile) -> tl.tensor:
    if inputs.score == "dot":
        logit = inputs.factor * _dot(target.query, scored, tile)
    else:
        logit = _dot(target.att, _leak(scored, scored, inputs.factor), tile)
    return logit


class _Forward(NamedTuple):
    target: Any
    inputs: Any
    tile: Any


@triton.jit
def _attend(state: tl.tuple, context: _Forward, edges: tl.tuple, sources: tl.tuple) -> tl.tuple:
    peak, total, out = state
    read, logits = (), ()
    for i in tl.static_range(len(edges)):
        read += (_read_edge(context.inputs, context.target, edges[i], sources[i]),)
    for i in tl.static_range(len(edges)):
        logit = _logit(context.inputs, context.target, read[i][0], context.tile)
        logits += (tl.where(sources[i] != DROPPED, logit, float("-inf")),)
    peak, rescale, weights = running_softmax.weigh(peak, logits)
    out *= rescale
    for i in tl.static_range(len(edges)):
        _, message, keep = read[i]
        out = tl.fma(weights[i] * keep, message, out)
    return peak, total * rescale + running_softmax.sum_in_pairs(weights), out


@triton.jit
def _merge_attended(state: tl.tuple, context: _Forward, partial: tl.tuple) -> tl.tuple:
    peak, rescale, weights = running_softmax.weigh(state[0], (partial[0],))
    total = state[1] * rescale + partial[1] * weights[0]
    return peak, total, state[2] * rescale + partial[2] * weights[0]


@triton.jit
def attention_kernel(
    out: Strided, statistics: Strided, inputs: Inputs, stage: Stage, heads: Divisor, tile: Tile
) -> None:
    DTYPE: tl.constexpr = inputs.factor.dtype
    job, target = _start(inputs, stage, heads, tile)
    peak, total = running_softmax.start(tile.rows, 1, DTYPE)
    state = peak, total, tl.zeros([tile.value_pieces, tile.rows, tile.value_width], DTYPE)
    head = target.of_keys.head
    state, count = walk.reduce(
        stage,
        job,
        head,
        state,
        _Forward(target, inputs, tile),
        _attend,
        _merge_attended,
        tile.unroll,
    )
    if stage.name == "segments":
        peak, total, summed = state
        result = exact_divide(summed, tl.where(count > 0, total, 1))
        _store(out, job.segment, job.real, target.of_values, result)
        tl.store(address(statistics, job.segment, head, 0), peak, job.real)
        tl.store(address(statistics, job.segment, head, 1), total, job.real)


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
    target: Any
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
    target, read = context.target, ()
    for i in tl.static_range(len(edges)):  # no load could be moved above the stores below
        read += (_read_edge(context.inputs, target, edges[i], sources[i]),)
    for i in tl.static_range(len(edges)):
        scored, message, keep = read[i]
        is_kept = sources[i] != DROPPED
        logit = _logit(context.inputs, target, scored, context.tile)
        p = tl.exp(logit - context.peak) * context.inverse_total
        d_weight = _dot(context.grad, message, context.tile)
        weight = tl.where(is_kept, p * keep, 0)
        d_logit = tl.where(is_kept, p * (keep * d_weight - context.delta), 0)
        if context.inputs.score == "dot":
            d_logit *= context.inputs.factor
            state = (tl.fma(d_logit, scored, state[0]),)
            if context.results.d_edge is not None:
                d_edge = tl.fma(d_logit, target.query, weight * context.grad)
        else:
            d_activated = _leak(scored, d_logit, context.inputs.factor)
            d_edge = d_activated * target.att
            if len(state) == 1:
                state = (state[0] + d_edge,)
            else:
                state = state[0] + d_edge, tl.fma(d_activated, scored, state[1])

        head = target.of_keys.head
        _store_for_head(context.results.weight, edges[i], head, weight)
        _store_for_head(context.results.d_logit, edges[i], head, d_logit)
        _store_for_head(context.results.d_keep, edges[i], head, tl.where(is_kept, p * d_weight, 0))
        if context.results.d_edge is not None:
            _store(context.results.d_edge, edges[i], edges[i] != DROPPED, target.of_keys, d_edge)
    return state


@triton.jit
def _add_partial(state: tl.tuple, context: _Backward, partial: tl.tuple) -> tl.tuple:
    total = ()
    for i in tl.static_range(len(state)):
        total += (state[i] + partial[i],)
    return total


@triton.jit
def attention_backward_kernel(
    d_query: Strided,
    d_att: Strided | None,
    results: EdgeResults,
    grad: Strided,
    out: Strided,
    statistics: Strided,
    inputs: Inputs,
    stage: Stage,
    heads: Divisor,
    tile: Tile,
) -> None:
    """`d_att` has a row for each target, and those are summed afterwards."""
    DTYPE: tl.constexpr = inputs.factor.dtype
    job, target = _start(inputs, stage, heads, tile)
    node, head = job.segment, target.of_keys.head
    incoming = _load(grad, node, job.real, target.of_values, DTYPE)
    delta = _dot(incoming, _load(out, node, job.real, target.of_values, DTYPE), tile)
    peak = tl.load(address(statistics, job.segment, head, 0), job.real, 0)
    total = tl.load(address(statistics, job.segment, head, 1), job.real, 1)
    inverse_total = exact_divide(tl.full(total.shape, 1, DTYPE), total)

    zeros = tl.zeros([tile.key_pieces, tile.rows, tile.key_width], DTYPE)
    state, _ = walk.reduce(
        stage,
        job,
        head,
        (zeros,) if d_att is None else (zeros, zeros),
        _Backward(incoming, delta, peak, inverse_total, target, results, inputs, tile),
        _differentiate,
        _add_partial,
        tile.unroll,
    )
    if stage.name == "segments":
        _store(d_query, node, job.real, target.of_keys, state[0])
        if d_att is not None:
            _store(d_att, node, job.real, target.of_keys, state[1])


@triton.jit
def additive_key_share(
    edge: Edge, query: tl.tensor, key: tl.tensor, att: tl.tensor | None = None
) -> tl.tensor:
    """A term for the reversed edges: each one's part of its key's gradient, weighted by d_logit."""
    DTYPE: tl.constexpr = edge.weight.dtype
    scored = key.to(DTYPE) + query.to(DTYPE)
    if edge.features is not None:
        scored += edge.features.to(DTYPE)
    share = _leak(scored, edge.weight, edge.activation)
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
