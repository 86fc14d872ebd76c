"""A graph transformer's attention over sorted edges."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels import SortedIndex
from tkernels.runtime import mode

from .. import excerpts
from ..rivals import attention as rivals
from ..targets import Goal, Speedup
from ..workload import GPU, Inputs, Workload
from . import scenes

_TIMED, _COUNTED = 14_000, 1000  # nodes
_DEGREE, _HEADS, _FEATURES = 14, 4, 64


_PEER_ISSUED, _PEER_SECTORS = 106, 102  # an edge: anemoi's forward, with one warp
_PEER_PATH = 56_574  # on the power law, with its four warps

AHEAD = Goal(
    "`graph_attention` with backward, sorted", (Speedup(1, tuple(x.name for x in rivals.ANEMOI)),)
)


def workloads() -> Iterator[Workload]:
    edges = _DEGREE * _COUNTED
    for graph in ("uniform", "power-law"):
        forward = transformer(graph, False).within(
            issued=_PEER_ISSUED * edges, sectors_read=_PEER_SECTORS * edges
        )
        yield forward.within(path=_PEER_PATH / 3) if graph == "power-law" else forward
        yield replace(transformer(graph, True), goal=AHEAD, quick=GPU if graph == "uniform" else ())


def _with_edge(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge: Tensor,
    source: SortedIndex,
    target: SortedIndex,
) -> Tensor:
    return tkernels.graph_attention(query, key, value, source, target, edge=edge)


def _inputs(graph: str, trains: bool, nodes: int) -> Inputs:
    edges = _DEGREE * nodes
    ends = [
        torch.randint(nodes, (edges,)) if graph == "uniform" else scenes.power_law(edges, nodes)
        for _ in range(2)
    ]
    with mode.use(mode.ORDINARY):  # or it would be counted with the call
        source, target = (tkernels.sort_index(end, nodes) for end in ends)
    query, key, value, grad = (torch.randn(nodes, _HEADS, _FEATURES) for _ in range(4))
    edge = torch.randn(edges, _HEADS, _FEATURES)
    return query, key, value, edge, source, target, *([grad] if trains else [])


def transformer(graph: str, trains: bool, nodes: int = _TIMED) -> Workload:
    """Edges have features, since anemoi always reads some. Sorting is not timed."""
    return Workload(
        family="graphs",
        name=f"graph_attention/{graph}{'-backward' if trains else ''}",
        inputs=functools.partial(_inputs, graph, trains, nodes),
        sample=functools.partial(_inputs, graph, trains, min(nodes, _COUNTED)),
        run=_with_edge,
        rivals=(rivals.PYG, *rivals.ANEMOI),
        backward=4 if trains else 0,
        observe=_sums_of_edge_gradient if trains else lambda result, *inputs: result,
        sums=True,
        excerpt=excerpts.of_features,  # which here picks heads
    )


def _sums_of_edge_gradient(result: tuple[Tensor, ...], *inputs: Any) -> tuple[Tensor, ...]:
    """Contenders keep the edges in different orders."""
    *of_nodes, of_edges = result
    return *of_nodes, of_edges.square().sum(0, keepdim=True)
