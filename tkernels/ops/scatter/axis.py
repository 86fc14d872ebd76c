"""Shapes of a scatter along one axis."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    sizes = [*shape]
    sizes[dim : dim + 1] = (size,)
    return tuple(sizes)


def aligned(index: Tensor, rank: int, dim: int) -> Tensor:
    """`index` with `rank` axes: a vector lies along `dim`, and any other broadcasts."""
    if index.ndim == rank:
        return index
    return index.view(aligned_sizes(index.shape, 1, rank, dim))


def aligned_sizes(sizes: Sequence[Any], new: Any, rank: int, dim: int) -> tuple[Any, ...]:
    """The sizes or strides of `aligned`, with `new` for each axis that it adds."""
    after = rank - 1 - dim if len(sizes) == 1 else 0
    return (new,) * (rank - len(sizes) - after) + (*sizes,) + (new,) * after
