"""Chooses the overlap kernel for a shape. Every shape is one launch, with no scratch."""

import torch

from tkernels import tuning
from tkernels.ops.boxes import kernels, spaces
from tkernels.ops.boxes.measures import Measure
from tkernels.runtime import dtypes
from tkernels.runtime.layout import cdiv, divisor, matrix, multiple, strided
from tkernels.runtime.plan import Const, Operand, Plan, Scalar

_NARROW = 64  # with fewer columns, over half of the smallest tile would be idle


def box_iou(
    plan: Plan,
    boxes1: Operand,
    boxes2: Operand,
    offset: Scalar | None,
    eps: Scalar,
    fmt: str,
    mode: str,
    aligned: bool,
    out_dtype: torch.dtype | None,
) -> None:
    (out,) = plan.results
    if out.numel == 0:
        return
    dtype = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    measure = Measure(
        Const(mode), Const(fmt), Const(offset is not None), (offset or eps).to(dtype), eps.to(dtype)
    )
    if aligned:
        _pairs(plan, out, boxes1, boxes2, measure)
    elif out.shape[-1] < _NARROW:
        _pairs(plan, out, boxes1.unsqueeze(-2), boxes2.unsqueeze(-3), measure)
    else:
        _rows(plan, out, boxes1, boxes2, measure)


def _pairs(plan: Plan, out: Operand, boxes1: Operand, boxes2: Operand, measure: Measure) -> None:
    config = tuning.choose(plan, spaces.IOU_PAIRS, out.dtype, pairs=out.numel)
    views = [
        strided(boxes.expand((*out.shape, 4)), rows=range(out.ndim), cols=[out.ndim])
        for boxes in (boxes1, boxes2)
    ]
    programs = cdiv(out.numel, config["BLOCK"])
    plan.launch(kernels.iou_pairs_kernel, programs, out, *views, measure, out.numel, **config)


def _rows(plan: Plan, out: Operand, boxes1: Operand, boxes2: Operand, measure: Measure) -> None:
    *batch, rows, cols = out.shape
    batches = out.numel // (rows * cols)
    config = tuning.choose(plan, spaces.IOU_ROWS, out.dtype, rows=batches * rows, cols=cols)
    skew = 1 if cols % out.vector == 0 else out.vector
    whole_groups, left_over = divmod(rows, skew * config["rows_each"])
    row_groups = whole_groups * skew + min(left_over, skew)
    col_tiles = cdiv(cols + skew - 1, config["COLS"])
    plan.launch(
        kernels.iou_rows_kernel,
        batches * row_groups * col_tiles,
        out,
        matrix(boxes1.expand((*batch, rows, 4))),
        matrix(boxes2.expand((*batch, cols, 4))),
        measure,
        n_rows=rows,
        n_cols=multiple(cols, out.vector),
        row_groups=divisor(row_groups),
        col_tiles=divisor(col_tiles),
        SKEW=skew,
        **config,
    )
