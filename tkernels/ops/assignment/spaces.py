"""The search space and heuristic of the assignment kernel. `dtype` is the costs'."""

import torch

from tkernels.runtime.plan import Gpu
from tkernels.tuning import Config, Space


def _augment(gpu: Gpu, dtype: torch.dtype, problems: int, side: int) -> Config:
    """One warp reduces without a barrier, which pays until it has more than four tasks a thread."""
    return {"lanes_each": 4}


def warps(block: int, config: Config) -> int:
    """At most 8, beyond which a thread has too few registers."""
    return min(max(block // (32 * config["lanes_each"]), 1), 8)


# The block follows from the problem, so what is left to choose is how many lanes a thread takes.
AUGMENT = Space("augment", {"lanes_each": (1, 2, 4, 8)}, _augment)
