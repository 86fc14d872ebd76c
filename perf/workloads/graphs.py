"""Message passing, forward and backward, on graphs of ogbn-arxiv's size."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.runtime import mode

from .. import excerpts
from ..rivals import graphs as rivals
from ..targets import Goal, Leaner, Speedup
from ..workload import BOTH, GPU, Inputs, Workload, and_compiled
from . import scenes

_workload = functools.partial(Workload, family="graphs", sums=True, backward=1)

NODES, EDGES = 169_343, 2_315_598  # each citation in both directions

_AGAINST_PYG = Speedup(3, ("PyG",)), Leaner(3, "PyG")
EDGE_LIST = Goal("`gather_scatter` with backward, edge list", _AGAINST_PYG)
SORTED = Goal("`gather_scatter` with backward, sorted", (Speedup(1.2, (rivals.SPARSE_MM.name,)),))

_Ends = Callable[[int, int], Tensor]
GRAPHS: dict[str, _Ends] = {
    "uniform": lambda edges, nodes: torch.randint(nodes, (edges,)),
    "power-law": scenes.power_law,
}


def workloads() -> Iterator[Workload]:
    sizes = (256, torch.float32), (256, torch.bfloat16), (40, torch.float32)
    for graph, is_sorted, (width, dtype) in itertools.product(GRAPHS, (False, True), sizes):
        each = summed(graph, is_sorted, width, dtype)
        if width == 256:
            each = replace(each, goal=SORTED if is_sorted else EDGE_LIST)
        if width == 256 and not is_sorted:
            each = each.within(atomic_bytes=32e6)
        yield replace(each, quick=GPU if (graph, width, dtype) == ("uniform", *sizes[0]) else ())
    for graph in GRAPHS:
        yield _with_heads(graph)
    for is_sorted, edges in itertools.product((False, True), (2000, 20_000, 200_000)):
        each = summed("uniform", is_sorted, 64, torch.float32, edges // 10, edges)
        yield replace(each, size=edges, quick=() if is_sorted else BOTH)


def eighths(*shape: int) -> Tensor:
    """From -1 to 1. Times small integers, float32 adds all of a hub's exactly in any order."""
    return torch.randint(-8, 9, shape) / 8


def _with_heads(graph: str) -> Workload:
    """Forward alone, on the graph for which the attention kernels are counted."""
    nodes, edges = 1000, 14_000

    def inputs() -> Inputs:
        source, target = (GRAPHS[graph](edges, nodes) for _ in range(2))
        with mode.use(mode.ORDINARY):  # or it would be counted with the call
            by_target = tkernels.sort_index(target, nodes)
        return eighths(nodes, 4, 64), source, by_target, eighths(edges, 4)

    return _workload(
        name=f"gather_scatter/{graph}-sorted-heads",
        inputs=inputs,
        sample=inputs,
        run=lambda x, source, target, weight: tkernels.gather_scatter(
            x, source, target, weight=weight
        ),
        rivals=(rivals.INDEX_ADD,),
        backward=0,
        limits={"issued": 60 * edges},
    )


def summed(
    graph: str, is_sorted: bool, width: int, dtype: torch.dtype,
    nodes: int = NODES, edges: int = EDGES,
) -> Workload:  # fmt: skip
    """As in a GCN, whose weights need no gradient. Sorting is not timed, nor is making a CSR."""

    def inputs(nodes: int, edges: int) -> Inputs:
        ends: list[Any] = [GRAPHS[graph](edges, nodes) for _ in range(2)]
        if is_sorted:
            with mode.use(mode.ORDINARY):  # or it would be counted with the call
                ends = [tkernels.sort_index(end, nodes) for end in ends]
        x, grad = (eighths(nodes, width).to(dtype) for _ in range(2))
        return x, *ends, torch.randint(1, 4, (edges,)).to(dtype), grad

    return _workload(
        name=f"gather_scatter/{graph}{'-sorted' if is_sorted else ''}-{width}",
        dtype=dtype,
        inputs=functools.partial(inputs, nodes, edges),
        sample=functools.partial(inputs, 300, 300 * edges // nodes),
        run=lambda x, source, target, weight: tkernels.gather_scatter(
            x, source, target, len(x), weight=weight
        ),
        rivals=(*and_compiled(rivals.PYG), rivals.SPARSE_MM),
        excerpt=excerpts.of_features,
        limits={"launches": 4 if dtype == torch.float32 and not is_sorted else 6},
    )
