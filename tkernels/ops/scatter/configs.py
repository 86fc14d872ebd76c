"""Search spaces and heuristics for the scatter kernels. `dtype` is the updates'."""

from typing import NamedTuple

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.call import Gpu
from tkernels.runtime.layout import cdiv, memoised, next_power_of_2
from tkernels.tuning import Config, Space
from tkernels.tuning.space import Variants

INDICES_ONLY = {"ROWS": 512, "COLS": 1, "num_warps": 4}
"""For the passes that read only indices."""

CHUNK_SIZE = 256
"""The rows of a long segment that are reduced together. It sets the order of sums: not tuned."""

SLAB_BYTES = 32_000_000
"""Of accumulators that atomics go to at one time. An H100's L2 has 50 MB, and rows pass through."""

_WIDTHS = (1, 4, 16, 64, 128)
_HEIGHTS = {1: 512, 4: 128, 16: 128, 64: 32}  # by width


def accumulator_dtype(dtype: torch.dtype, reduce: str) -> torch.dtype:
    """`kernels/accumulators.py` gives the reasons."""
    if dtype.is_floating_point and reduce not in ("max", "min"):
        return dtypes.working_float(dtype)
    if reduce == "mean":
        return dtype if dtype.itemsize == 8 else torch.int64
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def slab_cols(rows: int, slots: int, cols: int, itemsize: int) -> int:
    """The columns to reduce at a time, so that their accumulators stay in L2.

    Each slab reads the indices again. So there is only one unless slots are met often enough to
    gain by a cache, and a slab that fits is still two sectors wide.
    """
    if rows >= 2 * slots:
        for width in (cols, 64, 16):
            if width <= cols and slots * width * itemsize <= SLAB_BYTES:
                return width
    return cols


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


class Atomics(NamedTuple):
    """How `accumulate_kernel` lays out its tile."""

    depth: int  # consecutive rows in each thread
    lanes: int  # that share those rows
    height: int
    warps: int


@memoised
def atomics(height: int, width: int, warps: int, has_vectors: bool, operands: int) -> Atomics:
    """For a configuration, and a term with that many operands as wide as the rows.

    Wide rows take one warp, which then needs no barrier. It holds as many as its registers allow.
    """
    if width < 16:
        return Atomics(
            1, 1, height, warps if has_vectors else without_vectors(height, width, warps)
        )
    lanes = min(width // 4 if has_vectors else width, 32)
    deepest = (16 if has_vectors or width <= 64 else 8) // next_power_of_2(cdiv(operands, 2))
    depth = min(height * lanes // 32, deepest)
    return Atomics(depth, lanes, depth * 32 // lanes, 1)


def without_vectors(height: int, width: int, warps: int) -> int:
    """The warps for a tile whose values each have an address: over 8 a thread can spill."""
    return max(warps, height * width // (32 * 8))


def segment_vector(dtype: torch.dtype) -> int:
    """Columns in one access. Segments need no atomics, so half types can stream in full."""
    return 8 if dtype.itemsize == 2 else 4


def _segment(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """One warp and one vector a lane: a program lasts as long as its longest segment."""
    width = _width(cols)
    return {"ROWS": min(32 * segment_vector(dtype) // width, 32), "COLS": width, "num_warps": 1}


def _edge_segment(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Each tile of columns follows the edges' indices anew, so wide rows take the widest."""
    vector = segment_vector(dtype)
    widths = (256, 128) if cols % vector == 0 and dtype.itemsize < 8 else (128,)
    width = next((n for n in widths if 4 * cols > 3 * n * cdiv(cols, n)), _width(cols))
    return {"ROWS": min(cdiv(32 * vector, width), 32), "COLS": width, "num_warps": 1}


def _per_thread(config: Config) -> int:
    return config["ROWS"] * config["COLS"] // (32 * config["num_warps"])


def segment_lanes(config: Config, dtype: torch.dtype, cols: int) -> int:
    """The lanes that Triton gives to one row of the tile. A wrong guess costs only time."""
    vector = 1 if cols % segment_vector(dtype) else min(segment_vector(dtype), 16 // dtype.itemsize)
    return min(cdiv(config["COLS"], min(vector, _per_thread(config) or 1)), 32)


def for_exponentials(config: Config) -> Config:
    """A few heads take a lane each. Their exponentials cost more than a vector load would save."""
    if config["COLS"] > 4:
        return config
    return {**config, "ROWS": min(config["ROWS"], 32 * config["num_warps"] // config["COLS"])}


def rows_in_flight(config: Config, dtype: torch.dtype) -> int:
    """On the sorted path: so many that each lane has 128 bytes on their way. Not timed."""
    return 4 if _per_thread(config) * dtype.itemsize > 16 else 8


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
    {"ROWS": (1, 2, 4, 8, 16, 32), "COLS": (*_WIDTHS, 256), "num_warps": (1, 2)},
    _edge_segment,
    lambda config: 1 <= _per_thread(config) <= 8,
    departures=1,
)
