"""What the matching operators accept, and what they return."""

import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.runtime import checks, dtypes
from tkernels.runtime.host import send
from tkernels.runtime.plan import Result

FORCES = ("none", "ties", "best", "bipartite")

Offsets = Tensor | Sequence[int] | None


def threshold(fn: str, name: str, value: float) -> float:
    value = checks.real(fn, name, value)
    if value != value:
        raise ValueError(f"{fn}: {name} must be a number, got NaN")
    return value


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
    fn: str, name: str, score: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any
) -> list[Result]:
    """The indices by row, the indices by column and the scores by column."""
    checks.tensor(fn, name, score, dtypes.FLOATS)
    checks.min_rank(fn, name, score, 2, "[..., R, C]")
    *batch, rows, cols = score.shape
    checks.axis_limit(fn, "the number of rows", rows)
    checks.axis_limit(fn, "the number of columns", cols)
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
    placed = None if offsets is None or offsets.device.type == "cpu" else offsets
    tensors = {name: score, "row_offsets": placed, "row_mask": row_mask, "col_mask": col_mask}
    device = checks.same_device(fn, **tensors)
    return [
        Result(tuple(score.shape[:-1]), torch.int64, device),
        Result((*batch, cols), torch.int64, device),
        Result((*batch, cols), score.dtype, device),
    ]


def bipartite_match(*args: Any) -> list[Result]:
    return _problems("bipartite_match", "score", *args[:4])


def argmax_match(*args: Any) -> list[Result]:
    checks.option("argmax_match", "force", args[-1], FORCES)
    return _problems("argmax_match", "score", *args[:4])[1:]


def host_offsets(fn: str) -> Callable[..., tuple[Any, ...] | None]:
    """The step that validates offsets on the host, and sends them to the scores' device."""

    def prepare(score: Tensor, offsets: Tensor | None, *rest: Any) -> tuple[Any, ...] | None:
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
        return None if score.is_cpu else (score, send(offsets, score.device), *rest)

    return prepare
