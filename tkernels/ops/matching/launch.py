"""The launches of the matching operators: at most four a call.

Scratch is a score for each row and tile of columns, or else 128 candidates a row and a holder a
column. It is never a whole matrix of scores.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.ops.boxes.configs import rotated_cols
from tkernels.ops.boxes.launch import measure_of, vector_of
from tkernels.ops.matching import configs
from tkernels.ops.matching.checks import MAX_SIDE, MAX_TOPK
from tkernels.ops.matching.groups import BoxSets, Matrices, Thresholds
from tkernels.ops.matching.hungarian_reference import SCALE
from tkernels.ops.matching.kernels import (
    argmax,
    box_scores,
    greedy,
    hungarian,
    problems,
    task_aligned,
)
from tkernels.ops.matching.kernels.argmax import Forcing
from tkernels.ops.matching.kernels.augmenting_paths import Objective
from tkernels.ops.matching.kernels.bidding import MAX_CHUNKS, Candidates, MinScore
from tkernels.ops.matching.kernels.problems import Problems, Scores
from tkernels.ops.matching.kernels.tiled_paths import State
from tkernels.ops.matching.task_aligned_reference import CIOU_EPS, mode_of
from tkernels.runtime import dtypes, layout
from tkernels.runtime.arguments import multiple_of, number_of
from tkernels.runtime.call import Call
from tkernels.runtime.groups import grouped
from tkernels.runtime.layout import VECTOR_BYTES, cdiv, divisor
from tkernels.tuning import Config, Space, configure


class _ScoredBatch(NamedTuple):
    """A batch of problems, with the search spaces that suit its source of scores."""

    scores: Scores
    problems: Problems
    dtype: torch.dtype
    scan_space: Space | Config  # a configuration, where it is not tuned
    assign_space: Space | Config


def _problems(
    call: Call,
    batch: Sequence[int],
    rows: int,
    cols: int,
    offsets: Tensor | None,
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    may_be_constant: bool = True,
) -> Problems:
    """`batch` is the shape of the batch, which for a ragged one is `[len(offsets) - 1]`."""
    return Problems(
        math.prod(batch),
        rows,
        cols,
        call.row_vectors(offsets, ()),
        call.row_vectors(row_mask, batch, may_be_constant),
        call.row_vectors(col_mask, batch, may_be_constant),
    )


def _total_rows(problems: Problems) -> int:
    return problems.n_rows * (problems.count if problems.offsets is None else 1)


def _of_matrix(call: Call, matrices: Matrices) -> _ScoredBatch:
    score, offsets, row_mask, col_mask = matrices
    *batch, rows, cols = score.shape
    vector = VECTOR_BYTES // score.itemsize
    matrix = call.matrix(score, batch, vector)
    if offsets is not None:
        batch = [offsets.numel() - 1]
    return _ScoredBatch(
        Scores(matrix, problems.matrix_columns, problems.matrix_scores, is_computed=False),
        _problems(call, batch, rows, call.index(cols, vector), offsets, row_mask, col_mask),
        score.dtype,
        configs.MATRIX_SCAN,
        configs.MATRIX_ASSIGN,
    )


@grouped
def bipartite_match(
    call: Call,
    row_to_col: Tensor,
    col_to_row: Tensor,
    col_scores: Tensor,
    matrices: Matrices,
    min_score: float,
    order: str,
) -> None:
    batch = _of_matrix(call, matrices)
    scores, problems, dtype = batch.scores, batch.problems, batch.dtype
    if problems.count == 0:
        return
    config = _scan_config(call, batch)
    minimum = MinScore(number_of(dtypes.working_float(dtype))(min_score), strict=False)
    holders = _bid(call, batch, minimum, order, config, row_to_col)
    col_tiles = cdiv(problems.n_cols, config["BLOCK"])
    call.launch(
        greedy.collect_kernel,
        problems.count * col_tiles,
        configs.bid_warps(config),
        (row_to_col, col_to_row, col_scores, scores, problems, holders, divisor(col_tiles)),
        config["BLOCK"],
    )


@grouped
def argmax_match(
    call: Call, indices: Tensor, best_scores: Tensor, matrices: Matrices, thresholds: Thresholds
) -> None:
    _assign(call, indices, best_scores, _of_matrix(call, matrices), thresholds)


@grouped
def assign_boxes(
    call: Call,
    indices: Tensor,
    best_scores: Tensor,
    boxes: BoxSets,
    thresholds: Thresholds,
    fmt: str,
) -> None:
    """`argmax_match`'s kernels, with `gt` for rows, anchors for columns and IoU for scores."""
    gt, anchors, gt_mask, anchor_mask, offset = boxes
    *images, n_anchors = indices.shape
    dtype = best_scores.dtype
    measure = measure_of(call, dtype, fmt, "iou", offset)
    vector = vector_of(gt.shape[-1])
    pairs = box_scores.BoxPairs(
        call.matrix(gt, images, vector), call.matrix(anchors, images, vector), measure
    )
    spaces: tuple[Any, Any] = configs.BOX_SCAN, configs.BOX_ASSIGN
    if measure.is_rotated:
        spaces = configs.ROTATED_SCAN, {"COLS": rotated_cols(fmt, dtype, 2), "num_warps": 1}
    batch = _ScoredBatch(
        Scores(pairs, box_scores.anchor_columns, box_scores.iou_scores, is_computed=True),
        _problems(call, images, gt.shape[-2], n_anchors, None, gt_mask, anchor_mask),
        dtype,
        *spaces,
    )
    _assign(call, indices, best_scores, batch, thresholds)


