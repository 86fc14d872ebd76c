"""`interpret()`, `execute()` and `record()`: three modes that stand in for a GPU."""

import collections
import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from triton.compiler import CompiledKernel

from tkernels.runtime import compiler, mode
from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Launch, Plan
from tkernels.testing import executor, interpreter
from tkernels.testing.ptx import native
from tkernels.testing.ptx.kernel import Work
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


@dataclass(frozen=True)
class Run(RecordedLaunch):
    """A launch that `execute` ran, and the work that it did. None of these is a time.

    Args:
        instructions: PTX instructions issued by warps, moves left out.
        by_line: The same, by line of source, such as "atomic.py:41".
        longest: Those along the longest program's slowest warps, from barrier to barrier.
        sectors_read, sectors_written: 32-byte sectors of global memory, counted for each warp's
            access, before any cache. Atomics are not among them.
        atomics: One for each thread's instruction, so a vector counts once.
        hottest: The most atomics on one address.
    """

    by_line: collections.Counter[str] = field(compare=False)
    longest: int
    sectors_read: int
    sectors_written: int
    atomics: int
    hottest: int

    @property
    def instructions(self) -> int:
        return self.by_line.total()

    def __repr__(self) -> str:
        counts = ("instructions", "longest", "sectors_read", "sectors_written", "atomics")
        return " ".join([super().__repr__(), *(f"{x}={getattr(self, x)}" for x in counts)])


_L = TypeVar("_L", bound=RecordedLaunch)


class Launches(list[_L]):
    """The launches so far. `plans` holds the plan of each call, with its scratch and choices."""

    def __init__(self) -> None:
        super().__init__()
        self.plans: list[Plan] = []


class _StandIn(mode.Mode):
    """Takes tensors on `devices` through `run_plan`. GPU tensors run as they always do."""

    def __init__(
        self,
        devices: tuple[str, ...],
        gpu: Gpu,
        configs: Mapping[str, Config] | None,
        run_plan: Callable[[Plan, Sequence[Any]], Any],
        is_shared: bool,
    ) -> None:
        self.launches = Launches[RecordedLaunch]()
        self.is_shared, self._devices, self._run_plan = is_shared, devices, run_plan
        self._target = mode.Target(gpu, self._load if gpu == INTERPRETER else None, configs or {})

    def stand_in(self, device: torch.device) -> mode.Target | None:
        return self._target if device.type in self._devices else None

    def run(self, plan: Plan, args: Sequence[Any]) -> Any:
        self.launches.plans.append(plan)
        self.launches.extend(RecordedLaunch(launch, plan.gpu.arch) for launch in plan.launches)
        return self._run_plan(plan, args)

    def _load(self, plan: Plan) -> Callable[..., Any]:
        return lambda *args: self._run_plan(plan, args)


@contextlib.contextmanager
def interpret(
    seed: int | None = None, *, configs: Mapping[str, Config] | None = None
) -> Iterator[Launches[RecordedLaunch]]:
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
    run_plan = functools.partial(interpreter.run_plan, rng=rng)
    with mode.use(_StandIn(("cpu",), INTERPRETER, configs, run_plan, is_shared=True)) as active:
        yield active.launches


@contextlib.contextmanager
def execute(
    arch: int = 90, seed: int | None = None, *, configs: Mapping[str, Config] | None = None
) -> Iterator[Launches[Run]]:
    """Send CPU tensors through the PTX that the kernels compile to, thread by thread.

    It checks all that `interpret` does, and what only compiled code has: alignment, shared memory,
    barriers, and races between the warps of a program. A fault raises `KernelFault`, and an
    instruction that it does not know `UnsupportedPtx`. Yields a `Run` for each launch so far.
    It needs a C compiler.

    Args:
        arch: An NVIDIA compute capability.
        seed: Shuffles the programs, and switches warps at each barrier, atomic and volatile load.
        configs: Launch configurations to force, by name of search space.

    >>> with tkernels.testing.execute(seed=0) as runs:
    ...     tkernels.add(torch.ones(1024), 1).sum()
    tensor(2048.)
    >>> [(run.name, run.grid, run.sectors_read, run.sectors_written) for run in runs]
    [('binary_kernel', (1,), 128, 128)]
    """
    if not isinstance(arch, int):
        raise ValueError(f"execute: arch must be an NVIDIA compute capability, got {arch!r}")
    native.machine()  # without a C compiler, fail here rather than inside some operator
    rng, runs = None if seed is None else random.Random(seed), Launches[Run]()

    def report(launch: Launch, work: Work) -> None:
        runs.append(Run(launch, arch, *work))

    run_plan = functools.partial(executor.run_plan, rng=rng, report=report)
    with mode.use(_StandIn(("cpu",), stand_in(arch), configs, run_plan, is_shared=True)) as active:
        runs.plans = active.launches.plans
        yield runs


@contextlib.contextmanager
def record(
    arch: int | str = 90, *, configs: Mapping[str, Config] | None = None, compile: bool = True
) -> Iterator[Launches[RecordedLaunch]]:
    """Compile the launches for CPU or meta tensors, and run nothing. Results hold zeros.

    Only this thread's calls are recorded, with the backward passes that it starts.

    Args:
        arch: An NVIDIA compute capability such as 90, or an AMD name such as "gfx942".
        configs: Launch configurations to force, by name of search space.
        compile: False puts compilation off until a launch's `.compiled` is read.

    >>> with tkernels.testing.record() as launches:
    ...     _ = tkernels.add(torch.empty(2**32, device="meta"), 1)
    >>> "st.global.v4" in launches[0].compiled.asm["ptx"]
    True
    """

    def run_plan(plan: Plan, args: Sequence[Any]) -> Any:
        for launch in plan.launches if compile else ():
            compiler.compile_launch(launch, arch)
        return plan.zeros()

    recording = _StandIn(("cpu", "meta"), stand_in(arch), configs, run_plan, is_shared=False)
    with mode.use(recording):
        yield recording.launches
