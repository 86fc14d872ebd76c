"""Launchers that watch what they are given, and the base of the two that need no GPU.

They stand below `Call` and the templates, so a call reaches them by the route that it always takes.
"""

import dataclasses
import functools
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime.arguments import Const, Multiple, Number, leaves
from tkernels.runtime.call import Gpu
from tkernels.runtime.checks import Result
from tkernels.runtime.launcher import Launcher, Loaded
from tkernels.runtime.operator import Operator
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.runtime.template import Example, Template
from tkernels.testing.launches import Launches, RecordedLaunch
from tkernels.testing.regions import Region, Tensors, poisoned, restored_on_bad_index
from tkernels.tuning import Config

CPU = torch.device("cpu")
NO_DRIVER = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)

_BEFORE_ARGUMENTS = 8  # what `start` takes between the number of programs and a kernel's arguments


class Watched(Launcher):
    """Notes each call's plan and each launch, and forces `configs`.

    It fails a launch whose arguments are not of the sort that its kernel was compiled for, and a
    call that was about to run though the operator's checks refuse it.
    """

    def __init__(
        self,
        device: torch.device,
        gpu: Gpu,
        triton_driver: Any,
        configs: Mapping[str, Config] | None = None,
    ) -> None:
        super().__init__(device, gpu, triton_driver)
        self.overrides, self.launches = configs or None, Launches[Any]()
        self._thread = threading.local()  # its `tensors` are those of the thread's current call
        self._allocate, self.allocate = self.allocate, self._new_buffer

    def run(
        self, name: str, launch: Callable[..., None], results: list[Result], args: Sequence[Any]
    ) -> Any:
        return self._call(name, args, functools.partial(super().run, name, launch, results, args))

    def template(self, examples: Sequence[Example], scalars: Sequence[int]) -> Template:
        template = super().template(examples, scalars)
        name, run = examples[0].plan.name, template.run
        template.run = lambda numbers, args, stream: self._call(
            name, args, functools.partial(run, numbers, args, stream)
        )
        return template

    def replay(self, plan: Plan) -> Callable[..., Any]:
        run = super().replay(plan)
        return lambda *args: self._with_tensors(Tensors(plan, args), functools.partial(run, *args))

    def prepare(self, launch: Launch) -> Loaded:
        start, function, metadata = super().prepare(launch)

        def noted(programs: int, *passed: Any) -> None:
            given = self._as_given(launch, programs, passed)
            self.launches.append(RecordedLaunch(given, self.gpu.arch))
            start(programs, *passed)

        return noted, function, metadata

    def _call(self, name: str, args: Sequence[Any], run: Callable[[], Any]) -> Any:
        operator = Operator.by_name[name]
        try:
            operator.check(*args)
        except (TypeError, ValueError) as error:  # a GPU would not have raised it
            raise AssertionError(
                f"{name}: a call has got past the checks that refuse it"
            ) from error
        plan = operator.trace(tuple(args), self.gpu, **self.overrides or {})
        output = self._with_tensors(Tensors(plan, args), run)
        if output is not None or not plan.results:  # or else a template has turned the call down
            self.launches.plans.append(plan)
        return output

    def _with_tensors(self, tensors: Tensors, run: Callable[[], Any]) -> Any:
        self._thread.tensors = tensors
        try:
            return run()
        finally:
            del self._thread.tensors

    def _new_buffer(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        self._thread.tensors.values.append(buffer := self._allocate(shape, strides, dtype))
        return buffer

    def _as_given(self, launch: Launch, programs: int, passed: tuple[Any, ...]) -> Launch:
        """The kernel of `launch`, with the grid and the arguments that it is being started on."""

        def described(wanted: Any, value: Any) -> Any:
            if isinstance(wanted, tuple):
                pairs = zip(wanted, value, strict=True)
                return tuple.__new__(type(wanted), [described(*pair) for pair in pairs])
            if isinstance(wanted, Const):
                return wanted
            if isinstance(value, Tensor):
                value = self._thread.tensors.describe(value)
            if unmet := _unmet(wanted, value, torch.iinfo(launch.index_dtype)):
                raise AssertionError(f"{launch.name} is compiled for {unmet}, and got {value!r}")
            if isinstance(wanted, Operand):  # a kernel gets only the address
                return dataclasses.replace(value, dtype=wanted.dtype, aligned=wanted.aligned)
            return type(wanted)(value)

        args = described(launch.args, passed[_BEFORE_ARGUMENTS:])
        return dataclasses.replace(launch, programs=programs, args=args)


def _unmet(wanted: Any, value: Any, indices: torch.iinfo) -> str | None:
    """What a kernel that is compiled for `wanted` assumes and `value` breaks, or None."""
    if isinstance(wanted, Number):
        is_number = isinstance(value, int | float if isinstance(wanted, float) else int)
        return None if is_number else f"a number of {wanted.dtype}"
    if isinstance(wanted, Operand):
        if not isinstance(value, Operand) or value.dtype.itemsize != wanted.dtype.itemsize:
            return f"a tensor of {wanted.dtype}"
        if wanted.aligned and not value.aligned:
            return "an aligned tensor"
        value = max(value.extent, value.numel)
    elif not isinstance(value, int):
        return "an index"
    elif isinstance(wanted, Multiple) and value % wanted.of:
        return f"a multiple of {wanted.of}"
    return f"{indices.bits}-bit indices" if value > indices.max else None


class OnCpu(Watched):
    """Runs kernels on CPU tensors. Buffers start out poisoned, and results must be written."""

    def __init__(
        self, gpu: Gpu, seed: int | None = None, configs: Mapping[str, Config] | None = None
    ) -> None:
        super().__init__(CPU, gpu, NO_DRIVER, configs)
        self._rng = None if seed is None else random.Random(seed)

    def start(self, launch: Launch, regions: dict[int, Region]) -> None:
        """Run one launch and note it. `regions` has a region for each tensor, by number."""
        raise NotImplementedError

    def prepare(self, launch: Launch) -> Loaded:
        def start(programs: int, *passed: Any) -> None:
            given, tensors = self._as_given(launch, programs, passed), self._thread.tensors
            numbers = [x.number for x in leaves(given.args) if isinstance(x, Operand)]
            self.start(given, {number: tensors.region(number) for number in numbers})

        return start, None, None

    def torch_step(self, fn: Callable[..., object], n_written: int) -> Callable[..., object]:
        def step(*given: Tensor) -> None:
            regions = [*map(self._thread.tensors.region_of, given)]
            for region in regions[n_written:]:
                region.require_written()
            fn(*given)
            for region in regions[:n_written]:
                region.mark_written()

        return step

    def _with_tensors(self, tensors: Tensors, run: Callable[[], Any]) -> Any:
        with restored_on_bad_index(tensors.targets):
            output = super()._with_tensors(tensors, run)
        for result in () if output is None else leaves(output):
            tensors.region_of(result).require_written()
        return output

    def _new_buffer(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        return poisoned(super()._new_buffer(shape, strides, dtype))
