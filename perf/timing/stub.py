"""The whole host path of a GPU call, on CPU tensors, up to launches that do nothing."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tkernels.runtime.launcher import Launcher, Loaded
from tkernels.runtime.mode import launchers
from tkernels.testing.launchers import CPU, NO_DRIVER
from tkernels.tuning.gpus import stand_in


def idle(*args: Any) -> None:
    """Stands where a kernel, or one of torch's fills, copies or sorts, would go to the driver."""


class Stub(Launcher):
    """Kernels are still compiled and looked up. Results are allocated and never written."""

    def __init__(self) -> None:
        super().__init__(CPU, stand_in(90), NO_DRIVER)
        self.is_reached = False

    def torch_step(self, fn: Callable[..., object], n_written: int) -> Callable[..., object]:
        return idle

    def load(self, kernel: Any) -> Loaded:
        self.is_reached = True
        return idle, None, None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """CPU tensors take the path of GPU tensors, in every thread."""
        launchers[CPU] = self
        try:
            yield
        finally:
            del launchers[CPU]
