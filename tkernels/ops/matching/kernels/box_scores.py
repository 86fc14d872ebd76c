"""IoU as a score function for the matching kernels: rows are true boxes, and columns anchors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import (
    Box,
    common_sides,
    load_boxes,
    load_whole_boxes,
    overlap,
)


class BoxPairs(NamedTuple):
    gt: Any
    anchors: Any
    measure: Any


@triton.jit
def anchor_columns(pairs: BoxPairs, problem: tl.tensor, col: tl.tensor, mask: tl.tensor) -> Box:
    if len(col.shape) == 0:
        anchors = load_boxes(pairs.anchors, problem, col, mask, pairs.measure)
    else:
        anchors = load_whole_boxes(pairs.anchors, problem, col, mask, pairs.measure)
    return anchors


@triton.jit
def iou_scores(
    pairs: BoxPairs, anchors: Box, problem: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """The IoU of the true box `row` with each anchor.

    `row` is a scalar, which is always valid, or one row for each anchor, which `mask` guards.
    """
    row = tl.cast(row, problem.dtype)
    gt = load_boxes(pairs.gt, problem, row, mask if len(row.shape) > 0 else None, pairs.measure)
    return overlap(gt, anchors, pairs.measure)


@triton.jit
def hull_of(anchors: Box, real: tl.tensor) -> Box:
    """A box around the anchors.

    It is NaN if one of them is, or if none is real, and then no row is passed over.
    """
    # The maximum is 0 if none is real, and 2 if one is NaN.
    is_sound = tl.max(tl.where(anchors.area == anchors.area, real.to(tl.int32), 2)) == 1
    x1 = tl.where(is_sound, tl.min(anchors.x1), float("nan"))
    return Box(x1, tl.min(anchors.y1), tl.max(anchors.x2), tl.max(anchors.y2), x1)  # no area


@triton.jit
def may_meet_hull(
    pairs: BoxPairs, problem: tl.tensor, rows: tl.tensor, mask: tl.tensor, hull: Box
) -> tl.tensor:
    """False only where the IoU with every box inside `hull` is exactly 0, and so not NaN."""
    gt = load_whole_boxes(pairs.gt, problem, rows.to(problem.dtype), mask, pairs.measure)
    width, height = common_sides(gt, hull, pairs.measure)
    return width * height != 0
