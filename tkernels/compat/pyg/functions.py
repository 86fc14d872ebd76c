"""PyG's `scatter`, `softmax` and `segment`, with their signatures.

Each returns NotImplemented for a call that PyG should serve or refuse.
"""

from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._replacing import takes_cpu_path
from tkernels.compat.pyg import indices
from tkernels.ops.scatter.checks import MAX_RANK
from tkernels.runtime import dtypes, guard

_REDUCTIONS = ("sum", "add", "mean", "mul", "max", "min", "amax", "amin")

FEWEST_CPU_VALUES = 2**23
NARROWEST_CPU_ROW = 16


def is_dense_float(x: Any) -> bool:
    """What our operators treat as PyG's do.

    Its mean of integers is a float, it has `jvp`, and a subclass of Tensor knows only torch's.
    """
    if not (isinstance(x, Tensor) and guard.are_plain([x])) or guard.is_forward_mode():
        return False
    is_dense = x.layout == torch.strided and not x.is_nested and x.ndim <= MAX_RANK
    return is_dense and x.dtype in dtypes.FLOATS and x.device.type in ("cuda", "cpu", "meta")


def is_small_for_the_cpu(x: Tensor, dim: int, n_rows: int) -> bool:
    """Whether that many of the rows along `dim` should be left to PyG.

    Few or narrow rows are cheap to store, and do not repay our checks and passes over the index.
    With a quarter as many as the limit, steps took up to 1.3 times PyG's time on one core.
    """
    if not takes_cpu_path(x):
        return False
    width = x.numel() // max(x.size(dim), 1)
    return width < NARROWEST_CPU_ROW or n_rows * width < FEWEST_CPU_VALUES


def _is_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 1 and index.dtype in dtypes.INDICES


def _with_size(index: Tensor, dim_size: Any) -> tuple[Any, int | None]:
    if dim_size is None:
        return indices.plain(index), None
    return indices.prepared(index, int(dim_size)), int(dim_size)


def _suits(src: Any, dim: int) -> bool:
    has_axis = is_dense_float(src) and -src.ndim <= dim < src.ndim
    return has_axis and not is_small_for_the_cpu(src, dim, src.shape[dim])


def _lies_along(index: Any, src: Any, dim: int) -> bool:
    return _suits(src, dim) and _is_index(index) and index.shape[0] == src.shape[dim]


def _is_ours(reduce: str, src: Tensor) -> bool:
    """torch's product has a second derivative, which a backward pass may turn out to want."""
    return reduce in _REDUCTIONS and not (reduce == "mul" and guard.wants_gradient([src]))


def scatter(src: Any, index: Any, dim: int = 0, dim_size: Any = None, reduce: str = "sum") -> Any:
    if not (_lies_along(index, src, dim) and _is_ours(reduce, src)):
        return NotImplemented
    index, dim_size = _with_size(index, dim_size)
    return tkernels.scatter(src, index, dim, dim_size, reduce)


def softmax(
    src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
) -> Any:
    if _is_index(ptr) and _suits(src, dim):
        index, num_nodes = indices.of_offsets(ptr, src.size(dim)), None
    elif ptr is None and _lies_along(index, src, dim):
        index, num_nodes = _with_size(index, num_nodes)
    else:
        return NotImplemented
    if src.is_cuda and src.dtype in dtypes.HALVES and torch.is_autocast_enabled("cuda"):
        src = src.float()  # as autocast does to PyG's exp
    if ptr is not None:  # only then does PyG give 0, and not NaN, where all entries are masked
        out = tkernels.scatter_softmax(src.clamp(min=torch.finfo(src.dtype).min), index, dim)
        return out.masked_fill(src.isneginf(), 0)
    out = tkernels.scatter_softmax(src, index, dim, num_nodes)
    return out.clone() if out.requires_grad else out  # backward reads it, and a layer may write it


def segment(src: Any, ptr: Any, reduce: str = "sum") -> Any:
    if not (_suits(src, 0) and _is_index(ptr) and _is_ours(reduce, src)):
        return NotImplemented
    out = tkernels.segment_csr(src, indices.plain(ptr), reduce)
    return out.masked_fill(out.isinf(), 0) if reduce.endswith(("max", "min")) else out
