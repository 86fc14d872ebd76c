"""What the matching operators accept, and what they return."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes import checks as box_checks
from tkernels.ops.matching.groups import BoxSets, Matrices, Thresholds
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Arguments, Result, threshold
from tkernels.runtime.groups import grouped
from tkernels.runtime.host import send

FORCES = ("none", "ties", "best", "bipartite")
ORDERS = ("score", "rows")

MAX_SIDE = 8192
"""The most rows or columns of a problem for `linear_assignment`, which one program solves."""

MAX_TOPK = 1024
"""The largest `topk` of `assign_task_aligned`: a program holds its box's picks in registers."""

TASK_ALIGNED_FORMATS = tuple(fmt for fmt in box_checks.FORMATS if fmt != "xyxyxyxy")
"""Quadrilaterals have neither CIoU nor ProbIoU."""

Offsets = Tensor | Sequence[int] | None


def thresholds(fn: str, high: float, low: float | None, force_above: float) -> tuple[float, ...]:
    """`high`, `low` and `force_above` as Python floats, none of them NaN."""
    if low is None and type(high) is type(force_above) is float and high >= force_above:
        return high, high, force_above  # the usual call; a NaN would have failed the comparison
    high = threshold(fn, "high", high)
    low = high if low is None else threshold(fn, "low", low)
    if low > high:
        raise ValueError(f"{fn}: low must be at most high ({high}), got {low}")
    return high, low, threshold(fn, "force_above", force_above)


def offsets_tensor(fn: str, offsets: Any) -> Tensor | None:
    if offsets is None or isinstance(offsets, Tensor):
        return offsets
    if not isinstance(offsets, list | tuple | range | np.ndarray):
        raise TypeError(
            f"{fn}: row_offsets must be a list or a tensor, got {type(offsets).__name__}"
        )
    for each in offsets:
        if not isinstance(each, int | torch.SymInt | numbers.Integral):
            raise TypeError(f"{fn}: row_offsets must hold integers, got {type(each).__name__}")
    return torch.tensor(list(offsets), dtype=torch.int64, device="cpu")


def mask(fn: str, name: str, value: Tensor | None, batch: Sequence[int], length: int) -> None:
    if value is not None:
        checks.tensor(fn, name, value, [torch.bool])
        _vectors(fn, name, value, batch, length)


def _vectors(fn: str, name: str, value: Tensor, batch: Sequence[int], length: int) -> None:
    """Require `[*batch, length]`. The batch axes may broadcast, but the last may not."""
    sizes = zip(reversed(value.shape[:-1]), reversed(batch), strict=False)
    if not (
        1 <= value.dim() <= len(batch) + 1
        and value.shape[-1] == length
        and all(size == 1 or size == full for size, full in sizes)
    ):
        raise ValueError(
            f"{fn}: {name} must have shape {[*batch, length]}, got {list(value.shape)}"
        )


def _problems(fn: str, name: str, matrices: Matrices) -> list[Result]:
    """Check the matrices, and describe the three tensors of a `Matching`."""
    score, offsets, row_mask, col_mask = matrices
    checks.tensor(fn, name, score, dtypes.FLOATS)
    checks.min_rank(fn, name, score, 2, "[..., R, C]")
    *batch, rows, cols = score.shape
    checks.axis_limit(fn, "the number of rows", rows)
    checks.axis_limit(fn, "the number of columns", cols)
    by_row = (*batch, rows)
    mask(fn, "row_mask", row_mask, batch, rows)
    if offsets is not None:
        checks.tensor(fn, "row_offsets", offsets, dtypes.INDICES)
        if batch:
            raise ValueError(
                f"{fn}: with row_offsets, {name} must have shape [R, C], got {list(score.shape)}"
            )
        if offsets.dim() != 1 or offsets.shape[0] < (1 if rows == 0 else 2):
            raise ValueError(
                f"{fn}: row_offsets must be B + 1 integers from 0 to {rows}, "
                f"got shape {list(offsets.shape)}"
            )
        batch = [offsets.shape[0] - 1]
    mask(fn, "col_mask", col_mask, batch, cols)
    placed = None if offsets is None or offsets.is_cpu else offsets
    names = name, "row_offsets", "row_mask", "col_mask"
    device = checks.same_device(fn, names, score, placed, row_mask, col_mask)
    return [
        Result(by_row, torch.int64, device),
        Result((*batch, cols), torch.int64, device),
        Result((*batch, cols), score.dtype, device),
    ]


@grouped
def bipartite_match(matrices: Matrices, min_score: float, order: str) -> list[Result]:
    checks.option("bipartite_match", "order", order, ORDERS)
    return _problems("bipartite_match", "score", matrices)


@grouped
def argmax_match(matrices: Matrices, thresholds: Thresholds) -> list[Result]:
    checks.option("argmax_match", "force", thresholds.force, FORCES)
    return _problems("argmax_match", "score", matrices)[1:]


