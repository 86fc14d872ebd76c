"""The short path for sums of rows on the CPU, where the checks would cost more than the work.

Each function returns None, with nothing written, if the call must take the general path. That also
reports any error.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.scatter import checks, reference
from tkernels.runtime import dtypes, guard, mode
from tkernels.runtime.layout import may_overlap

_NOT_WIDENED = (torch.float32, torch.float64, torch.int32, torch.int64)


def scatter(src: Any, index: Any, dim: Any, dim_size: Any, out_of_range: Any) -> Tensor | None:
    if type(dim) is not int or dim or type(dim_size) is not int or dim_size < 1:
        return None  # with no slots, torch checks no index
    if not _suit(out_of_range, src, index) or index.ndim != 1 or not src.ndim:
        return None
    try:
        return src.new_zeros((dim_size, *src.shape[1:])).index_add_(0, index, src)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None


def scatter_nd_(data: Any, indices: Any, updates: Any, out_of_range: Any) -> Tensor | None:
    if not _suit(out_of_range, updates, indices, data) or not 0 < data.ndim <= checks.MAX_RANK:
        return None
    if indices.shape[1:] != (1,) or updates.shape != (indices.shape[0], *data.shape[1:]):
        return None
    if data.dtype != updates.dtype or not data.is_contiguous():
        return None
    if may_overlap(data, updates) or may_overlap(data, indices):
        return None
    if not reference.all_within(indices, data.shape[0]):
        return None
    return data.index_add_(0, indices.view(-1), updates)


def _suit(out_of_range: Any, values: Any, index: Any, *target: Any) -> bool:
    tensors = values, index, *target
    if not mode.cpu_is_ordinary() or guard.route(tensors) != guard.DIRECT:
        return False
    for x in tensors:
        if x is None or not x.is_cpu or x.is_nested:
            return False
    has_types = values.dtype in _NOT_WIDENED and index.dtype in dtypes.INDICES
    return has_types and values.numel() > 0 and out_of_range in checks.OUT_OF_RANGE
