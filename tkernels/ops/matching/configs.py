"""Search spaces and heuristics for the matching kernels. `dtype` is the scores'.

A scan space serves the kernels that look for each row's best column, and an assign space the one
that looks for each column's best row. Scores come from a matrix, or from boxes.
"""

import bisect

import torch

from tkernels.ops.matching.checks import MAX_SIDE
from tkernels.runtime.call import Gpu
from tkernels.tuning import Config, Space

HUNGARIAN_BLOCKS = (32, 128, 512, 1024, 2048, 4096)
"""The block sizes are few, since each is compiled separately.

While a program is small, idle lanes add little to a step's latency.
"""

HUNGARIAN_TILES = {"TILE": 1024, "num_warps": 16}
"""For longer sides, whose state is too large for the registers of one multiprocessor.

Sixteen warps shorten a step, but leave a thread 128 registers. Four tasks a thread would spill.
"""


def _matrix_scan(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp reduces without a barrier, so short rows get no more."""
    if cols <= 256:
        return {"BLOCK": 128, "num_warps": 1}
    return {"BLOCK": 1024, "num_warps": 4 if dtype == torch.float64 else 2}


def bid_warps(config: Config) -> int:
    """The warps of `bid_kernel`, enough that a thread has at most 8 columns.

    For each column it holds the rival's score and row as well as its own score.
    """
    return max(config["num_warps"], config["BLOCK"] // (32 * 8))


def _matrix_assign(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Several rows at a time, since a loop over single rows would wait on each load in turn."""
    if cols <= 32:
        return {"ROWS": 4 if rows <= 16 else 64, "COLS": 16, "num_warps": 1 if rows <= 16 else 4}
    if rows <= 2:
        return {"ROWS": 1, "COLS": 256, "num_warps": 2}
    return {"ROWS": 4, "COLS": 128, "num_warps": 2}


def _box_scan(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp, since there is a reduction for every row and a barrier would dominate it."""
    return {"ROWS": 8, "BLOCK": 128 if dtype == torch.float64 else 256, "num_warps": 1}


def _box_assign(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp, which reduces without a barrier. Eight anchors a thread spread the cost of a row.

    Tiles are narrower where anchors are few, to make more programs, and where an image has many
    boxes, to make each program shorter.
    """
    if cols <= 4096:
        return {"COLS": 64, "num_warps": 1}
    is_crowded = rows > 64 and cols < 2**18
    return {"COLS": 128 if is_crowded or dtype == torch.float64 else 256, "num_warps": 1}


def _task_aligned(gpu: Gpu, dtype: torch.dtype, boxes: int, points: int) -> Config:
    """A program goes through all points for one box. While boxes are few, it had best be wide."""
    warps = 8 if boxes <= 16 * gpu.multiprocessors else 2
    return {"BLOCK": 32 * warps * (2 if dtype == torch.float64 else 4), "num_warps": warps}


def hungarian_block(side: int) -> int:
    """The smallest block that covers `side`, or else MAX_SIDE, which is solved in tiles."""
    too_small = bisect.bisect_left(HUNGARIAN_BLOCKS, side)
    return HUNGARIAN_BLOCKS[too_small] if too_small < len(HUNGARIAN_BLOCKS) else MAX_SIDE


def hungarian_warps(block: int, config: Config) -> int:
    """The number of warps nearest to the configuration's that gives a thread from 1 to 16 tasks."""
    return min(max(config["num_warps"], block // (32 * 16)), block // 32)


def hungarian_group(block: int, warps: int) -> int:
    """How many agents claim a task at once: four a warp, if a thread has few enough tasks."""
    return min(4 * warps, 64 * 32 * warps // block)


def _hungarian(gpu: Gpu, dtype: torch.dtype, problems: int, side: int) -> Config:
    """Four tasks a thread, so up to 128 need no barrier. Over 8 warps would lack registers."""
    return {"num_warps": 1 if side <= 128 else 4 if side <= 512 else 8}


MATRIX_SCAN = Space(
    "bidding",
    {"BLOCK": (32, 128, 256, 512, 1024, 2048), "num_warps": (1, 2, 4, 8)},
    _matrix_scan,
    # At least one column a thread: warps that loaded the holders separately could disagree.
    lambda config: 1 <= config["BLOCK"] // (32 * config["num_warps"]) <= 16,
)
MATRIX_ASSIGN = Space(
    "assign",
    {"ROWS": (1, 4, 16, 64), "COLS": (16, 64, 128, 256, 1024), "num_warps": (1, 2, 4, 8)},
    _matrix_assign,
    lambda config: 2 <= config["ROWS"] * config["COLS"] // (32 * config["num_warps"]) <= 16,
)
BOX_SCAN = Space(
    "box_bidding",
    {"ROWS": (4, 8, 16), "BLOCK": (128, 256, 512), "num_warps": (1, 2, 4)},
    _box_scan,
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (2, 4, 8),
)
BOX_ASSIGN = Space(
    "box_assign",
    {"COLS": (64, 128, 256, 512, 1024), "num_warps": (1, 2, 4, 8)},
    _box_assign,
    lambda config: config["COLS"] // (32 * config["num_warps"]) in (1, 2, 4, 8),
)
TASK_ALIGNED = Space(
    "task_aligned",
    {"BLOCK": (128, 256, 512, 1024), "num_warps": (2, 8)},
    _task_aligned,
    lambda config: config["BLOCK"] // (32 * config["num_warps"]) in (2, 4),
)
ROTATED_SCAN = {"ROWS": 8, "BLOCK": 32, "num_warps": 1}
"""One box a thread: `bid_kernel` computes an overlap in three places, and would spill."""

CUT = {"BLOCK": 1024, "num_warps": 8}

RESOLVE = {"BLOCK": 32, "num_warps": 1}
"""One warp needs no barrier to learn if a box holds any of its points, and few boxes hold any point
of a short tile.
"""

NORMALISE = {"BLOCK": 128, "num_warps": 4}

# The block follows from the problem, so only the warps are left to choose. A departure from the
# heuristic is compiled once for each of up to three blocks.
HUNGARIAN = Space("augment", {"num_warps": (1, 2, 4, 8)}, _hungarian, departures=1)