@grouped
def assign_boxes(boxes: BoxSets, thresholds: Thresholds, fmt: str) -> list[Result]:
    fn, (gt, anchors, gt_mask, anchor_mask, offset) = "assign_boxes", boxes
    count = box_checks.numbers_of(fn, fmt, "iou", offset)
    rows = box_checks.boxes(fn, "gt", gt, 2, count)
    cols = box_checks.boxes(fn, "anchors", anchors, 2, count)
    checks.option(fn, "force", thresholds.force, FORCES)
    checks.axis_limit(fn, "the number of boxes in gt", rows[-1])
    checks.axis_limit(fn, "the number of anchors", cols[-1])
    batch = checks.broadcast(fn, "the batch axes of gt and anchors", rows[:-1], cols[:-1])
    mask(fn, "gt_mask", gt_mask, batch, rows[-1])
    mask(fn, "anchor_mask", anchor_mask, batch, cols[-1])
    names = "gt", "anchors", "gt_mask", "anchor_mask"
    device = checks.same_device(fn, names, gt, anchors, gt_mask, anchor_mask)
    shape, dtype = (*batch, cols[-1]), dtypes.working_float(gt.dtype, anchors.dtype)
    return [Result(shape, torch.int64, device), Result(shape, dtype, device)]


def topk(name: str, value: Any) -> int | torch.SymInt:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(
            f"assign_task_aligned: {name} must be an integer, got {type(value).__name__}"
        )
    return value if isinstance(value, int | torch.SymInt) else int(value)


def task_aligned_batch(gt: Tensor, pred_boxes: Tensor, pred_scores: Tensor) -> tuple[int, ...]:
    fn, what = "assign_task_aligned", "the batch axes of gt, pred_boxes and pred_scores"
    batch = checks.broadcast(fn, what, gt.shape[:-2], pred_boxes.shape[:-2])
    return checks.broadcast(fn, what, batch, pred_scores.shape[:-2])


def assign_task_aligned(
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
) -> list[Result]:
    fn = "assign_task_aligned"
    checks.option(fn, "fmt", fmt, TASK_ALIGNED_FORMATS)
    count = box_checks.NUMBERS[fmt]
    n_boxes = box_checks.boxes(fn, "gt", gt, 2, count)[-1]
    box_checks.boxes(fn, "pred_boxes", pred_boxes, 2, count)
    checks.tensor(fn, "gt_labels", labels, box_checks.LABELS)
    checks.tensor(fn, "points", points, box_checks.COORDINATES)
    checks.tensor(fn, "pred_scores", pred_scores, dtypes.FLOATS)
    if points.dim() != 2 or points.shape[1] != 2:
        raise ValueError(f"{fn}: points must have shape [A, 2], got {list(points.shape)}")
    n_points = points.shape[0]
    for name, x, last in (
        ("pred_boxes", pred_boxes, count),
        ("pred_scores", pred_scores, "classes"),
    ):
        if x.dim() < 2 or x.shape[-2] != n_points:
            raise ValueError(
                f"{fn}: {name} must have shape [..., {n_points}, {last}], a row for each point, "
                f"got {list(x.shape)}"
            )
    checks.axis_limit(fn, "the number of boxes in gt", n_boxes)
    checks.axis_limit(fn, "the number of points", n_points)
    batch = task_aligned_batch(gt, pred_boxes, pred_scores)
    _vectors(fn, "gt_labels", labels, batch, n_boxes)
    mask(fn, "gt_mask", gt_mask, batch, n_boxes)
    for name, most in (("topk", topk), ("topk2", topk2)):
        if isinstance(most, int) and not 1 <= most <= MAX_TOPK:
            raise ValueError(f"{fn}: {name} must be from 1 to {MAX_TOPK}, got {most}")
    for name, value in (("alpha", alpha), ("beta", beta), ("min_side", min_side)):
        if isinstance(value, int | float) and not 0 <= value < math.inf:
            raise ValueError(f"{fn}: {name} must be finite and at least 0, got {value}")
    names = "gt", "gt_labels", "points", "pred_boxes", "pred_scores", "gt_mask"
    device = checks.same_device(fn, names, gt, labels, points, pred_boxes, pred_scores, gt_mask)
    dtype = dtypes.working_float(gt.dtype, points.dtype, pred_boxes.dtype, pred_scores.dtype)
    shape = *batch, n_points
    return [Result(shape, torch.int64, device), Result(shape, dtype, device)]


def _side(what: str, size: int) -> None:
    if isinstance(size, int) and size > MAX_SIDE:  # a symbolic size is checked when the call runs
        raise ValueError(
            f"linear_assignment: cost must have at most {MAX_SIDE} {what} a problem, got {size}"
        )


@grouped
def linear_assignment(matrices: Matrices, maximize: bool, limit: float | None) -> list[Result]:
    results = _problems("linear_assignment", "cost", matrices)
    *_, rows, cols = matrices.values.shape
    _side("columns", cols)
    if matrices.offsets is None:
        _side("rows", rows)
    return results


def host_offsets(fn: str, args: Arguments) -> Arguments | None:
    """Validate offsets that are on the host, and send them to the scores' device."""
    score, offsets = args[:2]
    if offsets is None or not offsets.is_cpu:
        return None
    values, rows = offsets.tolist(), score.shape[0]
    if values[0] != 0 or values[-1] != rows:
        raise ValueError(
            f"{fn}: row_offsets must run from 0 to {rows}, got {values[0]} to {values[-1]}"
        )
    for before, after in itertools.pairwise(values):
        if after < before:
            raise ValueError(f"{fn}: row_offsets must not decrease, got {before} then {after}")
    if fn == "linear_assignment" and rows > MAX_SIDE:  # the kernel checks offsets on the GPU
        _side("rows", int(offsets.diff().max()))
    return None if score.is_cpu else (score, send(offsets, score.device), *args[2:])
