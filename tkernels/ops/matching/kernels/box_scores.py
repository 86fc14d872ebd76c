"""IoU as a score function for the matching kernels: rows are true boxes, and columns anchors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Box, load_boxes, overlap


class BoxPairs(NamedTuple):
    gt: Any
    anchors: Any
    measure: Any


@triton.jit
def anchor_columns(pairs: BoxPairs, problem: tl.tensor, col: tl.tensor, mask: tl.tensor) -> Box:
    return load_boxes(pairs.anchors, problem, col, mask, pairs.measure)


@triton.jit
def iou_scores(
    pairs: BoxPairs, anchors: Box, problem: tl.tensor, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """`row` is a scalar, which is always valid, or one row for each column, which `mask` guards."""
    row = tl.cast(row, problem.dtype)
    gt = load_boxes(pairs.gt, problem, row, mask if len(row.shape) > 0 else None, pairs.measure)
    return overlap(gt, anchors, pairs.measure)
