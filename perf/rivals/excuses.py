"""Where a rival may differ from the CPU's result and still be right. tkernels gets no such room.

An excuse takes the rival's result, the expected one and the inputs, all on the CPU. It returns the
reason if every value that differs is one that the rival was free to give, and otherwise None.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

ROUNDING = 1e-6
"""How far a compiler's approximate division and fused multiply-adds may move a ratio near 1."""


def _allowed(
    claimed: Tensor, score: Tensor, at: Tensor, rule: tuple[float, float, str], error: float
) -> Tensor:
    """Whether each of the columns `at` of `[R, C]` may get the row claimed, or its -1 or -2."""
    high, low, force = rule
    column = score[:, at]
    best, row = column.amax(0), claimed.clamp(0, len(score) - 1)[None]
    is_row = claimed == row[0]
    is_best_row = is_row & (column.gather(0, row)[0] >= best - error)
    by_threshold = (
        (is_best_row & (best >= high - error))
        | ((claimed == -2) & (best >= low - error) & (best < high + error))
        | ((claimed == -1) & (best < low + error))
    )
    if force == "none":
        return by_threshold
    favourites = score >= score.amax(1, keepdim=True) - error  # each row's best columns
    may_force = favourites[:, at]
    must_force = (may_force & (favourites.sum(1, keepdim=True) == 1)).any(0)
    if force == "ties":
        must_force = must_force if error else may_force.any(0)  # only rounding can part a tie
        by_force = is_best_row & may_force.any(0)
    else:  # SSDMatcher writes each row to its best column, and on a GPU any writer may be last
        by_force = is_row & may_force.gather(0, row)[0]
    return by_force | (by_threshold & ~must_force)


def of_matcher(
    actual: Tensor,
    expected: Tensor,
    scores: Iterable[Tensor],
    rule: tuple[float, float, str],
    error: float,
) -> str | None:
    """For `[B, C]` from torchvision's matchers, on each image's scores, known to within `error`."""
    if rule[2] == "bipartite":  # that rival is eager torch, which rounds alike on every device
        return None
    for claimed, wanted, score in zip(actual, expected, scores, strict=True):
        at = (claimed != wanted).nonzero()[:, 0]
        if len(at) and not _allowed(claimed[at], score, at, rule, error).all():
            return None
    return "where boxes tie for an anchor or rounding decides"


def of_whole_quotients(actual: Tensor, expected: Tensor, a: Tensor, b: Tensor) -> str | None:
    """For floor division and the remainders, which jump where `a / b` is an integer."""
    differs = ~torch.isclose(actual, expected, ROUNDING, ROUNDING)
    quotient = (a.double() / b.double())[differs]
    at_a_jump = torch.isclose(quotient, quotient.round(), ROUNDING, 0).all()
    return "where the quotient is within rounding of an integer" if at_a_jump else None
