"""The launches of the matching operators: at most three a call.

Scratch is a score for each row and tile of columns, or else 128 candidates a row and a holder a
column. It is never a whole matrix of scores.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.boxes.launch import measure_of
from tkernels.ops.matching import configs
from tkernels.ops.matching.hungarian_reference import SCALE
from tkernels.ops.matching.kernels import argmax, box_scores, greedy, hungarian, problems
from tkernels.ops.matching.kernels.argmax import Forcing
from tkernels.ops.matching.kernels.bidding import MAX_CHUNKS, Candidates, MinScore
from tkernels.ops.matching.kernels.problems import Problems, Scores
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import multiple_of, number_of
from tkernels.runtime.call import Call
from tkernels.runtime.layout import VECTOR_BYTES, cdiv, divisor
from tkernels.tuning import Config, Space, configure

_UNFORCED = Forcing(None, None, None, None, None)


class _Batch(NamedTuple):
    """A batch of problems, with the search spaces that suit its source of scores."""

    scores: Scores
    problems: Problems
    dtype: torch.dtype
    scan_space: Space
    assign_space: Space


def _problems(
    call: Call, batch: Sequence[int], rows: int, cols: int,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
    may_be_constant: bool = True,
) -> Problems:  # fmt: skip
    """`batch` is the shape of the batch, which for a ragged one is `[len(offsets) - 1]`."""
    return Problems(
        math.prod(batch), rows, cols,
        call.row_vectors(offsets, ()),
        call.row_vectors(row_mask, batch, may_be_constant),
        call.row_vectors(col_mask, batch, may_be_constant),
    )  # fmt: skip


def _total_rows(problems: Problems) -> int:
    return problems.n_rows * (problems.count if problems.offsets is None else 1)


def _of_matrix(
    call: Call, score: Tensor,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
) -> _Batch:  # fmt: skip
    *batch, rows, cols = score.shape
    vector = VECTOR_BYTES // score.itemsize
    matrix = call.matrix(score, batch, vector)
    if offsets is not None:
        batch = [offsets.numel() - 1]
    return _Batch(
        Scores(matrix, problems.matrix_columns, problems.matrix_scores),
        _problems(call, batch, rows, call.index(cols, vector), offsets, row_mask, col_mask),
        score.dtype, configs.MATRIX_SCAN, configs.MATRIX_ASSIGN,
    )  # fmt: skip


def bipartite_match(
    call: Call, row_to_col: Tensor, col_to_row: Tensor, col_scores: Tensor, score: Tensor,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None, min_score: float,
) -> None:  # fmt: skip
    batch = scores, problems, dtype, *_ = _of_matrix(call, score, offsets, row_mask, col_mask)
    if problems.count == 0:
        return
    config = _scan_config(call, batch)
    minimum = MinScore(number_of(dtypes.working_float(dtype))(min_score), strict=False)
    holders = _bid(call, batch, minimum, config, row_to_col)
    col_tiles = cdiv(problems.n_cols, config["BLOCK"])
    call.launch(
        greedy.collect_kernel, problems.count * col_tiles, configs.bid_warps(config),
        (row_to_col, col_to_row, col_scores, scores, problems, holders, divisor(col_tiles)),
        config["BLOCK"],
    )  # fmt: skip


def argmax_match(
    call: Call, indices: Tensor, best_scores: Tensor, score: Tensor,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
    high: float, low: float, force_above: float, force: str,
) -> None:  # fmt: skip
    batch = _of_matrix(call, score, offsets, row_mask, col_mask)
    _assign(call, indices, best_scores, batch, high, low, force_above, force)


def assign_boxes(
    call: Call, indices: Tensor, best_scores: Tensor, gt: Tensor, anchors: Tensor,
    gt_mask: Tensor | None, anchor_mask: Tensor | None, offset: float | None,
    high: float, low: float, force_above: float, force: str, fmt: str,
) -> None:  # fmt: skip
    """`argmax_match`'s kernels, with `gt` for rows, anchors for columns and IoU for scores."""
    *images, n_anchors = indices.shape
    dtype = best_scores.dtype
    measure = measure_of(call, dtype, fmt, "iou", offset)
    pairs = box_scores.BoxPairs(
        call.matrix(gt, images, 4), call.matrix(anchors, images, 4), measure
    )
    batch = _Batch(
        Scores(pairs, box_scores.anchor_columns, box_scores.iou_scores),
        _problems(call, images, gt.shape[-2], n_anchors, None, gt_mask, anchor_mask),
        dtype, configs.BOX_SCAN, configs.BOX_ASSIGN,
    )  # fmt: skip
    _assign(call, indices, best_scores, batch, high, low, force_above, force)


