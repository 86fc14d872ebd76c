"""The search space and heuristic of the assignment kernel. `dtype` is the costs'."""

import torch

from tkernels.ops.assignment.checks import MAX_SIDE
from tkernels.runtime.plan import Gpu
from tkernels.tuning import Config, Space

BLOCKS = (32, 128, 512, 1024, 2048, MAX_SIDE)
"""Each is a compilation. While a program is small, idle lanes add little to a step's latency."""


def block(side: int) -> int:
    """The smallest that covers `side`, or else the largest."""
    return next((each for each in BLOCKS if each >= side), MAX_SIDE)


def warps(block: int, config: Config) -> int:
    """The nearest to the configuration's that gives a thread from 1 to 16 tasks."""
    return min(max(config["num_warps"], block // (32 * 16)), block // 32)


def _augment(gpu: Gpu, dtype: torch.dtype, problems: int, side: int) -> Config:
    """Four tasks a thread, so up to 128 need no barrier. Over 8 warps would lack registers."""
    return {"num_warps": min(max(block(side) // (32 * 4), 1), 8)}


# The block follows from the problem, so only the warps are left to choose. A departure from the
# heuristic is compiled once for each of up to three blocks.
AUGMENT = Space("augment", {"num_warps": (1, 2, 4, 8)}, _augment, departures=1)
