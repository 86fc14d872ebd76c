"""Search spaces and heuristics for the scatter kernels. `dtype` is the updates'."""

import torch

from tkernels.runtime.call import Gpu
from tkernels.runtime.layout import cdiv
from tkernels.tuning import Config, Space
from tkernels.tuning.space import Variants

INDICES_ONLY = {"ROWS": 512, "COLS": 1, "num_warps": 4}
"""For the passes that read only indices."""

_WIDTHS = (1, 4, 16, 64, 128)
_HEIGHTS = {1: 512, 4: 128, 16: 64, 64: 32}  # by width


def _width(cols: int) -> int:
    """The widest tile that leaves few lanes idle."""
    if cols <= 8:
        return 1 if cols == 1 else 4
    return 64 if 4 * cols > 3 * 64 * cdiv(cols, 64) else 16


def _tile(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Tall enough that a run or a hot slot has many rows in one tile to combine.

    And short enough that 10,000 edges with 8 heads fill the GPU. A height that followed `rows`
    would double the kernels to compile.
    """
    width = _width(cols)
    height = _HEIGHTS[width]
    # Every thread pays for the tile's sample and its assertion, so each takes many values.
    per_thread = 4 if width == 1 else 8 if width == 4 or dtype.itemsize > 4 else 16
    warps = height * width // (32 * per_thread)
    return {"ROWS": height, "COLS": width, "num_warps": warps}


def segment_vector(dtype: torch.dtype) -> int:
    """Columns in one access. Segments need no atomics, so half types can stream in full."""
    return 8 if dtype.itemsize == 2 else 4


def _segment(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp and one vector a lane: a program lasts as long as its longest segment."""
    width = _width(cols)
    return {"ROWS": min(32 * segment_vector(dtype) // width, 32), "COLS": width, "num_warps": 1}


def _edge_segment(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Each tile of columns follows the edges' indices anew, so wide rows take the widest."""
    width = 128 if 4 * cols > 3 * 128 * cdiv(cols, 128) else _width(cols)
    return {"ROWS": min(32 * segment_vector(dtype) // width, 32), "COLS": width, "num_warps": 1}


def _per_thread(config: Config) -> int:
    return config["ROWS"] * config["COLS"] // (32 * config["num_warps"])


TILE = Space(
    "scatter_tile",
    {"ROWS": (16, 32, 64, 128, 256, 512, 1024), "COLS": _WIDTHS, "num_warps": (2, 4, 8)},
    _tile,
    lambda config: 2 <= _per_thread(config) <= (4 if config["COLS"] == 1 else 16),
)


def crowding(rows: int, slots: int) -> str:
    """How often rows meet in a slot, which decides what a tall tile can combine."""
    return "sparse" if rows < slots else "hot" if rows >= 64 * slots else ""


def _variant(tuned_as: str, crowded: str) -> Space:
    """Those that differ only in crowding share their kernels, and so their 12 compilations."""
    label = ":".join(filter(None, [tuned_as.replace("sum", ""), crowded]))
    return TILE.variant(label, 1 if crowded else None) if label else TILE


TILES = Variants(
    ((tuned_as, crowded), _variant(tuned_as, crowded))
    for tuned_as in ("sum", "max", "softmax")
    for crowded in ("", "sparse", "hot")
)
"""Float sums have vector atomics. "max" stands for all that use integer ones to pick a winner."""

GATHER_TILE = TILE.variant("gather")
"""For backward, which has no atomics."""


def tile_space(tuned_as: str, rows: int, slots: int) -> Space:
    return TILES.get((tuned_as, crowding(rows, slots)), GATHER_TILE)


SEGMENT = Space(
    "scatter_owner",
    {"ROWS": (1, 2, 4, 8, 16, 32, 128), "COLS": _WIDTHS, "num_warps": (1, 4)},
    _segment,
    lambda config: 1 <= _per_thread(config) <= 8,
)
EDGE_SEGMENT = Space(
    "gather_owner",
    {"ROWS": (1, 2, 4, 8, 16, 32), "COLS": _WIDTHS, "num_warps": (1, 2)},
    _edge_segment,
    lambda config: 1 <= _per_thread(config) <= 8,
    departures=1,
)
