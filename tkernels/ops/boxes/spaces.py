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


def _pairs_backward(gpu: Gpu, dtype: torch.dtype, pairs: int) -> Config:
    """A box a thread, whose four gradients are one vector."""
    return {"BLOCK": 128, "num_warps": 4}


def _bidding(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp, since there is a reduction for every row and a barrier would dominate it."""
    return {"ROWS": 8, "BLOCK": 128 if dtype == torch.float64 else 256, "num_warps": 1}


def _assign(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Eight anchors a thread spread the cost of fetching each row, if there are enough of them."""
    if cols <= 4096:
        return {"COLS": 128, "num_warps": 2}
    return {"COLS": 512, "num_warps": 4 if dtype == torch.float64 else 2}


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
IOU_PAIRS_BACKWARD = Space(
    "iou_pairs_backward",
    {"BLOCK": (64, 128, 256, 512), "num_warps": (1, 2, 4, 8)},
    _pairs_backward,
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (1, 2),
)
BOX_BIDDING = Space(
    "box_bidding",
    {"ROWS": (4, 8, 16), "BLOCK": (128, 256, 512), "num_warps": (1, 2, 4)},
    _bidding,
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (2, 4, 8),
)
BOX_ASSIGN = Space(
    "box_assign",
    {"COLS": (64, 128, 256, 512, 1024), "num_warps": (1, 2, 4, 8)},
    _assign,
    lambda config: config["COLS"] // (32 * config["num_warps"]) in (1, 2, 4, 8),
)

SUM_BACKWARD_PROGRAMS = 2048
"""A box's partners are split until there are about this many programs."""


def sum_backward_tile(
    dtype: torch.dtype, own: int, partners: int, partners_adjacent: bool
) -> Config:
    """Long in the direction in which the upstream gradient is contiguous, if there is room.

    The tile sets the order of a float sum, so it depends on the shapes alone and is not tuned.
    """
    along_partners = partners >= 32 if partners_adjacent else own < 32
    tile = {"OWN": 8, "PARTNERS": 64} if along_partners else {"OWN": 64, "PARTNERS": 8}
    return {**tile, "num_warps": 8 if dtype == torch.float64 else 4}
