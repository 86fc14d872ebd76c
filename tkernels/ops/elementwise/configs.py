"""Search spaces and heuristics for the elementwise layouts. `dtype` is the widest operand's."""

import torch

from tkernels.runtime.call import Gpu
from tkernels.runtime.layout import VECTOR_BYTES
from tkernels.tuning import Config, Space

SHORT = 16  # an axis shorter than this cannot fill a side of a square tile
LONG = 256  # beside a short axis, an axis this long gets a tile of 4 x LONG instead

_WARPS = (2, 4, 8)


def _block(dtype: torch.dtype) -> int:
    """Two 128-bit accesses to each operand for each thread of four warps."""
    return 2 * 128 * VECTOR_BYTES // dtype.itemsize


def _per_thread_is_sane(config: Config) -> bool:
    return 4 <= config.get("ROWS", 1) * config["COLS"] // (32 * config["num_warps"]) <= 32


def _flat(gpu: Gpu, dtype: torch.dtype, elements: int) -> Config:
    return {"COLS": _block(dtype), "num_warps": 4}


def _gathered(gpu: Gpu, dtype: torch.dtype, elements: int) -> Config:
    """One vector a thread: every element has an address of its own to keep in registers."""
    return {"COLS": 512 if dtype.itemsize >= 4 else _block(dtype) // 2, "num_warps": 4}


def _rows(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """The widest tile that leaves at most a third of its lanes idle."""
    block = _block(dtype)
    for width in (block, 256, 64, 16):
        height = block // width
        if 2 * -(-cols // width) * -(-rows // height) * block <= 3 * rows * cols:
            break
    else:
        width = 64 if cols > 32 else 16
    return {"ROWS": block // width, "COLS": width, "num_warps": 4}


def _transposed(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """Runs of at least 64 bytes both ways, so that every sector fetched is used."""
    if rows < SHORT:  # such as an image's three channels
        return {"ROWS": 4, "COLS": LONG, "num_warps": 4}
    side = 64 if dtype.itemsize <= 2 else 32
    return {"ROWS": side, "COLS": side, "num_warps": 8 if dtype.itemsize in (2, 8) else 4}


_BLOCKS = {"COLS": (512, 1024, 2048, 4096, 8192), "num_warps": _WARPS}
FLAT = Space("elementwise_flat", _BLOCKS, _flat, _per_thread_is_sane)
GATHERED = Space("elementwise_gathered", _BLOCKS, _gathered, _per_thread_is_sane)
ROWS = Space(
    "elementwise_rows",
    {
        "ROWS": (1, 2, 4, 8, 16, 32, 64, 128, 256),
        "COLS": (16, 64, 256, 512, 1024, 2048, 4096),
        "num_warps": (4, 8),
    },
    _rows,
    _per_thread_is_sane,
)
TRANSPOSED = Space(
    "elementwise_transposed",
    {"ROWS": (4, 16, 32, 64, 128), "COLS": (16, 32, 64, 128, LONG), "num_warps": (4, 8)},
    _transposed,
    _per_thread_is_sane,
)
