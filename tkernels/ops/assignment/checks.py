"""What `linear_assignment` accepts, and what it returns."""

from typing import Any

from torch import Tensor

from tkernels.ops.matching import checks as matching
from tkernels.runtime.plan import Result

MAX_SIDE = 4096
"""One program holds a problem's longer side in its registers."""

_FN = "linear_assignment"
_validate_and_send = matching.host_offsets(_FN)


def _side(what: str, size: int) -> None:
    # A symbolic size is checked when the call runs.
    if isinstance(size, int) and size > MAX_SIDE:
        raise ValueError(f"{_FN}: cost must have at most {MAX_SIDE} {what} a problem, got {size}")


def linear_assignment(
    cost: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any, maximize: bool
) -> list[Result]:
    results = matching._problems(_FN, "cost", cost, offsets, row_mask, col_mask)
    _side("columns", cost.shape[-1])
    if offsets is None:
        _side("rows", cost.shape[-2])
    return results


def host_offsets(cost: Tensor, offsets: Tensor | None, *rest: Any) -> tuple[Any, ...] | None:
    """Matching's step, and the limit on rows. The kernel checks offsets that are on the GPU."""
    replaced = _validate_and_send(cost, offsets, *rest)
    if offsets is not None and offsets.is_cpu and cost.shape[0] > MAX_SIDE:
        _side("rows", int(offsets.diff().max()))
    return replaced
