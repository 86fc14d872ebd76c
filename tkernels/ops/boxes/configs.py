"""Search spaces and heuristics for the box kernels.

`dtype` is the result's for overlap, and the one computed in for NMS.
"""

import torch

from tkernels.runtime.call import Gpu
from tkernels.runtime.layout import VECTOR_BYTES, cdiv
from tkernels.tuning import Config, Space
from tkernels.tuning.space import programs_to_fill

_ROWS_EACH = (2, 4, 8, 16, 32, 64)


def _rows(gpu: Gpu, dtype: torch.dtype, rows: int, cols: int) -> Config:
    """As many rows for each load of the columns as still leaves programs to fill the GPU.

    Beyond eight rows, four waves of programs must be left, so that a last wave that is nearly empty
    costs little. A multiprocessor holds at most about 32 of these warps.
    """
    if cols > 1024:
        width, warps = 512 if dtype is torch.float64 else 1024, 4
    else:  # a vector of results a thread, and at least four
        width, warps = 256 if dtype.itemsize == 2 else 128, 1
    tiles = cdiv(cols, width) or 1
    groups = cdiv(programs_to_fill(gpu) * 4 // warps, tiles)
    most = (rows - 1) // (groups - 1 or 1) if groups > 1 else 32  # rows each, for that many groups
    if most > 8:
        most = max(8, min(most, rows * tiles * warps // (4 * 32 * gpu.multiprocessors)))
    rows_each = 4 if most < 2 else 32 if most >= 32 else 1 << most.bit_length() - 1
    return {"COLS": width, "rows_each": rows_each, "num_warps": warps}


def _pairs(gpu: Gpu, dtype: torch.dtype, pairs: int) -> Config:
    """One vector of results a thread.

    In float32, once there are programs enough to fill the GPU, a thread takes two, which share the
    cost of its set-up.
    """
    block = 128 * VECTOR_BYTES // dtype.itemsize
    doubled = dtype == torch.float32 and pairs >= 2 * block * programs_to_fill(gpu)
    return {"BLOCK": block, "num_warps": 2 if doubled else 4}


def _pairs_backward(gpu: Gpu, dtype: torch.dtype, pairs: int) -> Config:
    """A box a thread, whose four gradients are one vector."""
    return {"BLOCK": 128, "num_warps": 4}


def _compare(gpu: Gpu, dtype: torch.dtype, images: int, boxes: int) -> Config:
    """One warp a program.

    It can then skip a rival box that is near none of its own boxes, with no barrier to agree on
    that.
    """
    return {"COLS": 64 if dtype == torch.float64 or images * boxes <= 8192 else 128, "num_warps": 1}


def _suppress(gpu: Gpu, dtype: torch.dtype, images: int, boxes: int) -> Config:
    """A larger chunk means fewer launches, but compares boxes that are already out.

    It also takes CHUNK^2 bits an image, so a batch that fills the GPU anyway gets a small one.
    """
    if boxes <= 128:
        return {"CHUNK": 128, "num_warps": 1}
    if boxes > 16384:
        return {"CHUNK": 4096, "num_warps": 16}
    if boxes <= 512 or images >= 128:
        return {"CHUNK": 512, "num_warps": 4}
    return {"CHUNK": 2048, "num_warps": 16}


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
NMS_COMPARE = Space(
    "nms_compare",
    {"COLS": (64, 128, 256, 512), "num_warps": (1, 2, 4)},
    _compare,
    lambda config: config["COLS"] // (32 * config["num_warps"]) in (2, 4, 8),
)
NMS_SUPPRESS = Space(
    "nms_settle",
    {"CHUNK": (64, 128, 512, 1024, 2048, 4096), "num_warps": (1, 2, 4, 8, 16)},
    _suppress,
    lambda config: config["CHUNK"] // (32 * config["num_warps"]) in (2, 4, 8),
)

NMS_KEYS = {"BLOCK": 256, "num_warps": 4}
NMS_FINISH = {"BLOCK": 1024, "num_warps": 8}
"""These two kernels are too small a part of a call to tune."""

NMS_FEW, NMS_LEADING = 512, 8192
"""If `max_out` is at most NMS_FEW, only the best NMS_LEADING boxes are taken in chunks. That is a
multiple of every CHUNK."""


def rotated_cols(fmt: str, dtype: torch.dtype, most: int = 4) -> int:
    """The rotated boxes of a tile: `most` a thread, or one where they are clipped in float64.

    A tile is one warp, so it needs no barrier to agree that it can be skipped. None is tuned.
    """
    return 32 if fmt == "xyxyxyxy" or dtype == torch.float64 else 32 * most


def rotated_suppress(gpu: Gpu, dtype: torch.dtype, images: int, boxes: int) -> Config:
    """Shorter chunks than for upright boxes, since a thread holds more numbers for each."""
    return _suppress(gpu, dtype, images, min(boxes, 512 if dtype == torch.float64 else 2048))


ROTATED_ROWS_EACH = 16
ROTATED_PAIRS = {"BLOCK": 32, "num_warps": 1}
ROTATED_FINISH = {"BLOCK": 256, "num_warps": 8}
ROTATED_SUM_BACKWARD = {"OWN": 4, "PARTNERS": 8, "num_warps": 1}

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
