"""A row of an `edge_index` as our operators take it: plain, or sorted once for all its uses."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import tkernels
from tkernels import SortedIndex
from tkernels.runtime import guard, mode

_kept = WeakIdKeyDictionary()
"""For each `edge_index` that is alive, the two rows of it that were sorted last."""


def plain(index: Any) -> Tensor:
    """Without the wrapper of PyG's `Index`."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index


def _may_keep(index: Tensor) -> bool:
    """Whether sorting helps, gives ordinary tensors, and torch would tell of a later change."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or guard.is_transformed():
        return False
    if index.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    runs_kernels = index.is_cuda or mode.current().stand_in(index.device) is not None
    return runs_kernels and not index.is_inference()


def prepared(index: Tensor, size: int, is_static: bool = False) -> Tensor | SortedIndex:
    """Sorted if the graph is meant to be used again, or if each use would sort it anyway."""
    row = plain(index)
    if not ((is_static or torch.are_deterministic_algorithms_enabled()) and _may_keep(index)):
        return row
    stream = torch.cuda.current_stream(row.device) if row.is_cuda else None
    key = (
        index._version,
        row.storage_offset(),
        row.shape,
        row.stride(),
        size,
        stream,
        mode.current(),
    )
    owner = index if index._base is None else index._base
    rows = _kept.get(owner, {})
    if key not in rows:
        rows = _kept[owner] = dict([*[*rows.items()][-1:], (key, tkernels.sort_index(row, size))])
    return rows[key]


def of_offsets(ptr: Tensor, index: Tensor | None, length: int) -> SortedIndex:
    """PyG passes `ptr` for entries that are in order already."""
    ptr = plain(ptr)
    index = (
        torch.repeat_interleave(ptr.diff(), output_size=length) if index is None else plain(index)
    )
    return SortedIndex(index, torch.arange(length, device=ptr.device), ptr)
