"""What an edge contributes, in torch. `kernels/terms.py` has the twins.

Each takes the edge's weight or None, then rows of its source, then any row of its target.
"""

from collections.abc import Callable

from torch import Tensor

from tkernels.ops.scatter.formulas import tied
from tkernels.runtime import dtypes


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in dtypes.HALVES else x


def message(weight: Tensor | None, x: Tensor) -> Tensor:
    return widen(x) if weight is None else widen(weight) * widen(x)


def mean_share(weight: Tensor | None, grad: Tensor, count: Tensor) -> Tensor:
    grad = widen(grad)
    return message(weight, grad.new_ones(())) / count.clamp(min=1).to(grad.dtype) * grad


def is_best(weight: Tensor | None, x: Tensor, best: Tensor) -> Tensor:
    return tied(message(weight, x).to(best.dtype), best)


def share_if_best(weight: Tensor | None, share: Tensor, best: Tensor, x: Tensor) -> Tensor:
    return message(weight, share).where(is_best(weight, x, best), 0)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    term.__name__: term for term in (message, mean_share, is_best, share_if_best)
}
