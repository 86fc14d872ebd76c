"""What decides, in the adapters, how our code runs and whether it is worth it."""

from collections.abc import Callable
from typing import Any

import torch

from tkernels.runtime import mode


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kept from `torch.compile`, which would compile it again for each step's numbers of boxes."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def takes_cpu_path(x: torch.Tensor) -> bool:
    """Whether `x` is on the CPU, outside any mode. Work that only spares a wait is a loss there."""
    return x.is_cpu and mode.cpu_is_ordinary()
