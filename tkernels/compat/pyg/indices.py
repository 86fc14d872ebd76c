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
    """Without the wrapper of PyG's `Index` or `EdgeIndex`."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index


def _is_worth_sorting(index: Tensor) -> bool:
    """Not where the result could not be used again, nor on the CPU path, which has no atomics."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or guard.is_transformed():
        return False
    runs_kernels = index.is_cuda or mode.current().stand_in(index.device) is not None
    return runs_kernels and not (index.is_inference() or plain(index).is_inference())


def prepared(index: Tensor, size: int, is_static: bool = False) -> Tensor | SortedIndex:
    """Sorted if the graph is meant to be used again, or if each use would sort it anyway."""
    row, is_wanted = plain(index), is_static or torch.are_deterministic_algorithms_enabled()
    if not (is_wanted and _is_worth_sorting(index)):
        return row
    if row.is_cuda and torch.cuda.is_current_stream_capturing():  # replays may have other edges
        return tkernels.sort_index(row, size)
    owner = index if index._base is None else index._base
    versions = owner._version, plain(owner)._version  # PyG's wrapper counts apart from its tensor
    stream = torch.cuda.current_stream(row.device) if row.is_cuda else None
    key = versions, row.storage_offset(), row.shape, row.stride(), size, stream, mode.current()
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