def _assign(
    call: Call, indices: Tensor, best_scores: Tensor, batch: _ScoredBatch, thresholds: Thresholds
) -> None:
    """The launches for each value of `force`, as `kernels/argmax.py` lists them."""
    scores, problems, dtype = batch.scores, batch.problems, batch.dtype
    high, low, force_above, force = thresholds
    if problems.count * problems.n_cols == 0:
        return
    number = number_of(working := dtypes.working_float(dtype))
    n_rows = _total_rows(problems)
    config = _configure(call, batch.assign_space, dtype, n_rows // problems.count, problems.n_cols)
    warps, tile = config["num_warps"], (config.get("ROWS"), config["COLS"])
    tiles = cdiv(problems.n_cols, config["COLS"])

    def assign(this_pass: str, forcing: Forcing) -> None:
        limits = number(high), number(low)
        args = indices, best_scores, scores, problems, *limits, forcing, divisor(tiles)
        call.launch(argmax.assign_kernel, problems.count * tiles, warps, args, this_pass, *tile)

    call.key.append(force)
    if force == "none":
        return assign("none", Forcing())
    if force == "bipartite":
        minimum = MinScore(number(force_above), strict=True)
        holders = _bid(call, batch, minimum, "score", _scan_config(call, batch), None)
        return assign("bipartite", Forcing(holder_ptr=holders))

    tile_best, rows = call.empty((n_rows, tiles), working), divisor(problems.n_rows)
    if force == "ties":
        revisit = call.empty((problems.count, tiles), torch.int32)
        row_best = call.empty((n_rows,), working)
        forcing = Forcing(tile_best, row_best_ptr=row_best, revisit_ptr=revisit)
    else:
        forcing = Forcing(tile_best, row_col_ptr=call.empty((n_rows,), torch.int32))
    assign("note", forcing)
    args = scores, problems, number(force_above), forcing, rows, tiles
    call.launch(argmax.row_best_kernel, n_rows, warps, args, config["COLS"])
    if force == "ties":
        assign("ties", forcing)
    else:
        targets = indices, best_scores, scores, problems, forcing.row_col_ptr, rows
        call.launch(argmax.force_best_kernel, n_rows, 1, targets)


def _configure(call: Call, space: Space | Config, dtype: torch.dtype, *sizes: int) -> Config:
    return configure(call, space, dtype, *sizes) if isinstance(space, Space) else space


def _scan_config(call: Call, batch: _ScoredBatch) -> Config:
    problems = batch.problems
    return _configure(call, batch.scan_space, batch.dtype, _total_rows(problems), problems.n_cols)


def chunks_of(cols: int, block: int) -> tuple[int, int]:
    """The columns in each chunk of a row, and how many chunks that makes."""
    chunk_cols = block * (cdiv(cols, block * MAX_CHUNKS.value) or 1)
    return chunk_cols, cdiv(cols, chunk_cols)


def _scan(
    call: Call, batch: _ScoredBatch, minimum: MinScore, config: Config, holders: Tensor
) -> Candidates:
    """Find each row's best column in each chunk of columns, and mark all `holders` as free."""
    problems, block, rows = batch.problems, config["BLOCK"], config.get("ROWS", 1)
    (chunk_cols, chunks), n_rows = chunks_of(problems.n_cols, block), _total_rows(problems)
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
        greedy.scan_kernel,
        scans + clears,
        config["num_warps"],
        (batch.scores, problems, minimum, candidates, holders, scans, divisor(row_groups)),
        rows,
        block,
    )
    return candidates


