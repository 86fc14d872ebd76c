"""Shapes of a scatter along one axis, for tensors and for a plan's operands alike."""

from collections.abc import Sequence
from typing import Any, TypeVar

_T = TypeVar("_T", bound=Any)


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def aligned(index: _T, rank: int, dim: int) -> _T:
    """`index` with `rank` axes: a vector lies along `dim`, and any other broadcasts."""
    for _ in range(rank - 1 - dim if index.ndim == 1 else 0):
        index = index.unsqueeze(-1)
    while index.ndim < rank:
        index = index.unsqueeze(0)
    return index
