"""PyG's layers, stock and accelerated, forward and backward, on graphs of ogbn-arxiv's size.

A user who wants speed adds the self-loops once, so no layer here adds them in each call.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat import pyg

from .. import excerpts
from ..results import COMPILED
from ..targets import Goal, Leaner, Speedup
from ..workload import GPU, Contender, Inputs, Workload, and_compiled
from .graphs import EDGES, GRAPHS, NODES, eighths

_HEADS, _WIDTH, _EDGE_WIDTH = 8, 256, 16
_LEANER = Leaner(3, "PyG")

_workload = functools.partial(Workload, family="graphs", sums=True, judged_by_cpu_path=True)


def workloads() -> Iterator[Workload]:
    for make, goal in LAYERS.items():
        for graph in GRAPHS if goal else ["power-law"]:
            is_quick = graph == "uniform"
            yield replace(
                make(graph, NODES, EDGES, _WIDTH), goal=goal, quick=GPU if is_quick else ()
            )


def _pairs(graph: str, nodes: int, edges: int) -> Tensor:
    return torch.stack([GRAPHS[graph](edges, nodes) for _ in range(2)])


@functools.cache
def _layer(name: str, width: int, is_accelerated: bool) -> Any:
    from torch_geometric import nn

    heads = width, width // _HEADS, _HEADS
    with torch.device("cpu"):
        layer = {
            "gat": lambda: nn.GATConv(*heads, add_self_loops=False),
            "gatv2": lambda: nn.GATv2Conv(*heads, add_self_loops=False),
            "transformer": lambda: nn.TransformerConv(*heads),
            "gine": lambda: nn.GINEConv(nn.Linear(width, width), edge_dim=_EDGE_WIDTH),
        }[name]()
    return pyg.accelerate(layer) if is_accelerated else layer


def _whole(name: str, graph: str, nodes: int, edges: int, width: int) -> Workload:
    """With its projections. Their results are exact, so rounding takes none across a ReLU's 0."""

    def inputs() -> Inputs:
        with torch.random.fork_rng([]):  # only the first call makes the layer
            state = _layer(name, width, False).state_dict()
        state = {key: eighths(*x.shape) / 8 for key, x in state.items()}
        rest = [_pairs(graph, nodes, edges)]
        rest += [eighths(edges, _EDGE_WIDTH)] if name == "gine" else []
        return eighths(nodes, width), state, rest, eighths(nodes, width)

    def call(x: Tensor, state: dict[str, Tensor], rest: list[Tensor], layer: Any) -> Tensor:
        return torch.func.functional_call(layer, state, (x, *rest))

    def with_stock(x: Tensor, state: Any, rest: Any, grad: Tensor) -> Inputs:
        return x, state, rest, _layer(name, width, False), grad

    return _workload(
        name=f"{name}/{graph}",
        inputs=inputs,
        run=lambda x, state, rest: call(x, state, rest, _layer(name, width, True)),
        needs="torch_geometric",
        rivals=and_compiled(Contender("PyG", call, "torch_geometric", with_stock)),
        backward=1,
        is_step=True,
    )


gat, gatv2, transformer, gine = (
    functools.partial(_whole, name) for name in ("gat", "gatv2", "transformer", "gine")
)


def transformer_attention(graph: str, nodes: int, edges: int, width: int) -> Workload:
    """The layer's `propagate`, and the call that the adapter makes in its place."""

    def inputs(nodes: int, edges: int) -> Inputs:
        query, key, value, grad = (eighths(nodes, _HEADS, width // _HEADS) for _ in range(4))
        return query, key, value, _pairs(graph, nodes, edges), grad

    def propagate(query: Tensor, key: Tensor, value: Tensor, pairs: Tensor, layer: Any) -> Tensor:
        out = layer.propagate(pairs, query=query, key=key, value=value, edge_attr=None)
        layer._alpha = None  # as its `forward` does
        return out

    def with_stock(*inputs: Any) -> Inputs:
        return *inputs[:-1], _layer("transformer", width, False), inputs[-1]

    return _workload(
        name=f"transformer/attention-{graph}",
        inputs=functools.partial(inputs, nodes, edges),
        sample=functools.partial(inputs, 300, 300 * edges // nodes),
        run=lambda query, key, value, pairs: tkernels.graph_attention(query, key, value, *pairs),
        rivals=and_compiled(Contender("PyG", propagate, "torch_geometric", with_stock)),
        backward=3,
        excerpt=excerpts.of_features,  # which here picks heads
    )


LAYERS: dict[Callable[[str, int, int, int], Workload], Goal | None] = {
    gat: Goal("`GATConv` with backward", (Speedup(3, ("PyG",)), _LEANER)),
    gatv2: Goal("`GATv2Conv` with backward", (Speedup(5, ("PyG",)), _LEANER)),
    transformer_attention: Goal(
        "`TransformerConv`'s attention with backward",
        (Speedup(10, ("PyG",)), Speedup(2, (COMPILED,)), _LEANER),
    ),
    transformer: None,
    gine: None,
}
