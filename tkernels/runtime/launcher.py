"""The one door to the GPU: runs a call on its tensors' device and that device's current stream."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tkernels.runtime import compiler
from tkernels.runtime.arguments import map_leaves
from tkernels.runtime.call import Call, Gpu
from tkernels.runtime.checks import Result
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.runtime.template import Example, Template

DIRECT_LAUNCH = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "8"], ["3", "9"])
"""Whether `CompiledKernel.run` is known to take its arguments in the order that `Call` uses."""

_NO_HOOKS = SimpleNamespace(calls=())
_NO_KNOBS = SimpleNamespace(launch_enter_hook=_NO_HOOKS, launch_exit_hook=_NO_HOOKS)

Loaded = tuple[Callable[..., object], object, object]
"""A kernel on its device: `start`, and the function and metadata to give it.

`start` is `CompiledKernel.run`, or takes the same: the grid's three sizes, the stream, the
function, the metadata, three Nones in place of a profiler's metadata and hooks, and then the
kernel's arguments.
"""


class Launcher:
    """One device, with the kernels that are loaded on it, by cache key, and its templates.

    All that reaches the device comes from `allocate`, `prepare` and `torch_step`. The emulator and
    the interpreter are launchers that replace those three.
    """

    def __init__(self, device: torch.device, gpu: Gpu, triton_driver: Any) -> None:
        self.gpu, self._index = gpu, device.index or 0
        self.kernels: dict[Hashable, Loaded] = {}
        self.templates: dict[Hashable, Template | None] = {}  # None where making one has failed
        self.overrides: Mapping[str, Any] | None = None  # forced configurations, by search space
        self._knobs = triton.knobs.runtime if DIRECT_LAUNCH else _NO_KNOBS
        self.is_profiled = False
        self._current_stream = triton_driver.get_current_stream
        self._current_device = triton_driver.get_current_device
        if self._current_device is torch.cuda.current_device:  # by now CUDA needs no initialising
            self._current_device = getattr(torch._C, "_cuda_getDevice", self._current_device)
        try:  # Inductor's allocator skips argument parsing and the dispatcher, most of the cost
            self.allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        except AttributeError:
            self.allocate = lambda shape, strides, dtype: torch.empty_strided(
                shape, strides, dtype=dtype, device=device
            )

    def stream(self) -> int | None:
        """The stream to launch on, or None if another device is current."""
        on_enter, on_exit = self._knobs.launch_enter_hook, self._knobs.launch_exit_hook
        try:
            hooks = on_enter.calls or on_exit.calls
        except AttributeError:  # a chain of hooks has been replaced by one function, or by None
            hooks = getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit)
        # When a profiler comes or goes, every kernel needs the other `start` that `load` can give.
        if not hooks if self.is_profiled else hooks:
            self.is_profiled, self.kernels, self.templates = not self.is_profiled, {}, {}
        return self._current_stream(self._index) if self._current_device() == self._index else None

    def _as_current(self) -> AbstractContextManager[Any]:
        is_current = self._current_device() == self._index
        return nullcontext() if is_current else torch.cuda.device(self._index)

    def run(
        self, name: str, launch: Callable[..., None], results: list[Result], args: Sequence[Any]
    ) -> Any:
        """Allocate the results, and call `launch(call, *results, *args)`."""
        if (stream := self.stream()) is None:
            with self._as_current():
                return Launcher.run(self, name, launch, results, args)
        call = Call(name, self, stream)
        if len(results) == 1:
            shape, dtype, _, order = results[0]
            out = call.empty(shape, dtype, order)
            launch(call, out, *args)
            return out
        outputs = [call.empty(shape, dtype, order) for shape, dtype, _, order in results]
        launch(call, *outputs, *args)
        return tuple(outputs) or None

    def compile(
        self,
        key: Hashable,
        kernel: Any,
        warps: int,
        args: tuple[Any, ...],
        constants: tuple[Any, ...],
        wide: bool,
    ) -> Loaded:
        """Load the kernel for a new cache key.

        Several keys can stand for one kernel, so it may be compiled already.
        """
        loaded = self.kernels[key] = self.prepare(
            Launch.of(kernel, 1, warps, args, constants, wide)
        )
        return loaded

    def template(self, examples: Sequence[Example], scalars: Sequence[int]) -> Template:
        return Template(self, examples, scalars)

    def torch_step(self, fn: Callable[..., object], n_written: int) -> Callable[..., object]:
        """What to call in place of `fn`, which writes the first `n_written` of its tensors."""
        return fn

    def prepare(self, launch: Launch) -> Loaded:
        return self.load(compiler.compile_launch(launch, self.gpu.arch, self._index))

    def load(self, kernel: CompiledKernel) -> Loaded:
        if DIRECT_LAUNCH and not self.is_profiled and hasattr(kernel, "_init_handles"):
            # Loads the binary onto the current device. `run` does too, but leaves `function`
            # unset if an earlier load has failed, or another thread is in the middle of one.
            kernel._init_handles()
            return kernel.run, kernel.function, kernel.packed_metadata

        def start(
            x: int,
            y: int,
            z: int,
            stream: int,
            function: None,
            metadata: None,
            profiler_metadata: None,
            on_enter: None,
            on_exit: None,
            *args: Any,
        ) -> None:
            """Takes what `CompiledKernel.run` takes, but makes Triton's public launch.

            That finds the function and metadata itself, and calls a profiler's hooks.
            """
            kernel[x, y, z](*args, stream=stream)

        return start, None, None

    def replay(self, plan: Plan) -> Callable[..., Any]:
        """Load a plan's kernels, and return a function that runs it on tensors like its own."""
        with self._as_current():
            loaded = {id(launch): self.prepare(launch) for launch in plan.launches}

        def run(*args: Any) -> Any:
            with self._as_current(), torch.no_grad():
                values = [
                    *args,
                    *[self.allocate(x.shape, x.strides, x.dtype) for x in plan.buffers],
                ]
                for step in plan.steps:
                    if not isinstance(step, Launch):
                        tensors = [values[x.number] for x in (*step.writes, *step.reads)]
                        self.torch_step(step.fn, len(step.writes))(*tensors)
                        continue
                    start, *handles = loaded[id(step)]
                    passed = map_leaves(functools.partial(_tensor_for, values), step.args)
                    stream = self._current_stream(self._index)
                    start(step.programs, 1, 1, stream, *handles, None, None, None, *passed)
            return plan.collect(values)

        return run


def _tensor_for(values: Sequence[Any], leaf: Any) -> Any:
    return values[leaf.number] if type(leaf) is Operand else leaf


def for_device(device: torch.device) -> Launcher:
    properties = torch.cuda.get_device_properties(device)
    with torch.cuda.device(device):
        arch = driver.active.get_current_target().arch
    gpu = Gpu(properties.name, arch, properties.multi_processor_count)
    return Launcher(device, gpu, driver.active)
