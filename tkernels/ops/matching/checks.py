"""What the matching operators accept, and what they return."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.ops.boxes import checks as box_checks
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Arguments, Result, threshold
from tkernels.runtime.host import send

FORCES = ("none", "ties", "best", "bipartite")

MAX_SIDE = 4096
"""Of a problem for `linear_assignment`: one program holds its longer side in registers."""

Offsets = Tensor | Sequence[int] | None


def thresholds(fn: str, high: float, low: float | None, force_above: float) -> tuple[float, ...]:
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
    """A mask has its own axis in full, and may be shared along the batch."""
    if value is None:
        return
    checks.tensor(fn, name, value, [torch.bool])
    sizes = zip(reversed(value.shape[:-1]), reversed(batch), strict=False)
    if not (
        1 <= value.dim() <= len(batch) + 1
        and value.shape[-1] == length
        and all(size == 1 or size == full for size, full in sizes)
    ):
        raise ValueError(
            f"{fn}: {name} must have shape {[*batch, length]}, got {list(value.shape)}"
        )


def _problems(
    fn: str, name: str, score: Tensor,
    offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
) -> list[Result]:  # fmt: skip
    """The indices by row, the indices by column and the scores by column."""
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


def bipartite_match(
    score: Tensor, offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
    min_score: float,
) -> list[Result]:  # fmt: skip
    return _problems("bipartite_match", "score", score, offsets, row_mask, col_mask)


def argmax_match(
    score: Tensor, offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
    high: float, low: float, force_above: float, force: str,
) -> list[Result]:  # fmt: skip
    checks.option("argmax_match", "force", force, FORCES)
    return _problems("argmax_match", "score", score, offsets, row_mask, col_mask)[1:]


def assign_boxes(
    gt: Tensor, anchors: Tensor, gt_mask: Tensor | None, anchor_mask: Tensor | None,
    offset: float | None, high: float, low: float, force_above: float, force: str, fmt: str,
) -> list[Result]:  # fmt: skip
    fn = "assign_boxes"
    rows, cols = box_checks.boxes(fn, "gt", gt), box_checks.boxes(fn, "anchors", anchors)
    checks.option(fn, "force", force, FORCES)
    checks.option(fn, "fmt", fmt, box_checks.FORMATS)
    checks.axis_limit(fn, "the number of boxes in gt", rows[-1])
    checks.axis_limit(fn, "the number of anchors", cols[-1])
    batch = checks.broadcast(fn, "the batch axes of gt and anchors", rows[:-1], cols[:-1])
    mask(fn, "gt_mask", gt_mask, batch, rows[-1])
    mask(fn, "anchor_mask", anchor_mask, batch, cols[-1])
    names = "gt", "anchors", "gt_mask", "anchor_mask"
    device = checks.same_device(fn, names, gt, anchors, gt_mask, anchor_mask)
    shape, dtype = (*batch, cols[-1]), dtypes.working_float(gt.dtype, anchors.dtype)
    return [Result(shape, torch.int64, device), Result(shape, dtype, device)]


def _side(what: str, size: int) -> None:
    if isinstance(size, int) and size > MAX_SIDE:  # a symbolic size is checked when the call runs
        raise ValueError(
            f"linear_assignment: cost must have at most {MAX_SIDE} {what} a problem, got {size}"
        )


def linear_assignment(
    cost: Tensor, offsets: Tensor | None, row_mask: Tensor | None, col_mask: Tensor | None,
    maximize: bool,
) -> list[Result]:  # fmt: skip
    results = _problems("linear_assignment", "cost", cost, offsets, row_mask, col_mask)
    _side("columns", cost.shape[-1])
    if offsets is None:
        _side("rows", cost.shape[-2])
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
