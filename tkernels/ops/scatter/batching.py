"""The scatters under `vmap`, where the batch becomes one more axis of a single call."""

from typing import Any

import torch

from tkernels.ops.scatter import axis, checks
from tkernels.runtime.batching import Axes, Batched, Rule, batch_first
from tkernels.runtime.host import beside


def along(index: int, dim: int) -> Rule:
    """The rule for an operator whose `index` and `dim` are at these places among its arguments.

    All that come before `dim` must be tensors or None, and but for the index have the same rank.
    """

    def rule(op: Any, size: int, axes: Axes, *args: Any) -> Batched:
        if any(each is not None for each in axes[dim:]):  # several sorted indices
            return None
        tensors = [batch_first(x, at, size) for x, at in zip(args[:dim], axes, strict=False)]
        if axes[index] is None:
            tensors[index] = args[index]  # which broadcasts
        else:
            rank = max(x.ndim for x in tensors if x is not None) - 1
            sizes = axis.aligned_sizes(tensors[index].shape[1:], 1, rank, args[dim])
            tensors[index] = tensors[index].view(size, *sizes)
        out = op(*tensors, args[dim] + 1, *args[dim + 1 :])
        return out, None if out is None else 0

    return rule


def by_coordinates(op: Any, size: int, axes: Axes, *args: Any) -> Batched:
    """Each index gains a first component: its place in the batch."""
    given = args[0], args[1], beside(args[2], args[0])
    data, indices, updates = (batch_first(x, at, size) for x, at in zip(given, axes, strict=False))
    if max(data.ndim, indices.ndim) > checks.MAX_RANK:
        return None
    place = torch.arange(size, dtype=indices.dtype, device=indices.device)
    place = axis.aligned(place, indices.ndim, 0).expand(*indices.shape[:-1], 1)
    out = op(data, torch.cat([place, indices], -1), updates, *args[3:])
    return out, None if out is None else 0


def by_segments(op: Any, size: int, axes: Axes, src: Any, indptr: Any, reduce: str) -> Batched:
    return (op(src.movedim(axes[0], 1), indptr, reduce), 1) if axes[1] is None else None
