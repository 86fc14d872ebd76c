"""Evenly spaced parts of a large workload, for which the CPU can soon give the expected result.

Each function takes a workload's inputs, and returns None if they are small enough to take whole.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import tensors

VALUES = 2**23
"""About the most that an excerpt keeps of any one tensor."""


class Excerpt(NamedTuple):
    """The result for `inputs` equals the whole result with `cut` applied to each of its tensors."""

    inputs: tuple[Any, ...]
    cut: Callable[[Tensor], Tensor]


def _step(values: int) -> int:
    """Odd, so that successive picks fall in different lanes of a vector."""
    return math.ceil(values / VALUES) | 1


def of_elements(a: Tensor, b: Tensor) -> Excerpt | None:
    """For an elementwise operator: a part of the first axis of both operands, once broadcast."""
    a, b = torch.broadcast_tensors(a, b)
    step = _step(a.numel())
    return Excerpt((a[::step], b[::step]), lambda x: x[::step]) if step > 1 else None


def of_rows(a: Tensor, b: Tensor) -> Excerpt | None:
    """For a matrix of overlaps: some of the boxes in `a`, against all those in `b`."""

    def cut(x: Tensor) -> Tensor:
        return x[..., ::step, :]

    step = _step(a.shape[:-1].numel() * b.shape[-2])
    return Excerpt((cut(a), b), cut) if step > 1 else None


def of_features(*inputs: Any) -> Excerpt | None:
    """For a scatter of `[rows, features]`: every row and index, and some of the features."""

    def cut(x: Tensor) -> Tensor:
        return x[:, ::step] if x.is_floating_point() and x.ndim > 1 else x

    step = _step(max(x.numel() for x in tensors.within(inputs)))
    return Excerpt(tree_map_only(Tensor, cut, inputs), cut) if step > 1 else None
