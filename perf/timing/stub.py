"""The whole host path of a GPU call, on CPU tensors, up to launches that do nothing."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from tkernels.runtime.call import launchers
from tkernels.runtime.launcher import Launcher, Loaded
from tkernels.tuning.gpus import stand_in

_CPU = torch.device("cpu")

_DRIVER = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)


def idle(*args: Any) -> None:
    """Stands where a kernel, or one of torch's fills, copies or sorts, would go to the driver."""


class Stub(Launcher):
    """Kernels are still compiled and looked up. Results are allocated and never written."""

    def __init__(self) -> None:
        super().__init__(_CPU, stand_in(90), _DRIVER)
        self.torch_step, self.is_reached = idle, False

    def load(self, kernel: Any) -> Loaded:
        self.is_reached = True
        return idle, None, None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """CPU tensors take the path of GPU tensors, in every thread."""
        launchers[_CPU] = self
        try:
            yield
        finally:
            del launchers[_CPU]