def _bid(
    call: Call,
    batch: _ScoredBatch,
    minimum: MinScore,
    order: str,
    config: Config,
    row_to_col: Tensor | None,
) -> Tensor:
    """Greedy matching. Returns the row that holds each column."""
    problems = batch.problems
    holders = call.empty((problems.count, int(problems.n_cols)), torch.int32)
    candidates = _scan(call, batch, minimum, config, holders)
    rows = divisor(problems.n_rows)
    args = batch.scores, problems, minimum, candidates, holders, row_to_col, rows
    warps = configs.bid_warps(config)
    call.launch(greedy.bid_kernel, _total_rows(problems), warps, args, order, config["BLOCK"])
    return holders


def assign_task_aligned(
    call: Call,
    indices: Tensor,
    scores: Tensor,
    gt: Tensor,
    labels: Tensor,
    points: Tensor,
    pred_boxes: Tensor,
    pred_scores: Tensor,
    gt_mask: Tensor | None,
    topk: int,
    alpha: float,
    beta: float,
    min_side: float,
    topk2: int | None,
    fmt: str,
) -> None:
    """The only scratch is two numbers a box, and two more for a second top-k."""
    (*images, n_points), n_boxes, dtype = indices.shape, gt.shape[-2], scores.dtype
    problems = _problems(
        call, images, n_boxes, n_points, None, gt_mask, None, may_be_constant=False
    )
    vector = vector_of(gt.shape[-1])
    scene = task_aligned.Scene(
        call.matrix(gt, images, vector),
        call.row_vectors(labels, images, may_be_constant=False),
        call.matrix(points, (), 2),
        call.matrix(pred_boxes, images, vector),
        call.matrix(pred_scores, images),
        pred_scores.shape[-1],
    )
    measure, number = measure_of(call, dtype, fmt, mode_of(fmt), eps=CIOU_EPS), number_of(dtype)
    rule = task_aligned.MetricRule(number(alpha), number(beta), number(min_side), measure)
    n_rows = _total_rows(problems)
    peaks = task_aligned.Peaks(call.empty((n_rows,), dtype), call.empty((n_rows,), dtype))
    config, cuts = configure(call, configs.TASK_ALIGNED, dtype, n_rows, n_points), None

    call.key.append(topk2 is None)
    call.torch_step(Tensor.zero_, [indices])
    call.launch(
        task_aligned.pick_kernel,
        n_rows,
        config["num_warps"],
        (indices, peaks, scene, problems, rule, topk, divisor(n_boxes)),
        _slots(topk),
        config["BLOCK"],
    )
    tiles = cdiv(n_points, block := configs.RESOLVE["BLOCK"])
    call.launch(
        task_aligned.resolve_kernel,
        problems.count * tiles,
        configs.RESOLVE["num_warps"],
        (indices, scores, peaks, scene, problems, rule, divisor(tiles)),
        block,
    )
    if topk2 is not None:
        cuts = task_aligned.Cuts(call.empty((n_rows,), dtype), call.empty((n_rows,), torch.int32))
        args = cuts, peaks, indices, scores, scene, problems, rule, topk2, divisor(n_boxes)
        warps, block = configs.CUT["num_warps"], configs.CUT["BLOCK"]
        call.launch(task_aligned.cut_kernel, n_rows, warps, args, _slots(topk2), block)
    total, block = indices.numel(), configs.NORMALISE["BLOCK"]
    call.launch(
        task_aligned.normalise_kernel,
        cdiv(total, block),
        configs.NORMALISE["num_warps"],
        (scores, indices, peaks, cuts, n_boxes, divisor(n_points), total),
        block,
    )


