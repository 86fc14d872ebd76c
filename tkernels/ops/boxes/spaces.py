"""Search spaces and heuristics for the box kernels. `dtype` is the result's."""

import torch

from tkernels.runtime.layout import cdiv
from tkernels.runtime.plan import VECTOR_BYTES, Gpu
from tkernels.tuning import Config, Space
from tkernels.tuning.space import fills

_ROWS_EACH = (2, 4, 8, 16, 32, 64)


def _rows(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """As many rows for each load of the columns as still leaves programs to fill the GPU."""
    per_thread = 4 if dtype == torch.float64 else 8
    if cols > 1024:
        width, warps = 128 * per_thread, 4
    else:
        width, warps = 32 * max(VECTOR_BYTES // dtype.itemsize, 4), 1
    tiles = cdiv(cols, width)
    enough = [n for n in _ROWS_EACH[:-1] if fills(gpu, tiles * cdiv(rows, n) * warps // 4)]
    return {"COLS": width, "rows_each": max(enough, default=4), "num_warps": warps}


def _pairs(gpu: Gpu, dtype: torch.dtype, pairs: int) -> Config:
    return {"BLOCK": 128 * VECTOR_BYTES // dtype.itemsize, "num_warps": 4}


IOU_ROWS = Space(
    "iou_rows",
    {"COLS": (128, 256, 512, 1024, 2048), "rows_each": _ROWS_EACH, "num_warps": (1, 2, 4, 8)},
    _rows,
    lambda config: config["COLS"] // (32 * config["num_warps"]) in (4, 8),
)
IOU_PAIRS = Space(
    "iou_pairs",
    {"BLOCK": (128, 256, 512, 1024, 2048), "num_warps": (1, 2, 4, 8)},
    _pairs,
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (2, 4, 8),
)
