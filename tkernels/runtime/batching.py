"""What `vmap` does with an operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Axes = Sequence[int | None]
"""For each argument, the axis that holds the batch, if it has one."""

Batched = tuple[Any, Any] | None
"""The results and their axes; None if a rule cannot make one call of these arguments."""

Rule = Callable[..., Batched]
"""Takes the torch operator, the batch's size, the axes and the arguments."""


def batch_first(x: Any, axis: int | None, size: int) -> Any:
    """An optional tensor with the batch as its first axis, expanded if it has none."""
    if x is None:
        return None
    return x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)


def one_by_one(op: Any, size: int, axes: Axes, *args: Any) -> tuple[Any, Any]:
    results = [
        op(*(x if at is None else x.select(at, i) for x, at in zip(args, axes, strict=True)))
        for i in range(size)
    ]
    if not results:
        raise ValueError(f"{op.name()}: under vmap, these arguments need a batch that is not empty")
    if results[0] is None:
        return None, None
    if isinstance(results[0], tuple):
        return tuple(map(torch.stack, zip(*results, strict=True))), 0
    return torch.stack(results), 0
