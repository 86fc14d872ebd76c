"""A plan as straight-line Python: walking its steps on each call would cost more than the launch.

    def run(x0, x1, x2):
        if is_diverted(): return detour(x0, x1, x2)
        x3 = empty(shape3, strides3, dtype3)
        stream = current_stream(device)
        start0(programs0, 1, 1, stream, function0, metadata0, None, None, None,
               (x3.data_ptr(), fixed0), (x0.data_ptr(), fixed1), float(x2), fixed2)
        return x3

Sizes are closed over, not written in, so plans that differ only in them share one compiled text.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tkernels.runtime.plan import Const, Launch, Operand, Plan, Scalar, leaves

_makers: dict[object, Callable[..., Callable[..., Any]]] = {}


class Host(NamedTuple):
    """What a wrapper calls."""

    is_diverted: Callable[[], object]
    detour: Callable[..., Any]
    empty: Callable[..., torch.Tensor]
    current_stream: Callable[[int], int]
    device: int


class Loaded(NamedTuple):
    """A kernel on its device. `start` takes the arguments of `CompiledKernel.run`."""

    start: Callable[..., object]
    function: object = None
    metadata: object = None


def wrap(plan: Plan, host: Host, kernels: Sequence[Loaded]) -> Callable[..., Any]:
    """The function that runs `plan`, given a kernel for each of its launches."""
    loaded = iter(kernels)
    forms: list[tuple[Any, ...]] = []
    steps: list[tuple[Any, ...]] = []
    for step in plan.steps:
        if isinstance(step, Launch):
            forms.append(step.parts.form)
            steps.append((*next(loaded), step.programs, step.parts.numbers))
        else:
            forms.append(tuple(each.slot for each in (*step.writes, *step.reads)))
            steps.append((step.fn,))
    key = (len(plan.arguments), len(plan.buffers), *[each.slot for each in plan.results], *forms)
    if (make := _makers.get(key)) is None:
        namespace: dict[str, Any] = {}
        exec(_source(plan), namespace)
        make = _makers[key] = namespace["make"]
    return make(*host, [(each.shape, each.strides, each.dtype) for each in plan.buffers], steps)


def _names(operands: Sequence[Operand]) -> str:
    return ", ".join(f"x{each.slot}" for each in operands)


def _source(plan: Plan) -> str:
    arguments = ", ".join(f"x{slot}" for slot in range(len(plan.arguments)))
    once, each_call = [], [f"if is_diverted(): return detour({arguments})"]
    for i, buffer in enumerate(plan.buffers):
        layout = f"shape{buffer.slot}, strides{buffer.slot}, dtype{buffer.slot}"
        once.append(f"{layout} = buffers[{i}]")
        each_call.append(f"x{buffer.slot} = empty({layout})")
    each_call.append("stream = current_stream(device)")
    for i, step in enumerate(plan.steps):
        if isinstance(step, Launch):
            once.append(f"start{i}, function{i}, metadata{i}, programs{i}, numbers = steps[{i}]")
            position = itertools.count()
            passed = ", ".join(_argument(each, position, once) for each in step.args)
            handles = f"function{i}, metadata{i}, None, None, None"
            each_call.append(f"start{i}(programs{i}, 1, 1, stream, {handles}, {passed})")
        else:
            once.append(f"call{i}, = steps[{i}]")
            each_call.append(f"call{i}({_names((*step.writes, *step.reads))})")
    each_call.append(f"return {_names(plan.results)}")
    run = "\n        ".join([f"def run({arguments}):", *each_call])
    make = f"def make({', '.join(Host._fields)}, buffers, steps):"
    return "\n    ".join([make, *once, run, "return run"])


def _argument(value: Any, position: Iterator[int], once: list[str] | None) -> str:
    """The expression for a kernel argument. Parts that no call changes are moved to `once`."""
    if once is not None and not any(isinstance(x, Operand | Scalar) for x in leaves(value)):
        name = f"fixed{len(once)}"
        once.append(f"{name} = {_argument(value, position, None)}")
        return name
    match value:
        case tuple():
            return "(" + "".join(f"{_argument(item, position, once)}, " for item in value) + ")"
        case Operand():
            return f"x{value.slot}.data_ptr()"
        case Scalar():
            return f"{'float' if value.dtype.is_floating_point else 'int'}(x{value.slot})"
        case Const() | None:
            return "None"  # compiled in: Triton skips it
    return f"numbers[{next(position)}]"
