"""Attention over a graph's edges, which are sorted by target: a walk with a running softmax.

A row of the tile is a (target, head) pair. Its features lie in a few lanes, in pieces of one vector
a lane, so a tile is [PIECES, ROWS, WIDTH] and a logit is summed over few lanes and computed once.

Beside the result, it leaves each pair's maximum and sum of exponentials, for backward. Together
they are its log-sum-exp. Kept apart, they stay exact beside large logits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels import running_softmax, walk
from tkernels.ops.scatter.kernels.slots import DROPPED
from tkernels.ops.scatter.kernels.stages import Job, Stage, is_idle, job_of
from tkernels.runtime.kernels import address, convert, divide, exact_divide, program_index, step
from tkernels.runtime.layout import Divisor, Strided


class Inputs(NamedTuple):
    """The tensors are Strided, as nodes or edges x heads x features. The last three may be None."""

    score: Any  # "dot" or "additive"
    factor: Any  # the scale of the one, or the negative slope of the other, in the working dtype
    key_features: Any  # of one head
    value_features: Any
    query: Any
    key: Any
    value: Any
    edge: Any
    att: Any
    keep: Any


class Blocks(NamedTuple):
    """The tile's sizes, which are compiled in. `attention/configs.py` chooses them."""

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


class Pair(NamedTuple):
    """What all the edges of a pair have in common."""

    of_keys: Any  # Columns
    of_values: Any
    query: Any
    att: Any


@triton.jit
def place_of(view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns) -> tl.tuple:
    """Pointers and their mask. The row is added last, so that a walk computes the rest once."""
    PIECES: tl.constexpr = at.feature.shape[0] // row.shape[0]
    ptr = address(view, 0, walk.for_each_piece(at.head, PIECES), at.feature)
    mask = walk.for_each_piece(wanted, PIECES) & (at.feature < at.n_features)
    return step(ptr, view.batch, walk.for_each_piece(row, PIECES)), mask


