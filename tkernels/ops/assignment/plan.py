"""The launches of `linear_assignment`: one, or two for a ragged batch, and no scratch."""

from typing import Any

import torch

from tkernels import tuning
from tkernels.ops.assignment import kernels, spaces
from tkernels.ops.assignment.reference import SCALE
from tkernels.ops.matching.plan import stored
from tkernels.runtime.layout import OUTERMOST, Axis, Strided, matrix
from tkernels.runtime.plan import Const, Number, Operand, Plan


def linear_assignment(
    plan: Plan, cost: Operand, offsets: Any, row_mask: Any, col_mask: Any, maximize: bool
) -> None:
    batch = stored(cost, offsets, row_mask, col_mask)
    if batch.count == 0:
        return
    problems = batch.problems
    problems = problems._replace(
        n_cols=batch.cols,
        row_mask=problems.row_mask and _unspecialised(problems.row_mask),
        col_mask=problems.col_mask and _unspecialised(problems.col_mask),
    )
    # The heights in a ragged batch are not known here. Most fit a block for twice their mean,
    # and a second launch takes any that do not.
    likely_rows = min(batch.rows, 2 * batch.all_rows // batch.count)
    blocks = sorted({spaces.block(max(rows, batch.cols)) for rows in (likely_rows, batch.rows)})
    fewest_rows = 0
    for block in blocks:
        config = tuning.choose(plan, spaces.AUGMENT, cost.dtype, problems=batch.count, side=block)
        plan.launch(
            kernels.augment_kernel,
            batch.count,
            *plan.results,
            _unspecialised(matrix(cost)),
            problems,
            Number(-SCALE if maximize else SCALE, torch.float64),
            fewest_rows,
            block,
            num_warps=spaces.warps(block, config),
        )
        fewest_rows = block + 1


def _unspecialised(view: Strided) -> Strided:
    """With no stride compiled in, which would multiply the compilations for the block sizes."""

    def plain(axis: Axis) -> Axis:
        return axis._replace(stride=axis.stride.value) if isinstance(axis.stride, Const) else axis

    return Strided(
        view.ptr, *(tuple(map(plain, axes)) or (Axis(OUTERMOST, 0),) for axes in view[1:])
    )
