"""The blocks of `testing` and `tuning`: modes, which stand in for a GPU, and observers of calls.

The open blocks are one process-wide list, read below the operator boundary. A `ContextVar` would
break `torch.compile(fullgraph=True)`, and would not reach the threads that run backward passes.
Blocks may end in any order, and a forked child starts outside every mode.
"""

import contextlib
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Plan

if TYPE_CHECKING:
    from tkernels.runtime.launcher import Launcher

launchers: dict[torch.device, "Launcher"] = {}
"""The launcher of each GPU that has been used."""


class Planner(Protocol):
    """Traces one call. `overrides` forces configurations, by name of search space."""

    def __call__(self, gpu: Gpu, **overrides: Any) -> Plan: ...


class Target(NamedTuple):
    """What stands behind a device: the GPU to plan for, and how to run a plan unobserved."""

    gpu: Gpu
    load: Callable[[Plan], Callable[..., Any]] | None  # None where plans are not run
    configs: Mapping[str, Any] = {}  # forced, by name of search space


class Mode:
    """Decides where calls go. This one changes nothing."""

    # Whether it also applies to threads that are in no mode of their own. A mode that makes up its
    # results, as `record` does, must not.
    is_shared = False
    is_observed = True  # whether observers hear of its calls
    launchers: Mapping[torch.device, "Launcher"] = {}
    """Calls on these devices take the same paths as to a GPU, and end in these launchers."""

    def stand_in(self, device: torch.device) -> Target | None:
        """The target for tensors on `device`, if this mode takes their calls."""
        return None

    def run(self, plan: Plan, args: Sequence[Any]) -> Any:
        """Serve a call that this mode has taken, and has no launcher for."""
        raise NotImplementedError

    def target(self, device: torch.device) -> Target | None:
        """The stand-in, or else the real GPU. None if such tensors reach no kernel."""
        if (target := self.stand_in(device)) is None and device.type == "cuda":
            launcher = launcher_for(device)
            return Target(launcher.gpu, launcher.replay)
        return target


class Observer(Protocol):
    """Hears of each call, from any thread, before it runs."""

    def notice(self, planner: Planner, device: torch.device, args: tuple[Any, ...]) -> None: ...


@dataclass(eq=False)
class _Block:
    owner: Mode | Observer
    thread: threading.Thread
    is_inherited: bool


ORDINARY = Mode()
ORDINARY.launchers = launchers
_CPU = torch.device("cpu")
blocks: list[_Block] = []  # outermost first
_T = TypeVar("_T", bound=Mode | Observer)


def _leave_in_child() -> None:
    blocks[:] = [block for block in blocks if block.is_inherited]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)


@contextlib.contextmanager
def use(owner: _T, *, inherited: bool = False) -> Iterator[_T]:
    """An `inherited` block stays open in forked children. It must not change any call."""
    blocks.append(block := _Block(owner, threading.current_thread(), inherited))
    try:
        yield owner
    finally:
        with contextlib.suppress(ValueError):  # this may be a forked child
            blocks.remove(block)


def current() -> Mode:
    """This thread's innermost mode, or else the latest that another thread shares."""
    modes = [(x.owner, x.thread) for x in blocks[::-1] if isinstance(x.owner, Mode)]
    own = [mode for mode, thread in modes if thread is threading.current_thread()]
    return (*own, *(mode for mode, _ in modes if mode.is_shared), ORDINARY)[0]


def cpu_is_ordinary() -> bool:
    """Whether CPU tensors take the CPU path, with nothing tracing or observing them.

    They do not under `perf host`, which gives the CPU a launcher.
    """
    return not (is_dynamo_compiling() or blocks or _CPU in launchers)


def observers() -> list[Observer]:
    """The observers whose blocks are open, innermost first."""
    return [x.owner for x in blocks[::-1] if not isinstance(x.owner, Mode)]


def unobserved_launchers() -> Mapping[torch.device, "Launcher"]:
    """The launchers that the short path may use inside a block.

    There are none while an observer is open, since it hears only of calls on the general path.
    """
    return {} if observers() else current().launchers


def launcher_for(device: torch.device) -> "Launcher":
    if device not in launchers:
        require_triton("GPU tensors")
        from tkernels.runtime import launcher

        launchers[device] = launcher.for_device(device)
    return launchers[device]


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def require_triton(purpose: str) -> None:
    if not has_triton():
        raise ModuleNotFoundError(
            f"tkernels needs Triton for {purpose}, and it is not installed", name="triton"
        )
