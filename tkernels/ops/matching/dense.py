"""Size functions, for the short path of `runtime/dense.py`: one problem, or a padded batch.

Strides of 0 and 1 are compiled in, so a size of 1 often makes a class of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.ops.matching import configs, launch
from tkernels.ops.matching.checks import MAX_SIDE
from tkernels.runtime.call import Call
from tkernels.runtime.dense import MAX_ELEMENTS, Sizes
from tkernels.runtime.layout import VECTOR_BYTES, cdiv, divisor
from tkernels.tuning import configure


def _count(
    batch: Sequence[int], rows: int, cols: int, row_mask: Tensor | None, col_mask: Tensor | None
) -> int:
    """How many problems there are.

    0 if they are not for the short path, or a mask has the wrong shape.
    """
    count = batch[0] if batch else 1
    if len(batch) > 1 or not 0 < count * rows * cols < MAX_ELEMENTS:
        return 0
    if row_mask is not None and row_mask.shape != (*batch, rows):
        return 0
    return count if col_mask is None or col_mask.shape == (*batch, cols) else 0


def bipartite_match(
    call: Call,
    dtype: torch.dtype,
    score: Tensor,
    offsets: Tensor | None,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    min_score: float,
    order: str,
) -> Sizes:
    *batch, rows, cols = score.shape
    if offsets is not None or not (count := _count(batch, rows, cols, row_mask, col_mask)):
        return None
    n_rows, batch_stride, vector = count * rows, rows * cols, VECTOR_BYTES // dtype.itemsize
    config = configure(call, configs.MATRIX_SCAN, dtype, n_rows, cols)
    block = config["BLOCK"]
    chunk_cols, chunks = launch.chunks_of(cols, block)
    scans, col_tiles = n_rows * chunks, cdiv(cols, block)
    layout = count == 1, rows == 1, cols == 1, cols % vector == 0, batch_stride % vector == 0
    return (block, config["num_warps"], *layout), (
        count, rows, cols, n_rows, batch_stride, divisor(rows), chunk_cols, chunks,
        divisor(chunks), scans, scans + cdiv(count * cols, block),
        divisor(col_tiles), count * col_tiles,
    )  # fmt: skip


def assign_boxes(
    call: Call,
    dtype: torch.dtype,
    gt: Tensor,
    anchors: Tensor,
    gt_mask: Tensor | None,
    anchor_mask: Tensor | None,
    offset: float | None,
    high: float,
    low: float,
    force_above: float,
    force: str,
    fmt: str,
) -> Sizes:
    first, second = gt.shape, anchors.shape
    if first[-1] != 4 or second[-1] != 4 or force == "bipartite":
        return None
    rows, cols, count = first[-2], second[-2], 1
    # One image with no masks, whose plan has the fewest numbers.
    is_lone = len(first) == len(second) == 2 and gt_mask is anchor_mask is None
    if not is_lone:
        batch = first[:-2]
        fits = len(second) == 2 or second[:-2] == batch
        count = _count(batch, rows, cols, gt_mask, anchor_mask) if fits else 0
    if not 0 < count * rows * cols < MAX_ELEMENTS:
        return None
    config = configure(call, configs.BOX_ASSIGN, dtype, rows, cols)
    width, warps = config["COLS"], config["num_warps"]
    tiles = cdiv(cols, width)
    if is_lone and force == "none":
        return (width, warps), (rows, cols, tiles, divisor(tiles))
    batch_strides = 4 * rows, 4 * cols
    return (width, warps, count == 1, rows == 1, cols == 1), (
        count, rows, cols, *batch_strides, count * rows, divisor(rows),
        tiles, divisor(tiles), count * tiles,
    )  # fmt: skip


def linear_assignment(
    call: Call,
    dtype: torch.dtype,
    cost: Tensor,
    offsets: Tensor | None,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    maximize: bool,
    limit: float | None,
) -> Sizes:
    *batch, rows, cols = cost.shape
    if offsets is not None or not (count := _count(batch, rows, cols, row_mask, col_mask)):
        return None
    if (block := configs.hungarian_block(rows if rows > cols else cols)) == MAX_SIDE:
        return None  # it is solved in tiles, or refused
    warps = configure(call, configs.HUNGARIAN, dtype, count, block)["num_warps"]
    negated = None if limit is None else -limit  # as the kernel takes it for a maximum
    return (block, warps, count == 1), (count, rows, cols, rows * cols, negated)
