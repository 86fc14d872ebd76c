"""What a call costs in Python, with the launch stubbed, against a tiny `torch.add` on the CPU."""

import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import tkernels
from tkernels.runtime.layout import MEMO_SIZE

from ..workload import BOTH, Contender, Inputs, Workload

YARDSTICK = Contender("torch.add", torch.add, prepare=lambda *_: (torch.ones(16), torch.ones(16)))
SAME_SHAPE = "a repeated shape"
SMALLEST = 65

_empty = torch.empty  # no kernel runs, so no value is read


class HostCall(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[int], Inputs]  # of a different shape for each size


def _edges(n: int) -> Inputs:
    return _empty(n), _empty(n, dtype=torch.int), 0, 4


def _listed(n: int) -> Inputs:
    return [_empty(1 + n * step % 23, 4) for step in range(1, 9)], _empty(n, 4)


CALLS = {
    "add/tensors": HostCall(tkernels.add, lambda n: (_empty(n), _empty(n))),
    "mul/number": HostCall(tkernels.mul, lambda n: (_empty(n), 0.5)),
    "lt/broadcast": HostCall(tkernels.lt, lambda n: (_empty(n, 1), _empty(4))),
    "box_iou/matrix": HostCall(tkernels.box_iou, lambda n: (_empty(2, 4), _empty(n, 4))),
    "nms/image": HostCall(tkernels.nms, lambda n: (_empty(n, 4), _empty(n), 0.5)),
    "assign_boxes/image": HostCall(tkernels.assign_boxes, lambda n: (_empty(2, 4), _empty(n, 4))),
    "assign_boxes/list": HostCall(tkernels.assign_boxes, _listed),
    "bipartite_match/matrix": HostCall(tkernels.bipartite_match, lambda n: (_empty(2, n),)),
    "linear_assignment/matrix": HostCall(
        tkernels.linear_assignment, lambda n: (_empty(2 + n // 4096, 1 + n % 4096),)
    ),
    "scatter/sum": HostCall(tkernels.scatter, _edges),
    "scatter_max/edges": HostCall(tkernels.scatter_max, _edges),
}


def _shapes(arguments: Callable[[int], Inputs], count: int) -> Inputs:
    return (itertools.cycle([arguments(size) for size in range(SMALLEST, SMALLEST + count)]),)


def _next_shape(function: Callable[..., Any], shapes: Iterator[Inputs]) -> Any:
    return function(*next(shapes))


def growth(call: HostCall, shapes: int) -> tuple[int, int]:
    """The live objects and memory blocks that so many new shapes leave behind, under a stub.

    Other shapes go first, which fill the memos and load every kernel.
    """

    def live_after(sizes: range) -> tuple[int, int]:
        for size in sizes:
            call.function(*call.arguments(size))
        gc.collect()
        return len(gc.get_objects()), sys.getallocatedblocks()

    end = SMALLEST + shapes
    gc.freeze()  # what exists already would take seconds to collect and count
    try:
        live_after(range(SMALLEST, end, 97))
        before = live_after(range(end, end + 4 * MEMO_SIZE))
        after = live_after(range(SMALLEST, end))
    finally:
        gc.unfreeze()
    return after[0] - before[0], after[1] - before[1]


def workloads() -> Iterator[Workload]:
    host = functools.partial(Workload, family="host", quick=BOTH, stubbed=True)
    for name, (function, arguments) in CALLS.items():
        yield host(
            name=f"{name}-repeated",
            inputs=functools.partial(arguments, SMALLEST),
            run=function,
            rivals=(YARDSTICK,),
        )
        run = functools.partial(_next_shape, function)
        yield host(
            name=f"{name}-new-shape",
            # More than any memo holds, so each has been forgotten when it comes round again.
            inputs=functools.partial(_shapes, arguments, MEMO_SIZE + 1),
            run=run,
            rivals=(YARDSTICK, Contender(SAME_SHAPE, run, prepare=_one_shape(arguments))),
        )


def _one_shape(arguments: Callable[[int], Inputs]) -> Callable[..., Inputs]:
    return lambda *_: _shapes(arguments, 1)
