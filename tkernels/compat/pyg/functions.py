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

FREE_BYTES = 2**20
"""So much is not counted as a cost, so that pooling keeps its float32 sums of many rows."""


def is_dense_real(x: Any) -> bool:
    """What our operators take. They lack `jvp`, and a subclass of Tensor knows only torch's."""
    if not (isinstance(x, Tensor) and guard.are_plain([x])) or guard.is_forward_mode():
        return False
    is_dense = x.layout == torch.strided and not x.is_nested and x.ndim <= MAX_RANK
    return is_dense and not x.is_complex() and x.device.type in ("cuda", "cpu", "meta")


def is_dense_float(x: Any) -> bool:
    """What our operators treat as PyG's do: its mean of integers is a float."""
    return is_dense_real(x) and x.dtype in dtypes.FLOATS


def softmax_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """On a GPU, autocast runs the `exp` in PyG's softmax in float32."""
    is_autocast = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    return torch.float32 if is_autocast and dtype in dtypes.HALVES else dtype


def writable(out: Tensor) -> Tensor:
    """For a result that backward reads, and that a layer or its caller may write in place."""
    return out.clone() if out.requires_grad else out


def _width(x: Tensor, dim: int) -> int:
    return x.numel() // max(x.size(dim), 1)


def is_small_for_the_cpu(x: Tensor, dim: int, n_rows: int) -> bool:
    """Whether that many of the rows along `dim` should be left to PyG.

    Few or narrow rows are cheap to store, and do not repay our checks and passes over the index.
    With a quarter as many as the limit, steps took up to 1.3 times PyG's time on one core.
    """
    if not takes_cpu_path(x):
        return False
    width = _width(x, dim)
    return width < NARROWEST_CPU_ROW or n_rows * width < FEWEST_CPU_VALUES


def costs_memory(x: Tensor, dim: int, extra_rows: int) -> bool:
    """Whether to leave a call to PyG, if ours would hold that many more rows like those of `x`.

    Never while compiling, since a compiled graph must not depend on the number of edges.
    """
    if torch.compiler.is_compiling():
        return False
    return extra_rows * _width(x, dim) * x.itemsize > FREE_BYTES


def scratch_rows(x: Tensor, n_slots: int) -> int:
    """Our half-precision atomics go to 32-bit scratch, where PyG's go to the result itself."""
    if x.dtype not in dtypes.HALVES or torch.compiler.is_compiling():
        return 0
    return 0 if torch.are_deterministic_algorithms_enabled() else 2 * n_slots  # a sort needs none


def _is_index(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 1 and index.dtype in dtypes.INDICES


def _with_size(index: Tensor, dim_size: Any) -> tuple[Any, int | None]:
    if dim_size is None:
        return indices.plain(index), None
    return indices.prepared(index, int(dim_size)), int(dim_size)


def _n_slots(src: Tensor, dim: int, dim_size: Any) -> int:
    """Without `dim_size`, a guess that does not wait for the GPU."""
    return src.shape[dim] if dim_size is None else int(dim_size)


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
    if costs_memory(src, dim, scratch_rows(src, _n_slots(src, dim, dim_size))):
        return NotImplemented
    index, dim_size = _with_size(index, dim_size)
    return tkernels.scatter(src, index, dim, dim_size, reduce)


def softmax(
    src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: int = 0
) -> Any:
    if _is_index(ptr) and _suits(src, dim):
        index, num_nodes = indices.of_offsets(ptr, src.size(dim)), None
    elif ptr is None and _lies_along(index, src, dim):
        scratch = scratch_rows(src, _n_slots(src, dim, num_nodes))
        if costs_memory(src, dim, scratch - src.shape[dim]):  # PyG's has one more temporary
            return NotImplemented
        index, num_nodes = _with_size(index, num_nodes)
    else:
        return NotImplemented
    src = src.to(softmax_dtype(src.dtype, src.device))
    if ptr is not None:  # only then does PyG give 0, and not NaN, where all entries are masked
        out = tkernels.scatter_softmax(src.clamp(min=torch.finfo(src.dtype).min), index, dim)
        return out.masked_fill(src.isneginf(), 0)
    return writable(tkernels.scatter_softmax(src, index, dim, num_nodes))


def segment(src: Any, ptr: Any, reduce: str = "sum") -> Any:
    if not (_suits(src, 0) and _is_index(ptr) and _is_ours(reduce, src)):
        return NotImplemented
    out = tkernels.segment_csr(src, indices.plain(ptr), reduce)
    return out.masked_fill(out.isinf(), 0) if reduce.endswith(("max", "min")) else out
