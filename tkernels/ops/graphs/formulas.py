"""What an edge contributes, in torch. `kernels/terms.py` has the twins, and describes them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tkernels.ops.scatter.formulas import tied
from tkernels.runtime import dtypes


class Edge(NamedTuple):
    weight: Tensor | None = None
    features: Tensor | None = None
    activation: str | None = None


def widen(x: Tensor) -> Tensor:
    return x.float() if x.dtype in dtypes.HALVES else x


def leading(x: Tensor, rank: int) -> Tensor:
    """With axes added at the end, as a weight needs to multiply its rows."""
    return x[(..., *[None] * (rank - x.ndim))]


def activated(edge: Edge, x: Tensor) -> Tensor:
    x = widen(x) if edge.features is None else widen(x) + widen(edge.features)
    return x if edge.activation is None else x.relu()


def weighted(edge: Edge, x: Tensor) -> Tensor:
    return widen(x) if edge.weight is None else widen(edge.weight) * widen(x)


def message(edge: Edge, x: Tensor) -> Tensor:
    return weighted(edge, activated(edge, x))


def mean_share(edge: Edge, grad: Tensor, count: Tensor) -> Tensor:
    grad = widen(grad)
    return weighted(edge, grad.new_ones(())) / count.clamp(min=1).to(grad.dtype) * grad


def is_best(edge: Edge, x: Tensor, best: Tensor) -> Tensor:
    return tied(message(edge, x).to(best.dtype), best)


def share_if_active(edge: Edge, share: Tensor, x: Tensor) -> Tensor:
    share = weighted(edge, share)
    return share if edge.activation is None else share.masked_fill(activated(edge, x) == 0, 0)


def share_if_best(edge: Edge, share: Tensor, best: Tensor, x: Tensor) -> Tensor:
    return share_if_active(edge, share, x).where(is_best(edge, x, best), 0)


FORMULAS: dict[str, Callable[..., Tensor]] = {
    term.__name__: term for term in (message, mean_share, is_best, share_if_best)
}
"""The terms that the operator `gather_scatter` has names for."""
