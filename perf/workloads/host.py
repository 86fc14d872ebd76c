"""What a call costs in Python, with the launch stubbed, against a tiny `torch.add` on the CPU."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import tkernels
from perf.targets import Goal, Speedup
from perf.workload import BOTH, Contender, Inputs, Workload
from tkernels.runtime.mode import PLAN_CACHE_SIZE

YARDSTICK = Contender("torch.add", torch.add, prepare=lambda *_: (torch.ones(16), torch.ones(16)))
REPEATED = Goal(
    "Host cost of a repeated `add`", (Speedup(1 / 4, (YARDSTICK.name,), "wall"),), needs_gpu=False
)

_empty = torch.empty  # no kernel runs, so no value is read

# Each call, and its arguments for a size.
_CALLS: dict[str, tuple[Callable[..., Any], Callable[[int], Inputs]]] = {
    "add/tensors": (tkernels.add, lambda n: (_empty(n), _empty(n))),
    "mul/number": (tkernels.mul, lambda n: (_empty(n), 0.5)),
    "lt/broadcast": (tkernels.lt, lambda n: (_empty(n, 1), _empty(4))),
    "box_iou/matrix": (tkernels.box_iou, lambda n: (_empty(2, 4), _empty(n, 4))),
    "assign_boxes/image": (tkernels.assign_boxes, lambda n: (_empty(2, 4), _empty(n, 4))),
    "bipartite_match/matrix": (tkernels.bipartite_match, lambda n: (_empty(2, n),)),
    "scatter/sum": (tkernels.scatter, lambda n: (_empty(n), torch.zeros(n, dtype=torch.int), 0, 4)),
}
_SMALLEST = 65


def _shapes(arguments: Callable[[int], Inputs]) -> Inputs:
    """More than the plan cache holds, so that each has been forgotten when it comes round again."""
    sizes = range(_SMALLEST, _SMALLEST + PLAN_CACHE_SIZE + 1)
    return (itertools.cycle([arguments(size) for size in sizes]),)


def _next_shape(function: Callable[..., Any], shapes: Iterator[Inputs]) -> Any:
    return function(*next(shapes))


def workloads() -> Iterator[Workload]:
    host = functools.partial(Workload, family="host", rivals=(YARDSTICK,), quick=BOTH, stubbed=True)
    for name, (function, arguments) in _CALLS.items():
        yield host(
            name=f"{name}-repeated",
            inputs=functools.partial(arguments, _SMALLEST),
            run=function,
            goal=REPEATED if function is tkernels.add else None,
        )
        yield host(
            name=f"{name}-new-shape",
            inputs=functools.partial(_shapes, arguments),
            run=functools.partial(_next_shape, function),
        )
