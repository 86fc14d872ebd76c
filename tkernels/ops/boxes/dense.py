"""Size functions, for the short path of `runtime/dense.py`. Rotated boxes take the general one."""

import torch
from torch import Tensor

from tkernels.ops.boxes import configs, launch
from tkernels.ops.boxes.launch import NARROW, WORD_BITS
from tkernels.runtime.call import Call
from tkernels.runtime.dense import MAX_ELEMENTS, Sizes
from tkernels.runtime.dtypes import working_float
from tkernels.runtime.layout import cdiv, divisor
from tkernels.tuning import configure


def box_iou(
    call: Call,
    dtype: torch.dtype,
    boxes1: Tensor,
    boxes2: Tensor,
    offset: float | None,
    eps: float,
    fmt: str,
    mode: str,
    pairing: str,
    out_dtype: torch.dtype | None,
) -> Sizes:
    first, second = boxes1.shape, boxes2.shape
    if len(first) != 2 or len(second) != 2 or first[1] != 4 or second[1] != 4:
        return None
    rows, cols, is_matrix = first[0], second[0], pairing == "pairwise"
    n_pairs = rows * cols if is_matrix else rows
    if not 0 < n_pairs < MAX_ELEMENTS or not (is_matrix or rows == cols):
        return None
    if not is_matrix or cols < NARROW:
        config = configure(call, configs.IOU_PAIRS, dtype, n_pairs)
        block = config["BLOCK"]
        size_class = block, config["num_warps"], rows == 1, cols == 1
        row_length = divisor(cols) if is_matrix else None
        return size_class, (rows, cols, n_pairs, cdiv(n_pairs, block), row_length)
    config = configure(call, configs.IOU_ROWS, dtype, rows, cols)
    skew, row_groups, col_tiles = launch.row_tiles(config, dtype, rows, cols)
    return (config["COLS"], config["num_warps"], skew), (
        rows, cols, config["rows_each"],
        divisor(row_groups), divisor(col_tiles), row_groups * col_tiles,
    )  # fmt: skip


def nms(
    call: Call,
    _: torch.dtype,
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    mask: Tensor | None,
    iou_threshold: float,
    max_out: int | None,
    fmt: str,
    mode: str,
) -> Sizes:
    """Conditionals replace `min` and `max` here, whose calls would be a tenth of the time."""
    *batch, n = shape = scores.shape
    images, wanted = batch[0] if batch else 1, n if max_out is None else max_out
    if len(batch) > 1 or boxes.shape != (*shape, 4) or n > configs.NMS_LEADING:
        return None
    if (labels is not None and labels.shape != shape) or (mask is not None and mask.shape != shape):
        return None
    # The largest scratch has a bit for each box and each of up to 4,096 others.
    if not 0 < images * n * wanted or images * (128 * n + wanted) >= MAX_ELEMENTS:
        return None
    dtype = working_float(boxes.dtype)
    compare = configure(call, configs.NMS_COMPARE, dtype, images, n)
    suppress = configure(call, configs.NMS_SUPPRESS, dtype, images, n)
    width, longest, total = compare["COLS"], suppress["CHUNK"], images * n
    length, chunks = cdiv(n, WORD_BITS) * WORD_BITS, cdiv(n if n > wanted else wanted, longest)
    side = length if length < longest else longest
    numbers: tuple[object, ...] = (
        images, n, 4 * n, total, divisor(n), cdiv(total, configs.NMS_KEYS["BLOCK"]),
        length, 4 * length, divisor(chunks), images * chunks,
        side, side // WORD_BITS, side // WORD_BITS * side,
    )  # fmt: skip
    for start in range(0, n, longest):
        size = longest if start + longest < length else length - start
        words, tiles = size // WORD_BITS, cdiv(size, width)
        rivals = words + cdiv(start if start < wanted else wanted, WORD_BITS)
        numbers += size, words, divisor(tiles), divisor(rivals), images * rivals * tiles
    return (
        images == 1, n == 1, iou_threshold >= 0, len(numbers),
        width, compare["num_warps"], longest, suppress["num_warps"],
    ), numbers  # fmt: skip
