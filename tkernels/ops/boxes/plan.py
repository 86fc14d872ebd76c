"""The launches of the box operators. A forward overlap is always one, with no scratch."""

from typing import Any

import torch

from tkernels import tuning
from tkernels.ops.boxes import backward_kernels, kernels, scores, spaces
from tkernels.ops.boxes.measures import Measure
from tkernels.ops.matching import plan as matching
from tkernels.ops.matching.problems import Scores
from tkernels.runtime import dtypes
from tkernels.runtime.layout import Strided, cdiv, divisor, matrix, multiple, strided
from tkernels.runtime.plan import Const, Operand, Plan, Scalar

_NARROW = 64  # with fewer columns, over half of the smallest tile would be idle
_MIN_STEPS = 16  # tiles in a split of a gradient's sum, which keeps the partial sums small


def _measure(
    boxes1: Operand,
    boxes2: Operand,
    offset: Scalar | None,
    eps: Scalar,
    fmt: str,
    mode: str,
    pairing: str,
) -> Measure:
    dtype = dtypes.working_float(boxes1.dtype, boxes2.dtype)
    numbers = (offset or eps).to(dtype), eps.to(dtype)
    return Measure(
        Const(mode), Const(fmt), Const(offset is not None), *numbers, Const(pairing == "loss")
    )


def _paired(boxes1: Operand, boxes2: Operand, pairing: str) -> list[Operand]:
    """The arguments, shaped so that they broadcast to the pairs."""
    if pairing == "pairwise":
        boxes1, boxes2 = boxes1.unsqueeze(-2), boxes2.unsqueeze(-3)
    return [boxes1, boxes2]


def _by_pair(boxes: Operand, shape: tuple[int, ...]) -> Strided:
    return strided(boxes.expand((*shape, 4)), (), range(len(shape)), [len(shape)], vector=4)


def box_iou(plan: Plan, boxes1: Operand, boxes2: Operand, *options: Any) -> None:
    (out,) = plan.results
    if out.numel == 0:
        return
    *_, pairing, _ = options
    measure = _measure(boxes1, boxes2, *options[:-1])
    if pairing == "pairwise" and out.shape[-1] >= _NARROW:
        _rows(plan, out, boxes1, boxes2, measure)
    else:
        config = tuning.choose(plan, spaces.IOU_PAIRS, out.dtype, pairs=out.numel)
        views = [_by_pair(boxes, out.shape) for boxes in _paired(boxes1, boxes2, pairing)]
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


def box_iou_backward(
    plan: Plan, grad: Operand, boxes1: Operand, boxes2: Operand, *options: Any
) -> None:
    *_, pairing, first, second = options
    measure = _measure(boxes1, boxes2, *options[:-2])
    a, b = _paired(boxes1, boxes2, pairing)
    wanted = [
        out if needed else None for out, needed in zip(plan.results, (first, second), strict=True)
    ]
    if grad.numel == 0:
        for out in plan.results:
            plan.call(torch.Tensor.zero_, [out])
    elif a.numel == b.numel == 4 * grad.numel:
        config = tuning.choose(plan, spaces.IOU_PAIRS_BACKWARD, grad.dtype, pairs=grad.numel)
        plan.launch(
            backward_kernels.iou_pairs_backward_kernel,
            cdiv(grad.numel, config["BLOCK"]),
            *wanted,
            strided(grad, rows=range(grad.ndim)),
            _by_pair(a, grad.shape),
            _by_pair(b, grad.shape),
            measure,
            grad.numel,
            **config,
        )
    else:
        if wanted[0] is not None:
            _sum_backward(plan, wanted[0], grad, a, b, measure, own_is_first=True)
        if wanted[1] is not None:
            _sum_backward(plan, wanted[1], grad, b, a, measure, own_is_first=False)


def _add_splits(out: torch.Tensor, sums: torch.Tensor) -> None:
    if out.dtype == sums.dtype:
        torch.sum(sums, 0, out=out)
    else:
        out.copy_(sums.sum(0))


def _sum_backward(
    plan: Plan,
    out: Operand,
    grad: Operand,
    own: Operand,
    others: Operand,
    measure: Measure,
    own_is_first: bool,
) -> None:
    own_shape = (*[1] * (grad.ndim + 1 - own.ndim), *own.shape)
    kept = [axis for axis in range(grad.ndim) if own_shape[axis] > 1]
    summed = [axis for axis in range(grad.ndim) if axis not in kept]
    n_own = own.numel // 4
    n_partners = grad.numel // n_own
    tile = spaces.sum_backward_tile(measure.eps.dtype, n_own, n_partners, grad.ndim - 1 in summed)
    own_tiles = cdiv(n_own, tile["OWN"])
    steps = cdiv(n_partners, tile["PARTNERS"])
    steps_each = max(cdiv(steps * own_tiles, spaces.SUM_BACKWARD_PROGRAMS), _MIN_STEPS)
    splits = cdiv(steps, steps_each)
    sums = out if splits == 1 else plan.scratch([splits, *out.shape], measure.eps.dtype)
    own, others = own.expand((*grad.shape, 4)), others.expand((*grad.shape, 4))
    plan.launch(
        backward_kernels.iou_sum_backward_kernel,
        splits * own_tiles,
        sums,
        strided(grad, kept, summed),
        strided(own, (), kept, [grad.ndim]),
        strided(others, kept, summed, [grad.ndim]),
        measure,
        n_own,
        n_partners,
        steps_each * tile["PARTNERS"],
        divisor(own_tiles),
        own_is_first,
        **tile,
    )
    if splits > 1:
        plan.call(_add_splits, [out], [sums])


def assign_boxes(
    plan: Plan, gt: Operand, anchors: Operand, gt_mask: Operand | None, anchor_mask: Operand | None,
    offset: Scalar | None, high: Scalar, low: Scalar, force_above: Scalar, force: str, fmt: str,
) -> None:  # fmt: skip
    *axes, n_anchors = plan.results[0].shape
    n_gt = gt.shape[-2]
    measure = _measure(gt, anchors, offset, high, fmt, "iou", "pairwise")  # no eps is read
    pairs = scores.BoxPairs(
        matrix(gt.expand((*axes, n_gt, 4))), matrix(anchors.expand((*axes, n_anchors, 4))), measure
    )
    batch = matching.Batch(
        Scores(pairs, Const(scores.anchor_columns), Const(scores.iou_scores)),
        plan.results[1].dtype,
        (*axes, n_gt, n_anchors),
        None,
        gt_mask,
        anchor_mask,
        spaces.BOX_BIDDING,
        spaces.BOX_ASSIGN,
    )
    matching.assign(plan, batch, high, low, force_above, force)
