"""The terms that gradients are made of, in torch. `kernels/terms.py` has their twins."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.runtime import dtypes


class Formula(NamedTuple):
    fn: Callable[..., Tensor]
    positioned: bool = False  # whether its first argument is the row's position
    reduce: str = "add"  # how it is scattered
    integer: bool = False

    def scattered_as(self, dtype: torch.dtype) -> torch.dtype:
        return torch.int32 if self.integer else dtypes.working_float(dtype)

    def __call__(self, *operands: Tensor) -> Tensor:
        return self.fn(*(x.float() if x.dtype in dtypes.HALVES else x for x in operands))


def tied(x: Tensor, best: Tensor) -> Tensor:
    """A NaN always is: it made the result NaN."""
    return (x == best) | x.isnan()


def _factor(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 1)


def _cofactor(x: Tensor, product: Tensor, zeros: Tensor) -> Tensor:
    return (product / _factor(x)).masked_fill(zeros > (x == 0), 0)


def _logsumexp_gradient(x: Tensor, maximum: Tensor, grad: Tensor) -> Tensor:
    return ((x - maximum).exp() * grad).masked_fill(x == -torch.inf, 0)


FORMULAS = {
    "itself": Formula(lambda x: x),
    "negated": Formula(torch.neg),
    "one": Formula(torch.ones_like, positioned=True, integer=True),
    "mean_share": Formula(lambda grad, count: grad / count.clamp(min=1)),
    "place": Formula(lambda position: position, positioned=True, reduce="max", integer=True),
    "tied": Formula(tied, integer=True),
    "share_if_tied": Formula(lambda x, best, share: share.where(tied(x, best), 0)),
    "all_to_arg": Formula(lambda at, grad, arg: grad.where(at == arg, 0), positioned=True),
    "is_zero": Formula(lambda x: x == 0, integer=True),
    "factor": Formula(_factor, reduce="mul"),
    "cofactor": Formula(_cofactor),
    "weight": Formula(lambda x, maximum: (x - maximum).exp()),
    "times": Formula(torch.mul),
    "softmax_gradient": Formula(lambda grad, y, dot: y * (grad - dot)),
    "log_softmax_gradient": Formula(lambda grad, y, total: grad - y.exp() * total),
    "logsumexp_gradient": Formula(_logsumexp_gradient),
}
