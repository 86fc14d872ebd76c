"""Search spaces and heuristics for the matching kernels. `dtype` is the scores'."""

import torch

from tkernels.runtime.plan import Gpu
from tkernels.tuning import Config, Space


def _bidding(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp reduces without a barrier, so short rows get no more."""
    return {"BLOCK": 128, "num_warps": 1} if cols <= 256 else {"BLOCK": 1024, "num_warps": 4}


def _assign(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Several rows at a time, since a loop over single rows would wait on each load in turn."""
    if cols <= 32:
        return {"ROWS": 4 if rows <= 16 else 64, "COLS": 16, "num_warps": 1 if rows <= 16 else 4}
    return {"ROWS": 4, "COLS": 256, "num_warps": 2 if dtype.itemsize <= 4 else 4}


BIDDING = Space(
    "bidding",
    {"BLOCK": (32, 128, 256, 512, 1024, 2048), "num_warps": (1, 2, 4, 8)},
    _bidding,
    # At least one column a thread: warps that loaded the holders separately could disagree.
    lambda config: 1 <= config["BLOCK"] // (32 * config["num_warps"]) <= 8,
)
ASSIGN = Space(
    "assign",
    {"ROWS": (1, 4, 16, 64), "COLS": (16, 64, 256, 1024), "num_warps": (1, 2, 4, 8)},
    _assign,
    lambda config: 2 <= config["ROWS"] * config["COLS"] // (32 * config["num_warps"]) <= 16,
)
