"""The mode says where plans go: to the GPU, or to whatever `testing` or `tuning` has plugged in.

It is one process-wide variable, read below the operator boundary. A `ContextVar` would break
`torch.compile(fullgraph=True)`, and would not reach the threads on which backward passes run.
"""

import contextlib
import importlib.util
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from tkernels.runtime.plan import Gpu, Plan, Result

PLAN_CACHE_SIZE = 4096


class Planner(Protocol):
    """Makes the plan for one call. `overrides` forces configurations, by name of search space."""

    def __call__(self, gpu: Gpu, **overrides: Any) -> Plan: ...


class Target(NamedTuple):
    """What stands behind a device: the GPU to plan for, and how to run a plan unobserved."""

    gpu: Gpu
    load: Callable[[Plan], Callable[..., Any]] | None  # None where plans are not run
    configs: Mapping[str, Any] = {}  # forced, by name of search space


@dataclass(slots=True)
class Entry:
    """A signature that has passed its check, and what runs it once it has been planned."""

    results: list[Result]
    run: Callable[..., Any] | None = None


class Mode:
    """The ordinary mode: kernels for GPU tensors only. Each mode has its own plan cache."""

    def __init__(self) -> None:
        self.plans: dict[object, Entry] = {}
        self._lock = threading.Lock()

    def takes(self, device: torch.device) -> bool:
        """Whether tensors on `device` go through the kernels."""
        return device.type == "cuda"

    def target(self, device: torch.device) -> Target:
        """For a device that this mode takes."""
        require_triton("GPU tensors")
        from tkernels.runtime import launcher

        return Target(launcher.describe(device), launcher.bind)

    def notice(self, planner: Planner, device: torch.device) -> None:
        """Hears of each new signature, whether or not this mode takes its device."""

    def around(self, entered: "Mode") -> "Mode":
        """The mode that results from entering another while this one is current."""
        return entered

    def bind(self, planner: Planner, device: torch.device) -> Callable[..., Any]:
        """The function that serves every call with one signature."""
        require_triton("GPU tensors")
        from tkernels.runtime import launcher

        return launcher.bind(planner(launcher.describe(device)))

    def remember(self, signature: object, entry: Entry) -> Entry:
        with self._lock:
            if len(self.plans) >= PLAN_CACHE_SIZE:
                del self.plans[next(iter(self.plans))]
            self.plans[signature] = entry
        return entry

    def forget(self) -> None:
        with self._lock:
            self.plans.clear()


ORDINARY = Mode()
current = ORDINARY

_M = TypeVar("_M", bound=Mode)


@contextlib.contextmanager
def use(mode: _M) -> Iterator[_M]:
    global current
    previous, current = current, current.around(mode)
    try:
        yield mode
    finally:
        current = previous


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def require_triton(purpose: str) -> None:
    if not has_triton():
        raise ModuleNotFoundError(
            f"tkernels needs Triton for {purpose}, and it is not installed", name="triton"
        )
