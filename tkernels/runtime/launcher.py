"""The one door to the GPU: runs a plan on its tensors' device and that device's current stream."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tkernels.runtime import compiler
from tkernels.runtime.plan import Gpu, Plan
from tkernels.runtime.wrapper import Host, Loaded, wrap

DIRECT_LAUNCH = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "8"], ["3", "9"])
"""Whether `CompiledKernel.run` is known to take its arguments in the order that `wrapper` uses."""


@functools.cache
def describe(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        arch = driver.active.get_current_target().arch
    return Gpu(properties.name, arch, properties.multi_processor_count)


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """`empty(shape, strides, dtype)`, to be called while `device` is current."""

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # Inductor's allocator skips argument parsing and the dispatcher, which are most of the cost.
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", empty)


def _direct(kernel: CompiledKernel) -> Loaded:
    # Loads the binary onto the current device. `run` does too, but leaves `function` unset if an
    # earlier load has failed, or another thread is in the middle of one.
    kernel._init_handles()
    return Loaded(kernel.run, kernel.function, kernel.packed_metadata)


def _ordinary(kernel: CompiledKernel) -> Loaded:
    """Triton's public launch, which also calls a profiler's hooks."""

    def start(x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        kernel[x, y, z](*rest[5:], stream=stream)

    return Loaded(start)


def bind(plan: Plan) -> Callable[..., Any]:
    """Compile and load a plan's kernels, and return the function that runs it."""
    device, knobs = plan.device.index or 0, triton.knobs.runtime
    current_device = driver.active.get_current_device
    if current_device() != device:
        with torch.cuda.device(device):
            return bind(plan)
    if current_device is torch.cuda.current_device:  # by now CUDA needs no initialising
        current_device = torch._C._cuda_getDevice

    def is_diverted() -> object:
        hooks = knobs.launch_enter_hook if DIRECT_LAUNCH else None
        return current_device() != device or getattr(hooks, "calls", hooks)

    def detour(*args: Any) -> Any:
        if current_device() != device:
            with torch.cuda.device(device):
                return run(*args)
        profiled = wrap(plan, host._replace(is_diverted=lambda: False), [*map(_ordinary, kernels)])
        return profiled(*args)

    kernels = [compiler.compile_launch(each, plan.gpu.arch, device) for each in plan.launches]
    stream = driver.active.get_current_stream
    host = Host(is_diverted, detour, allocator(plan.device), stream, device)
    run = wrap(plan, host, [*map(_direct if DIRECT_LAUNCH else _ordinary, kernels)])
    return run
