"""The launches of attention. `kernels/attention.py` and `attention_backward.py` have the method."""

import functools
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.graphs.attention import configs
from tkernels.ops.graphs.attention.operands import Operands, Scoring
from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import Edge
from tkernels.ops.graphs.kernels import attention, attention_backward, terms
from tkernels.ops.graphs.launch import reduce_edges
from tkernels.ops.scatter import segments
from tkernels.ops.scatter.problem import given_segments, slots_of
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import const, number_of
from tkernels.runtime.autograd import only_wanted
from tkernels.runtime.call import Call
from tkernels.runtime.groups import grouped
from tkernels.runtime.layout import VECTOR_BYTES, Strided, cdiv, divisor

_SKIPPED_EDGES, _SKIPPED_COLS = 128, 32


def _sorted_by_target(
    call: Call, edges: Edges, n_targets: int, order: Tensor, offsets: Tensor
) -> Edges:
    slots = slots_of(call, edges.target, n_targets, edges.target_range)
    segments.sort_into(call, slots, order, offsets)
    return edges._replace(target_order=order, target_offsets=offsets)


class _Walk:
    """What the forward and the backward kernel share: their inputs, their tile and their stages."""

    def __init__(
        self, call: Call, given: Operands, edges: Edges, scoring: Scoring, out: Tensor
    ) -> None:
        (_, self._heads, key_features), value_features = given.query.shape, given.value.shape[2]
        self._call, self.dtype = call, dtypes.working_float(out.dtype)
        self._vector = VECTOR_BYTES // out.itemsize
        if value_features % self._vector or (key_features % self._vector and key_features != 1):
            self._vector = 1
        self._tile = tile = configs.tile(
            max(key_features, value_features), self._vector, self.dtype
        )
        values = tile.pieces, tile.lanes * self._vector
        is_edge_a_message = scoring.score == "dot" and given.edge is not None
        keys = (1, 1) if key_features == 1 and not is_edge_a_message else values
        self.key_size, self.value_size = keys[0] * keys[1], values[0] * values[1]
        self._blocks = attention.Blocks(
            *map(const, (tile.rows, tile.lanes, *keys, *values, tile.unroll))
        )
        call.key += scoring.score, self.dtype, self._blocks

        self.factor = number_of(self.dtype)(scoring.number(key_features))
        sizes = call.index(key_features, self._vector), call.index(value_features, self._vector)
        self._inputs = attention.Inputs(scoring.score, self.factor, *sizes, *map(self.view, given))
        self._sources = slots_of(call, edges.source, given.key.shape[0], edges.source_range)
        assert edges.target_order is not None
        assert edges.target_offsets is not None
        self.segments = given_segments(call, edges.target_order, edges.target_offsets)

    def view(self, x: Tensor | None) -> Strided | None:
        """As rows x heads x features."""
        self._call.key.append(x is None)
        if x is None:
            return None
        is_streamed = x.ndim == 3 and x.shape[2] != 1
        axes = [0], [1], [2] if is_streamed else []
        vector = self._vector if is_streamed else 1
        return self._call.view(x, layout.strided(x.shape, x.stride(), *axes, vector))

    def launch(self, kernel: Any, args: tuple[Any, ...], state_sizes: list[int]) -> None:
        call, tile, heads = self._call, self._tile, self._heads
        state, lanes = [(self.dtype, size) for size in state_sizes], min(tile.lanes, 32)
        edges = self.segments, self._sources
        for stage in segments.stages(call, *edges, state, heads, lanes, configs.CHUNK_SIZE):
            shared = self._inputs, stage, divisor(heads), self._blocks
            call.launch(kernel, cdiv(stage.n_jobs * heads, tile.rows), tile.warps, (*args, *shared))


@grouped
def graph_attention(
    call: Call,
    out: Tensor,
    statistics: Tensor,
    order: Tensor,
    offsets: Tensor,
    given: Operands,
    edges: Edges,
    scoring: Scoring,
) -> None:
    if edges.target_order is None:
        edges = _sorted_by_target(call, edges, out.shape[0], order, offsets)
    walk = _Walk(call, given, edges, scoring, out)
    state_sizes = [1, 1, walk.value_size]  # a maximum, a sum of exponentials and a sum of messages
    walk.launch(attention.attention_kernel, (walk.view(out), walk.view(statistics)), state_sizes)


def _sum_rows(total: Tensor, parts: Tensor) -> None:
    total.copy_(parts.sum(0, keepdim=True))


@grouped
def backward(
    call: Call,
    gradients: Operands,
    grad: Tensor,
    given: Operands,
    out: Tensor,
    statistics: Tensor,
    edges: Edges,
    scoring: Scoring,
    wanted: str,
) -> None:
    names = wanted.split()
    call.key.append(wanted)
    walk = _Walk(call, given, edges, scoring, out)
    (n_edges,), (n_sources, heads, key_features) = edges.source.shape, given.key.shape
    repeats = edges.deterministic or edges.source_order is not None
    per_edge = functools.partial(call.empty, (n_edges, heads), walk.dtype)
    weight, d_logit = (per_edge() if name in names else None for name in ("value", "key"))
    d_att, att_rows = None, configs.att_rows(out.shape[0], repeats)
    if "att" in names:
        d_att = call.empty((min(att_rows, out.shape[0]), heads, key_features), walk.dtype)
        call.torch_step(Tensor.zero_, [d_att])
    d_edge, d_keep = only_wanted(wanted, ("edge", "keep"), (gradients.edge, gradients.keep))

    for gradient, width in ((d_edge, heads * key_features), (d_keep, heads)):
        if gradient is not None and edges.target_range == "skip":
            args, blocks = (gradient, width, walk.segments), (_SKIPPED_EDGES, _SKIPPED_COLS)
            call.key.append(gradient.dtype)
            call.launch(
                attention_backward.clear_skipped_kernel,
                cdiv(n_edges, _SKIPPED_EDGES),
                4,
                args,
                *blocks,
            )
    results = attention_backward.EdgeResults(*map(walk.view, (weight, d_logit, d_edge, d_keep)))
    saved = walk.view(grad), walk.view(out), walk.view(statistics)
    sums = walk.view(gradients.query), walk.view(d_att), att_rows - 1
    walk.launch(
        attention_backward.attention_backward_kernel,
        (*sums, results, *saved),
        [walk.key_size] * (1 + (d_att is not None)),
    )
    if d_att is not None and gradients.att is not None:
        call.torch_step(_sum_rows, [gradients.att], [d_att])

    back = edges.reversed()
    if back.deterministic and back.target_order is None and {"key", "value"} & {*names}:
        order, offsets = (call.empty((n,), torch.int64) for n in (n_edges, n_sources + 1))
        back = _sorted_by_target(call, back, n_sources, order, offsets)
    if "value" in names:
        reduce_edges(call, gradients.value, back, terms.message, Edge(weight), [grad])
    if "key" in names and scoring.score == "dot":
        reduce_edges(call, gradients.key, back, terms.message, Edge(d_logit), [given.query])
    elif "key" in names:
        own, term = Edge(d_logit, given.edge, walk.factor), attention_backward.additive_key_share
        reduce_edges(call, gradients.key, back, term, own, [given.query], (given.key, given.att))
