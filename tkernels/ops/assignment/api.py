"""Optimal assignment. It takes the batches, masks and offsets that `ops.matching` describes."""

from torch import Tensor

from tkernels.ops.assignment import checks, reference
from tkernels.ops.matching.api import Matching
from tkernels.ops.matching.checks import Offsets, offsets_tensor
from tkernels.runtime.operator import Operator

_LINEAR_ASSIGNMENT = Operator(
    "linear_assignment(Tensor cost, Tensor? row_offsets, Tensor? row_mask, Tensor? col_mask,"
    " bool maximize) -> (Tensor, Tensor, Tensor)",
    check=checks.linear_assignment,
    prepare=checks.host_offsets,
    reference=reference.linear_assignment,
    plan="tkernels.ops.assignment.plan:linear_assignment",
)


def linear_assignment(
    cost: Tensor,
    maximize: bool = False,
    *,
    row_offsets: Offsets = None,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
) -> Matching:
    """The one-to-one matching of `[..., R, C]` with the lowest total cost, or the highest.

    Every row or every column is matched, whichever are fewer. NaN and the infinity on the bad side
    forbid a pair; as many pairs as can be are then matched, at the best total among such matchings.
    Which of equal optima comes back is the same on every device. No gradient flows.

    A problem has at most 4,096 rows and 4,096 columns, masked ones included.

    Args:
        row_offsets: B + 1 integers from 0 to R, a list or a tensor, that cut `[R, C]` into B
            problems. Results by column are then `[B, C]`, with rows counted from the start of
            their problem.
        row_mask: bool `[..., R]`, True for the rows that are real.
        col_mask: bool `[..., C]`, likewise. With `row_offsets` it is `[C]` or `[B, C]`.

    >>> score = torch.tensor([[0.9, 0.8, 0.0], [0.7, 0.0, 0.1]])
    >>> tkernels.linear_assignment(score, maximize=True).row_to_col
    tensor([1, 0])
    """
    offsets = offsets_tensor("linear_assignment", row_offsets)
    return Matching(*_LINEAR_ASSIGNMENT(cost, offsets, row_mask, col_mask, bool(maximize)))