@triton.jit
def load_rows(
    view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns, DTYPE: tl.constexpr
) -> tl.tensor:
    """Zeros where the row is not wanted, and past the last feature."""
    ptr, mask = place_of(view, row, wanted, at)
    x = tl.load(ptr, mask, 0).to(DTYPE)
    return x.reshape(x.shape[0] // row.shape[0], row.shape[0], x.shape[1])


@triton.jit
def store_rows(
    view: Strided, row: tl.tensor, wanted: tl.tensor, at: Columns, value: tl.tensor
) -> None:
    ptr, mask = place_of(view, row, wanted, at)
    tl.store(ptr, convert(value, view.ptr.dtype.element_ty).reshape(ptr.shape), mask)


@triton.jit
def _registers(x: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The up to 16 features of each lane, as tensors of [ROWS, LANES, 1]. No value moves."""
    PIECES: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = x.shape[1]
    VECTOR: tl.constexpr = x.shape[2] // LANES
    x = x.reshape(PIECES, ROWS, LANES, VECTOR).permute(1, 2, 0, 3)
    parts: tl.tuple = (x.reshape(ROWS, LANES, PIECES * VECTOR),)
    for _ in tl.static_range(4):
        if parts[0].shape[2] > 1:
            halves: tl.tuple = ()
            for i in tl.static_range(len(parts)):
                even, odd = tl.split(parts[i].reshape(ROWS, LANES, parts[i].shape[2] // 2, 2))
                halves += even, odd
            parts = halves
    return parts


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, tile: Blocks) -> tl.tensor:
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
def jobs_of(stage: Stage, heads: Divisor, tile: Blocks) -> tl.tuple:
    """This program's jobs, and the head of each."""
    place = program_index(stage.n_jobs) * tile.rows + tl.arange(0, tile.rows)[:, None]
    number, head = divide(place, heads)
    return job_of(stage, number), head


@triton.jit
def pair_of(inputs: Inputs, job: Job, head: tl.tensor, tile: Blocks) -> Pair:
    keys = Columns(head, _features(tile.key_pieces, tile.rows, tile.key_width), inputs.key_features)
    values = keys
    if inputs.score == "additive" or inputs.edge is None:  # else they are as wide as the keys
        values = Columns(
            head, _features(tile.value_pieces, tile.rows, tile.value_width), inputs.value_features
        )
    has_edges = job.real & (job.n_rows > 0)
    query = load_rows(inputs.query, job.segment, has_edges, keys, inputs.factor.dtype)
    # Without `att`, ones. Were they a constant, LLVM would make adds of the multiply-adds in `dot`,
    # and might then reorder those.
    att = has_edges.to(query.dtype) + tl.zeros_like(query)
    if inputs.att is not None:
        att = load_rows(inputs.att, tl.zeros_like(head), has_edges, keys, query.dtype)
    return Pair(keys, values, query, att)


@triton.jit
def read_edge(inputs: Inputs, pair: Pair, edge: tl.tensor, source: tl.tensor) -> tl.tuple:
    """What the score is taken of, the message, and `keep`.

    The first is the key for "dot", and the leaky ReLU's input for "additive".
    """
    DTYPE: tl.constexpr = pair.query.dtype
    is_kept = source != DROPPED
    scored = load_rows(inputs.key, source, is_kept, pair.of_keys, DTYPE)
    message = load_rows(inputs.value, source, is_kept, pair.of_values, DTYPE)
    if inputs.score == "additive":
        scored += pair.query
    if inputs.edge is not None:
        features = load_rows(inputs.edge, edge, is_kept, pair.of_keys, DTYPE)
        scored += features
        if inputs.score == "dot":
            message += features
    keep = tl.full([], 1, DTYPE)
    if inputs.keep is not None:
        keep = tl.load(address(inputs.keep, edge, pair.of_keys.head, 0), is_kept, 0).to(DTYPE)
    return scored, message, keep


@triton.jit
def leak(x: tl.tensor, passed: tl.tensor, slope: tl.tensor) -> tl.tensor:
    """`passed` times the slope of the leaky ReLU at `x`."""
    return tl.where(x > 0, passed, passed * slope)


@triton.jit
def logit_of(inputs: Inputs, pair: Pair, scored: tl.tensor, tile: Blocks) -> tl.tensor:
    if inputs.score == "dot":
        logit = inputs.factor * dot(pair.query, scored, tile)
    else:
        logit = dot(pair.att, leak(scored, scored, inputs.factor), tile)
    return logit


class _Forward(NamedTuple):
    pair: Any
    inputs: Any
    tile: Any


@triton.jit
def _attend(state: tl.tuple, context: _Forward, edges: tl.tuple, sources: tl.tuple) -> tl.tuple:
    peak, total, out = state
    read: tl.tuple = ()
    logits: tl.tuple = ()
    for i in tl.static_range(len(edges)):
        read += (read_edge(context.inputs, context.pair, edges[i], sources[i]),)
    for i in tl.static_range(len(edges)):
        logit = logit_of(context.inputs, context.pair, read[i][0], context.tile)
        logits += (tl.where(sources[i] != DROPPED, logit, float("-inf")),)
    peak, rescale, weights = running_softmax.weigh(peak, logits)
    out *= rescale
    for i in tl.static_range(len(edges)):
        _, message, keep = read[i]
        out = tl.fma(weights[i] * keep, message, out)
    return peak, total * rescale + running_softmax.sum_in_pairs(weights), out


@triton.jit
def _merge_attended(state: tl.tuple, context: _Forward, partial: tl.tuple) -> tl.tuple:
    peak, total, out = state
    other_peak, other_total, other_out = partial
    peak, rescale, weights = running_softmax.weigh(peak, (other_peak,))
    return peak, total * rescale + other_total * weights[0], out * rescale + other_out * weights[0]


@triton.jit
def attention_kernel(
    out: Strided, statistics: Strided, inputs: Inputs, stage: Stage, heads: Divisor, tile: Blocks
) -> None:
    DTYPE: tl.constexpr = inputs.factor.dtype
    job, head = jobs_of(stage, heads, tile)
    if is_idle(stage, job):
        return
    pair = pair_of(inputs, job, head, tile)
    peak, total = running_softmax.start(tile.rows, 1, DTYPE)
    state = peak, total, tl.zeros([tile.value_pieces, tile.rows, tile.value_width], DTYPE)
    state, count = walk.reduce(
        stage,
        job,
        head,
        state,
        _Forward(pair, inputs, tile),
        _attend,
        _merge_attended,
        tile.unroll,
    )
    if stage.name == "segments":
        peak, total, summed = state
        result = exact_divide(summed, tl.where(count > 0, total, 1))
        store_rows(out, job.segment, job.real, pair.of_values, result)
        tl.store(address(statistics, job.segment, head, 0), peak, job.real)
        tl.store(address(statistics, job.segment, head, 1), total, job.real)
