"""What decides, in the adapters, how our code runs and whether it is worth it."""

from collections.abc import Callable
from typing import Any

import torch

from tkernels.runtime import mode


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, hidden from `torch.compile`.

    That would compile it again whenever the numbers of boxes change, which is at every step.
    """
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def takes_cpu_path(x: torch.Tensor) -> bool:
    """Whether `x` is on the CPU, outside any mode.

    Extra work that only avoids waiting for a GPU would be wasted there.
    """
    return x.is_cpu and mode.cpu_is_ordinary()
