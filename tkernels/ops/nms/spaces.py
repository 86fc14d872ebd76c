"""Search spaces and heuristics for the suppression kernels. `dtype` is the one computed in."""

import torch

from tkernels.runtime.plan import Gpu
from tkernels.tuning import Config, Space

PER_BOX = {"BLOCK": 256, "num_warps": 4}
"""For the keys and the gathering, which are too small a part of a call to tune."""


def _compare(gpu: Gpu, dtype: torch.dtype, images: int, boxes: int) -> Config:
    """One warp learns without a barrier that a rival is near none of its boxes, and skips it."""
    return {"COLS": 64 if dtype == torch.float64 else 128, "num_warps": 1}


def _settle(gpu: Gpu, dtype: torch.dtype, images: int, boxes: int) -> Config:
    """A larger chunk means fewer launches, but compares boxes that are already out.

    It also takes CHUNK^2 bits an image, so a batch that fills the GPU anyway gets a small one.
    """
    if boxes <= 128:
        return {"CHUNK": 128, "num_warps": 1}
    if boxes > 16384:
        return {"CHUNK": 4096, "num_warps": 16}
    if boxes <= 512 or images >= 128:
        return {"CHUNK": 512, "num_warps": 4}
    return {"CHUNK": 2048, "num_warps": 8}


COMPARE = Space(
    "nms_compare",
    {"COLS": (64, 128, 256, 512), "num_warps": (1, 2, 4)},
    _compare,
    lambda config: config["COLS"] // (32 * config["num_warps"]) in (2, 4, 8),
)
SETTLE = Space(
    "nms_settle",
    {"CHUNK": (64, 128, 512, 1024, 2048, 4096), "num_warps": (1, 2, 4, 8, 16)},
    _settle,
    lambda config: config["CHUNK"] // (32 * config["num_warps"]) in (2, 4, 8),
)
