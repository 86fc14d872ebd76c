"""A graph transformer's attention. Each takes `(query, key, value, edge, source, target)`."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

from torch import Tensor

from tkernels import SortedIndex

from ..workload import Contender, Inputs


def _with_messages(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge: Tensor,
    by_source: SortedIndex,
    by_target: SortedIndex,
) -> Tensor:
    """As in `TransformerConv`."""
    from torch_geometric.utils import scatter, softmax

    source, target = by_source.index, by_target.index
    keys, values = key[source] + edge, value[source] + edge
    logits = (query[target] * keys).sum(-1) * query.shape[-1] ** -0.5
    weights = softmax(logits, target, num_nodes=len(query))
    return scatter(weights[..., None] * values, target, 0, len(query))


PYG = Contender("PyG", _with_messages, needs="torch_geometric")


def _in_order_of_targets(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge: Tensor,
    source: SortedIndex,
    target: SortedIndex,
    *grad: Tensor,
) -> Inputs:
    """As anemoi takes its edges. It issues fewer instructions with 64-bit indices than with 32."""
    order = target.order.long()
    sources, targets = source.index[order].long(), target.index[order].long()
    by_source = source.offsets.long(), sources.argsort(stable=True), targets
    return query, key, value, edge[order], (sources, target.offsets.long()), by_source, *grad


def _fused(*inputs: Any) -> Tensor:
    from anemoi.models.triton import gt

    return gt.graph_transformer_attention_conv(*inputs)


@functools.cache
def _register_for_cpu() -> None:
    """Its operators are registered for CUDA alone, but their bodies only allocate and launch."""
    from anemoi.models.triton import gt

    for operator in gt.graph_transformer_attention, gt.graph_transformer_attention_backward:
        operator.register_kernel("cpu", operator._init_fn)


def _fused_on_cpu(*inputs: Any) -> Tensor:
    _register_for_cpu()
    return _fused(*inputs)


@contextlib.contextmanager
def _one_warp() -> Iterator[None]:
    """It ships with Triton's four, which reduce through shared memory."""
    import triton
    from anemoi.models.triton import gt

    with_one = triton.heuristics({"num_warps": lambda arguments: 1})
    kernels = "_gt_fwd", "_gt_bwd_dst_pass", "_gt_bwd_src_pass"
    with mock.patch.multiple(gt, **{name: with_one(getattr(gt, name)) for name in kernels}):
        yield


_SHIPPED = Contender(
    "anemoi",
    _fused,
    needs="anemoi.models.triton.gt",
    prepare=_in_order_of_targets,
    countable=False,
    needs_gpu=True,
    emulated=_fused_on_cpu,
)
ANEMOI = _SHIPPED, replace(_SHIPPED, name="anemoi, one warp", context=_one_warp)
