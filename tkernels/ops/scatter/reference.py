"""Scatter in plain torch: the CPU path and the definition."""

import math
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import dtypes

_TORCH_NAMES = {"mul": "prod", "max": "amax", "min": "amin"}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *options: Any) -> Tensor:
    out = data.clone(memory_format=torch.contiguous_format)
    scatter_nd_(out, indices, updates, *options)
    return out


def scatter_nd_(
    data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> None:  # fmt: skip
    k = indices.shape[-1]
    slot = slots_of(indices, data.shape[:k], out_of_range)
    updates = updates.reshape(len(slot), *data.shape[k:])
    if (dropped := slot < 0).any() and out_of_range != "skip":
        bad = indices.reshape(len(slot), k)[dropped][0]
        raise IndexError(
            f"scatter_nd: indices must lie within {list(data.shape[:k])} "
            f"(out_of_range={out_of_range!r}), got {bad.tolist()}"
        )
    if zero_init:
        data.zero_()
    dtype = data.dtype
    if dtype in _SIGNED:  # torch can hold these, but not index or reduce them
        data, updates = data.view(_SIGNED[dtype]), updates.view(_SIGNED[dtype])
    if dropped.any():
        slot, updates = slot[~dropped], updates[~dropped]
    if len(slot) == 0 or data.numel() == 0:
        return

    # Only the touched slots are gathered, reduced and put back.
    touched, slot = slot.unique(return_inverse=True)
    data, where = (
        (data, torch.unravel_index(touched, data.shape[:k])) if k else (data[None], (touched,))
    )
    if reduce == "update":
        last = torch.zeros_like(touched).scatter_reduce_(0, slot, torch.arange(len(slot)), "amax")
        data[where] = updates[last]
    elif dtype in _SIGNED and reduce in ("max", "min"):
        top_bit = torch.iinfo(data.dtype).min  # flipping it turns unsigned order into signed
        data[where] = _reduce(data[where] ^ top_bit, slot, updates ^ top_bit, reduce) ^ top_bit
    else:
        data[where] = _reduce(data[where], slot, updates, reduce)


def slots_of(indices: Tensor, bounds: tuple[int, ...], out_of_range: str) -> Tensor:
    """The row-major slot of each index, flattened; -1 where it is out of range."""
    indices = indices.reshape(math.prod(indices.shape[:-1]), len(bounds)).long()
    slot = indices.new_zeros(indices.shape[0])
    valid = torch.ones_like(slot, dtype=torch.bool)
    for axis, bound in enumerate(bounds):
        index = indices[:, axis]
        if out_of_range == "wrap":
            index = torch.where(index < 0, index + bound, index)
        valid = valid & (index >= 0) & (index < bound)
        slot = slot * bound + index
    return slot.where(valid, -1)


def _reduce(start: Tensor, slot: Tensor, updates: Tensor, reduce: str) -> Tensor:
    """Row by row, in order."""
    wide = torch.float32 if start.dtype in dtypes.HALVES else start.dtype
    total, updates = start.to(wide), updates.to(wide)
    if reduce in ("add", "sub"):
        total.index_add_(0, slot, updates if reduce == "add" else -updates)
    else:
        index = slot.view(-1, *[1] * (updates.dim() - 1)).expand_as(updates)
        total.scatter_reduce_(0, index, updates, _TORCH_NAMES[reduce])
    return total.to(start.dtype)
