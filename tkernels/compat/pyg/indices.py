"""A row of an `edge_index` as our operators take it: plain, or sorted once for all its uses."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

import tkernels
from tkernels import SortedIndex
from tkernels.runtime import guard, mode

_kept = WeakIdKeyDictionary()
"""For each `edge_index` that is alive, the two rows of it that were sorted last."""

CHANGED = (
    "tkernels.compat.pyg: edge_index was overwritten after it was sorted, in a way that torch does "
    "not track. Write to the tensor itself, and not through .data or another library, or pass a "
    "new one"
)


def plain(index: Any) -> Tensor:
    """Without the wrapper of PyG's `Index` or `EdgeIndex`."""
    return index.as_tensor() if hasattr(index, "as_tensor") else index


def _is_worth_sorting(index: Tensor) -> bool:
    """Not where the result could not be used again, nor on the CPU path, which has no atomics.

    An observer such as `autotune record` must hear of the calls that a GPU would get.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled() or guard.is_transformed():
        return False
    as_on_a_gpu = index.is_cuda or mode.current().stand_in(index.device) or mode.observers()
    return bool(as_on_a_gpu) and not (index.is_inference() or plain(index).is_inference())


def _is_on_host(row: Tensor) -> bool:
    return row.is_cpu


def _still_holds(kept: SortedIndex, row: Tensor) -> bool:
    """A write through `.data`, NumPy or DLPack shows only in the values.

    To act on a GPU's values the host would have to wait, so there a difference is an assertion.
    """
    active = mode.current()
    if active.stand_in(row.device) and row.device not in active.launchers:
        return True  # calls are only planned, and the sort gave zeros
    is_same = (kept.index == row).all()
    if _is_on_host(row):
        return bool(is_same)
    torch._assert_async(is_same, CHANGED)
    return True


def prepared(index: Tensor, size: int, is_static: bool = False) -> Tensor | SortedIndex:
    """Sorted if the graph is meant to be used again, or if each use would sort it anyway."""
    row, is_wanted = plain(index), is_static or torch.are_deterministic_algorithms_enabled()
    if not (is_wanted and _is_worth_sorting(index)):
        return row
    if row.is_cuda and torch.cuda.is_current_stream_capturing():  # replays may have other edges
        return tkernels.sort_index(row, size)
    owner = index if index._base is None else index._base
    versions = owner._version, plain(owner)._version  # PyG's wrapper counts apart from its tensor
    # Assigning to `.data` changes the storage and no version. An address would not tell storages
    # apart, since the allocator hands a freed one out again.
    place = StorageWeakRef(row.untyped_storage()), row.storage_offset(), row.shape, row.stride()
    stream = torch.cuda.current_stream(row.device) if row.is_cuda else None
    key = versions, place, size, stream, mode.current()
    rows = _kept.get(owner, {})
    if key not in rows or not _still_holds(rows[key], row):
        others = [(other, kept) for other, kept in rows.items() if other != key]
        rows = _kept[owner] = dict([*others[-1:], (key, tkernels.sort_index(row, size))])
    return rows[key]


def of_offsets(ptr: Tensor, length: int) -> SortedIndex:
    """PyG passes `ptr` for entries that are in order already, and then reads no index."""
    ptr = plain(ptr)
    index = torch.repeat_interleave(ptr.diff(), output_size=length)
    return SortedIndex(index, torch.arange(length, device=ptr.device), ptr)
