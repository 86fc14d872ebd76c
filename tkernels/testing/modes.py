"""`interpret()`, `execute()` and `record()`: three modes that stand in for a GPU."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tkernels.runtime import compiler, mode
from tkernels.runtime.plan import Plan
from tkernels.testing import foreign
from tkernels.testing.executor import Emulator
from tkernels.testing.interpreter import Interpreter
from tkernels.testing.launchers import CPU, Watched
from tkernels.testing.launches import Launches, RecordedLaunch, Run
from tkernels.testing.ptx import native
from tkernels.tuning import Config, lookup
from tkernels.tuning.gpus import INTERPRETER, stand_in


class Launching(mode.Mode):
    """Gives `device` another launcher.

    `tune()` runs plans through `load` to time them, and tunes nothing if that is None.
    """

    is_shared = True

    def __init__(
        self,
        device: torch.device,
        launcher: Watched,
        load: Callable[[Plan], Callable[..., Any]] | None = None,
    ) -> None:
        self.launchers = ChainMap({device: launcher}, mode.launchers)
        self._targets = {device: mode.Target(launcher.gpu, load, launcher.overrides or {})}
        lookup.refresh()  # so that launches follow the tuning cache as it is now, as plans do

    def stand_in(self, device: torch.device) -> mode.Target | None:
        return self._targets.get(device)


class _Recording(mode.Mode):
    """Plans the calls on CPU and meta tensors. GPU tensors run as they always do."""

    def __init__(self, target: mode.Target, compile: bool) -> None:
        self.launches = Launches[RecordedLaunch]()
        self._target, self._compile = target, compile

    def stand_in(self, device: torch.device) -> mode.Target | None:
        return self._target if device.type in ("cpu", "meta") else None

    def run(self, plan: Plan, args: Sequence[Any]) -> Any:
        self.launches.plans.append(plan)
        self.launches.extend(RecordedLaunch(launch, plan.gpu.arch) for launch in plan.launches)
        for launch in plan.launches if self._compile else ():
            compiler.compile_launch(launch, plan.gpu.arch)
        return plan.zeros()


@contextlib.contextmanager
def interpret(
    seed: int | None = None, *, configs: Mapping[str, Config] | None = None
) -> Iterator[Launches[RecordedLaunch]]:
    """Send CPU tensors through the real kernels, in Triton's interpreter.

    Calls take the routes that they take to a GPU, and only the launcher is replaced.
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
    launcher, for_tuning = Interpreter(INTERPRETER, seed, configs), Interpreter(INTERPRETER, seed)
    with mode.use(Launching(CPU, launcher, for_tuning.replay)):
        yield launcher.launches


@contextlib.contextmanager
def execute(
    arch: int = 90, seed: int | None = None, *, configs: Mapping[str, Config] | None = None
) -> Iterator[Launches[Run]]:
    """Send CPU tensors through the PTX that the kernels compile to, thread by thread.

    It checks all that `interpret` does, and what only compiled code has: alignment, shared memory,
    barriers, and races between the warps of a program. A fault raises `KernelFault`, and an
    instruction that it does not know `UnsupportedPtx`. Yields a `Run` for each launch so far.
    It needs a C compiler. Your own kernels run too: `kernel[grid](...)` on CPU tensors is compiled
    as Triton would compile it for `arch`, and is checked and listed like the others.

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
    emulator = Emulator(stand_in(arch), seed, configs)
    with foreign.intercepted(), mode.use(Launching(CPU, emulator)):
        yield emulator.launches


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
    with mode.use(_Recording(mode.Target(stand_in(arch), None, configs or {}), compile)) as active:
        yield active.launches
