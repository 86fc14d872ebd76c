"""The GPUs that plans are made for where there is no real one."""

import torch

from tkernels.runtime import mode
from tkernels.runtime.call import Gpu

_MULTIPROCESSORS = 132  # an H100's, so that the heuristics choose as they would there

INTERPRETER = Gpu("interpreter", 90, _MULTIPROCESSORS)
"""Entries are kept by the name of their GPU, so those timed in the interpreter never serve a real
one.
"""


def stand_in(arch: int | str) -> Gpu:
    """A GPU to compile for."""
    return Gpu(f"stand-in for {arch}", arch, _MULTIPROCESSORS)


def target_for(device: torch.device, active: mode.Mode | None = None) -> mode.Target:
    """The target for tensors on `device`. If they reach no kernel, it is a GPU to plan for."""
    active = active or mode.current()
    target = active.target(device)
    if target is None and torch.cuda.is_available():
        target = active.target(torch.device("cuda", torch.cuda.current_device()))
    return target or mode.Target(stand_in(90), None)
