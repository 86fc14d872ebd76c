"""`interpret()` and `record()`: two modes that stand in for a GPU."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from triton.compiler import CompiledKernel

from tkernels.runtime import compiler, mode
from tkernels.runtime.plan import Gpu, Launch, Plan
from tkernels.testing import interpreter
from tkernels.tuning import Config
from tkernels.tuning.gpus import INTERPRETER, stand_in


@dataclass(frozen=True)
class RecordedLaunch:
    launch: Launch
    arch: int | str

    @property
    def name(self) -> str:
        return self.launch.name

    @property
    def grid(self) -> tuple[int]:
        return (self.launch.programs,)

    @property
    def compiled(self) -> CompiledKernel:
        return compiler.compile_launch(self.launch, self.arch)

    def __repr__(self) -> str:
        return f"{self.name}[{self.launch.programs}]"


class Launches(list[RecordedLaunch]):
    """The launches so far. `plans` holds the plan of each call, with its scratch and choices."""

    def __init__(self) -> None:
        super().__init__()
        self.plans: list[Plan] = []


class _StandIn(mode.Mode):
    """Takes tensors on `devices` through `execute`. GPU tensors run as they always do."""

    def __init__(
        self,
        devices: tuple[str, ...],
        gpu: Gpu,
        configs: Mapping[str, Config] | None,
        execute: Callable[[Plan, tuple[Any, ...]], Any],
    ) -> None:
        super().__init__()
        self.launches = Launches()
        self._gpu = gpu
        self._devices, self._configs, self._execute = devices, configs or {}, execute

    def takes(self, device: torch.device) -> bool:
        return device.type in self._devices or super().takes(device)

    def target(self, device: torch.device) -> mode.Target:
        if device.type not in self._devices:
            return super().target(device)
        load = self._load if self._gpu == INTERPRETER else None
        return mode.Target(self._gpu, load, self._configs)

    def _load(self, plan: Plan) -> Callable[..., Any]:
        return lambda *args: self._execute(plan, args)

    def bind(self, planner: mode.Planner, device: torch.device) -> Callable[..., Any]:
        if device.type not in self._devices:
            return super().bind(planner, device)
        return functools.partial(self._run, planner(self._gpu, **self._configs))

    def _run(self, plan: Plan, *args: Any) -> Any:
        self.launches.plans.append(plan)
        self.launches.extend(RecordedLaunch(launch, self._gpu.arch) for launch in plan.launches)
        return self._execute(plan, args)


@contextlib.contextmanager
def interpret(
    seed: int | None = None, *, configs: Mapping[str, Config] | None = None
) -> Iterator[Launches]:
    """Send CPU tensors through the real kernels, in Triton's interpreter.

    Outputs and scratch start out poisoned, and every access is checked: one outside its tensor,
    a read of something never written, a race between programs or a result left unwritten raises
    `KernelFault`. Yields the launches as `record` does, compiled only if `.compiled` is read.

    Args:
        seed: Shuffles the programs, and switches between them before each atomic or volatile load.
        configs: Launch configurations to force, by name of search space.

    >>> with tkernels.testing.interpret(seed=0) as launches:
    ...     tkernels.add(torch.ones(2), 1)
    tensor([2., 2.])
    >>> launches
    [binary_kernel[1]]
    """
    rng = None if seed is None else random.Random(seed)
    execute = functools.partial(interpreter.run_plan, rng=rng)
    with mode.use(_StandIn(("cpu",), INTERPRETER, configs, execute)) as active:
        yield active.launches


@contextlib.contextmanager
def record(
    arch: int | str = 90, *, configs: Mapping[str, Config] | None = None, compile: bool = True
) -> Iterator[Launches]:
    """Compile the launches for CPU or meta tensors, and run nothing. Results hold zeros.

    Args:
        arch: An NVIDIA compute capability such as 90, or an AMD name such as "gfx942".
        configs: Launch configurations to force, by name of search space.
        compile: False puts compilation off until a launch's `.compiled` is read.

    >>> with tkernels.testing.record() as launches:
    ...     _ = tkernels.add(torch.empty(2**32, device="meta"), 1)
    >>> "st.global.v4" in launches[0].compiled.asm["ptx"]
    True
    """

    def execute(plan: Plan, args: tuple[Any, ...]) -> Any:
        for launch in plan.launches if compile else ():
            compiler.compile_launch(launch, arch)
        slots = [*args, *plan.allocate()]
        for result in plan.results:
            slots[result.slot].zero_()
        return plan.collect(slots)

    with mode.use(_StandIn(("cpu", "meta"), stand_in(arch), configs, execute)) as active:
        yield active.launches
