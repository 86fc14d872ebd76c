"""A graph transformer's attention over sorted edges."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels import SortedIndex
from tkernels.runtime import mode

from ..rivals import attention as rivals
from ..workload import Inputs, Workload
from . import scenes

_TIMED, _COUNTED = 20_000, 1000  # nodes
_DEGREE, _HEADS, _FEATURES = 14, 4, 64


def workloads() -> Iterator[Workload]:
    for graph, trains in itertools.product(("uniform", "power-law"), (False, True)):
        yield transformer(graph, trains)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    source: SortedIndex,
    target: SortedIndex,
    edge: Tensor | None = None,
) -> Tensor:
    """The logits are left to torch, whose work is not counted."""
    keys = key[source.index] if edge is None else key[source.index] + edge
    logits = (query[target.index] * keys).sum(-1) * query.shape[-1] ** -0.5
    weight = tkernels.scatter_softmax(logits, target)
    out = tkernels.gather_scatter(value, source, target, weight=weight)
    return out if edge is None else out + tkernels.scatter(weight[..., None] * edge, target)


def _with_edge(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge: Tensor,
    source: SortedIndex,
    target: SortedIndex,
) -> Tensor:
    return _attend(query, key, value, source, target, edge=edge)


def _inputs(graph: str, trains: bool, nodes: int) -> Inputs:
    edges = _DEGREE * nodes
    ends = [
        torch.randint(nodes, (edges,)) if graph == "uniform" else scenes.power_law(edges, nodes)
        for _ in range(2)
    ]
    with mode.use(mode.ORDINARY):  # or it would be counted with the call
        source, target = (tkernels.sort_index(end, nodes) for end in ends)
    query, key, value, grad = (torch.randn(nodes, _HEADS, _FEATURES) for _ in range(4))
    if not trains:
        return query, key, value, source, target
    return query, key, value, torch.randn(edges, _HEADS, _FEATURES), source, target, grad


def transformer(graph: str, trains: bool, nodes: int = _TIMED) -> Workload:
    """If it `trains`, edges have features too. Sorting is not timed."""
    return Workload(
        family="graphs",
        name=f"graph_attention/{graph}{'-edge-backward' if trains else ''}",
        inputs=functools.partial(_inputs, graph, trains, nodes),
        sample=functools.partial(_inputs, graph, trains, min(nodes, _COUNTED)),
        run=_with_edge if trains else _attend,
        rivals=(rivals.PYG, *rivals.ANEMOI),
        backward=4 if trains else 0,
        observe=_sums_of_edge_gradient if trains else lambda result, *inputs: result,
        sums=True,
    )


def _sums_of_edge_gradient(result: tuple[Tensor, ...], *inputs: Any) -> tuple[Tensor, ...]:
    """Contenders keep the edges in different orders."""
    *of_nodes, of_edges = result
    return *of_nodes, of_edges.square().sum(0)