def _slots(topk: int) -> int:
    """The room in registers for a box's best points. Each size is compiled separately."""
    return 32 if topk <= 32 else MAX_TOPK


@grouped
def linear_assignment(
    call: Call,
    row_to_col: Tensor,
    col_to_row: Tensor,
    col_scores: Tensor,
    matrices: Matrices,
    maximize: bool,
    limit: float | None,
) -> None:
    """No stride is compiled in: each variant would be compiled again for every block size."""
    cost, offsets, row_mask, col_mask = matrices
    *batch, rows, cols = shape = cost.shape
    matrix = call.view(cost, layout.matrix(shape, cost.stride(), batch, 1, may_be_constant=False))
    if offsets is not None:
        batch = [offsets.numel() - 1]
    problems = _problems(
        call, batch, rows, cols, offsets, row_mask, col_mask, may_be_constant=False
    )
    if problems.count == 0:
        return
    call.key.append(limit is None)
    sign, number = -1 if maximize else 1, number_of(dtypes.working_float(cost.dtype))
    objective = Objective(
        number_of(torch.float64)(sign * SCALE), None if limit is None else number(sign * limit)
    )
    args = hungarian.Results(row_to_col, col_to_row, col_scores), matrix, problems, objective
    # The heights in a ragged batch are not known here. Most fit a block for twice their mean,
    # and a second launch takes any that do not.
    likely_rows = min(rows, 2 * _total_rows(problems) // problems.count)
    blocks = {configs.hungarian_block(max(height, cols)) for height in (likely_rows, rows)}
    fewest_rows = 0
    for block in sorted(blocks):
        if block == MAX_SIDE:
            return _solve_in_tiles(call, args, problems, fewest_rows)
        config = configure(call, configs.HUNGARIAN, cost.dtype, problems.count, block)
        warps = configs.hungarian_warps(block, config)
        call.launch(
            hungarian.hungarian_kernel,
            problems.count,
            warps,
            (*args, fewest_rows),
            block,
            configs.hungarian_group(block, warps),
        )
        fewest_rows = block + 1


def _solve_in_tiles(
    call: Call, args: tuple[Any, ...], problems: Problems, fewest_rows: int
) -> None:
    """Each program needs scratch, so there are only as many as can run at once and have work."""
    most = problems.n_rows // fewest_rows if fewest_rows else problems.count
    programs = min(problems.count, most, call.gpu.multiprocessors)
    fields = torch.float64, torch.float64, torch.int32, torch.int32, torch.int32
    state = State(*(call.empty((programs, MAX_SIDE), dtype) for dtype in fields))
    tile, warps = configs.HUNGARIAN_TILES["TILE"], configs.HUNGARIAN_TILES["num_warps"]
    call.launch(
        hungarian.tiled_hungarian_kernel, programs, warps, (*args, fewest_rows, state), tile
    )