def _assign(
    call: Call, indices: Tensor, best_scores: Tensor, batch: _Batch,
    high: float, low: float, force_above: float, force: str,
) -> None:  # fmt: skip
    scores, problems, dtype, _, space = batch
    if problems.count * problems.n_cols == 0:
        return
    number = number_of(working := dtypes.working_float(dtype))
    n_rows, forcing = _total_rows(problems), _UNFORCED
    config = configure(call, space, dtype, n_rows // problems.count, problems.n_cols)
    warps, tile = config["num_warps"], (config.get("ROWS"), config["COLS"])
    tiles = cdiv(problems.n_cols, config["COLS"])

    def assign(this_pass: str) -> None:
        limits = number(high), number(low)
        args = indices, best_scores, scores, problems, *limits, forcing, divisor(tiles)
        call.launch(argmax.assign_kernel, problems.count * tiles, warps, args, this_pass, *tile)

    call.key.append(force)
    if force == "bipartite":
        minimum = MinScore(number(force_above), strict=True)
        holders = _bid(call, batch, minimum, _scan_config(call, batch), None)
        forcing = Forcing(None, None, None, None, holders)
    if force in ("none", "bipartite"):
        return assign(force)

    tile_best, rows = call.empty((n_rows, tiles), working), divisor(problems.n_rows)
    if force == "ties":
        revisit = call.empty((problems.count, tiles), torch.int32)
        forcing = Forcing(tile_best, call.empty((n_rows,), working), revisit, None, None)
    else:
        forcing = Forcing(tile_best, None, None, call.empty((n_rows,), torch.int32), None)
    assign("note")
    args = scores, problems, number(force_above), forcing, rows, tiles
    call.launch(argmax.row_best_kernel, n_rows, warps, args, config["COLS"])
    if force == "ties":
        assign("ties")
    else:
        targets = indices, best_scores, scores, problems, forcing.row_col_ptr, rows
        call.launch(argmax.force_best_kernel, n_rows, 1, targets)


def _scan_config(call: Call, batch: _Batch) -> Config:
    problems = batch.problems
    return configure(call, batch.scan_space, batch.dtype, _total_rows(problems), problems.n_cols)


def _scan(
    call: Call, batch: _Batch, minimum: MinScore, config: Config, holders: Tensor
) -> Candidates:
    """Find each row's best column in each chunk of columns, and mark all `holders` as free."""
    problems, block, rows = batch.problems, config["BLOCK"], config.get("ROWS", 1)
    chunk_cols = block * (cdiv(problems.n_cols, block * MAX_CHUNKS.value) or 1)
    chunks, n_rows = cdiv(problems.n_cols, chunk_cols), _total_rows(problems)
    call.key.append(block)
    candidates = Candidates(
        call.empty((n_rows, chunks), minimum.value.dtype),
        call.empty((n_rows, chunks), torch.int32),
        divisor(chunks) if chunks else divisor(1)._replace(value=0),
        multiple_of(block)(chunk_cols),
    )
    row_groups = cdiv(problems.n_rows, rows)  # in each problem; a program scans one group
    scans = (problems.count if problems.offsets is None else 1) * row_groups * chunks
    clears = cdiv(holders.numel(), block)
    call.launch(
        greedy.scan_kernel, scans + clears, config["num_warps"],
        (batch.scores, problems, minimum, candidates, holders, scans, divisor(row_groups)),
        rows, block,
    )  # fmt: skip
    return candidates


def _bid(
    call: Call, batch: _Batch, minimum: MinScore, config: Config, row_to_col: Tensor | None
) -> Tensor:
    """Greedy matching. Returns the row that holds each column."""
    problems = batch.problems
    holders = call.empty((problems.count, int(problems.n_cols)), torch.int32)
    candidates = _scan(call, batch, minimum, config, holders)
    rows = divisor(problems.n_rows)
    args = batch.scores, problems, minimum, candidates, holders, row_to_col, rows
    call.launch(
        greedy.bid_kernel, _total_rows(problems), configs.bid_warps(config), args, config["BLOCK"]
    )
    return holders


def linear_assignment(
    call: Call, row_to_col: Tensor, col_to_row: Tensor, col_scores: Tensor, cost: Tensor,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None, maximize: bool,
) -> None:  # fmt: skip
    """No stride is compiled in, which would multiply the compilations for the block sizes."""
    *batch, rows, cols = shape = cost.shape
    matrix = call.view(cost, layout.matrix(shape, cost.stride(), batch, 1, may_be_constant=False))
    if offsets is not None:
        batch = [offsets.numel() - 1]
    problems = _problems(call, batch, rows, cols, offsets, row_mask, col_mask, False)
    if problems.count == 0:
        return
    scale = number_of(torch.float64)(-SCALE if maximize else SCALE)
    # The heights in a ragged batch are not known here. Most fit a block for twice their mean,
    # and a second launch takes any that do not.
    likely_rows = min(rows, 2 * _total_rows(problems) // problems.count)
    blocks = {configs.hungarian_block(max(height, cols)) for height in (likely_rows, rows)}
    fewest_rows = 0
    for block in sorted(blocks):
        config = configure(call, configs.HUNGARIAN, cost.dtype, problems.count, block)
        warps = configs.hungarian_warps(block, config)
        call.launch(
            hungarian.hungarian_kernel, problems.count, warps,
            (row_to_col, col_to_row, col_scores, matrix, problems, scale, fewest_rows),
            block, configs.hungarian_group(block, warps),
        )  # fmt: skip
        fewest_rows = block + 1
