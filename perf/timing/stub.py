"""The whole host path of a GPU call, on CPU tensors, up to a launch that does nothing."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from tkernels.runtime import mode
from tkernels.runtime.plan import Gpu

_GPU = Gpu("stub", 90, 132)
_DRIVER = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)


class _IdleKernel:
    function = packed_metadata = None

    def _init_handles(self) -> None:
        """There is no device to load it onto."""

    @staticmethod
    def run(*args: Any, stream: int | None = None) -> None:
        """Stands where Triton's launcher would pass the arguments to the driver."""

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return self.run


class Stub(mode.Mode):
    """Kernels are still compiled and looked up. Results are allocated and never written."""

    loaded = 0  # kernels

    def takes(self, device: torch.device) -> bool:
        return True

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        from tkernels.runtime import compiler, launcher

        compile_launch = compiler.compile_launch

        def compile_idle(launch: Any, arch: int | str, device: int | None = None) -> _IdleKernel:
            compile_launch(launch, arch)
            self.loaded += 1
            return _IdleKernel()

        driver = SimpleNamespace(active=_DRIVER)
        with (
            mock.patch.multiple(launcher, driver=driver, describe=lambda device: _GPU),
            mock.patch.object(compiler, "compile_launch", compile_idle),
            mode.use(self),
        ):
            yield
