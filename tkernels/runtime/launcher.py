"""The one door to the GPU: runs a plan on its tensors' device and that device's current stream."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from triton.runtime import driver

from tkernels.runtime import compiler
from tkernels.runtime.plan import Const, Gpu, Launch, Multiple, Number, Operand, Plan, Scalar

DIRECT_LAUNCH = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "8"])
"""Whether `CompiledKernel.run` is known to take its arguments in the order used here."""

Step = Callable[[Sequence[Any], int], None]


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        arch = driver.active.get_current_target().arch
    return Gpu(properties.name, arch, properties.multi_processor_count)


def _expression(value: Any) -> str:
    match value:
        case tuple():
            return "(" + "".join(f"{_expression(item)}, " for item in value) + ")"
        case Operand():
            return f"slots[{value.slot}].data_ptr()"
        case Scalar():
            return f"{'float' if value.dtype.is_floating_point else 'int'}(slots[{value.slot}])"
        case Number():
            return repr(float(value.value) if value.dtype.is_floating_point else int(value.value))
        case Multiple():
            return repr(value.value)
        case Const() | None:
            return "None"  # compiled in: Triton skips it
    return repr(int(value))


def packer(launch: Launch) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function from slots to the kernel's arguments.

    It is one generated expression, in which Python folds the fixed tuples into constants. Walking
    the nested arguments on each call would cost more than the launch.
    """
    return eval(f"lambda slots: {_expression(launch.args)}", {"inf": math.inf, "nan": math.nan})


def _bind_launch(launch: Launch, arch: int | str, device: int) -> Step:
    kernel = compiler.compile_launch(launch, arch, device)
    programs, pack = launch.programs, packer(launch)
    ordinary = kernel[programs, 1, 1]  # loads the binary onto the current device
    if not DIRECT_LAUNCH:
        return lambda slots, stream: ordinary(*pack(slots), stream=stream)

    run, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    knobs = triton.knobs.runtime

    def step(slots: Sequence[Any], stream: int) -> None:
        if getattr(knobs.launch_enter_hook, "calls", knobs.launch_enter_hook):  # a profiler
            ordinary(*pack(slots), stream=stream)
        else:
            run(programs, 1, 1, stream, function, metadata, None, None, None, *pack(slots))

    return step


def _bind_step(step: Any, arch: int | str, device: int) -> Step:
    if isinstance(step, Launch):
        return _bind_launch(step, arch, device)
    return lambda slots, stream: step(slots)


def bind(plan: Plan) -> Callable[..., Any]:
    """Compile and load a plan's kernels, and return the function that runs it."""
    device = plan.device.index or 0
    current_device, current_stream = (
        driver.active.get_current_device,
        driver.active.get_current_stream,
    )
    if current_device() != device:
        with torch.cuda.device(device):
            return bind(plan)
    steps = [_bind_step(step, plan.gpu.arch, device) for step in plan.steps]
    allocate, collect = plan.allocate, plan.collect

    def run(*args: Any) -> Any:
        if current_device() != device:
            with torch.cuda.device(device):
                return run(*args)
        slots = [*args, *allocate()]
        stream = current_stream(device)
        for step in steps:
            step(slots, stream)
        return collect(slots)

    return run
