"""What the scatter operators accept, and what they return."""

import math

import torch
from torch import Tensor

from tkernels.ops.scatter import axis
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result

DTYPES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED, torch.bool)
OUT_OF_RANGE = ("error", "wrap", "skip")
MAX_RANK = 8


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str,
    zero_init: bool,
    out_of_range: str,
    deterministic: bool,
    fn: str = "scatter_nd",
) -> list[Result]:
    checks.tensor(fn, "data", data, DTYPES)
    checks.tensor(fn, "indices", indices, dtypes.INDICES)
    checks.tensor(fn, "updates", updates, [data.dtype])
    checks.option(fn, "out_of_range", out_of_range, OUT_OF_RANGE)
    if data.dtype == torch.bool and reduce == "sub":
        raise TypeError(f"{fn}: data must be numbers for reduce='sub', got torch.bool")
    for name, tensor in (("data", data), ("indices", indices)):
        if tensor.dim() > MAX_RANK:
            raise ValueError(f"{fn}: {name} must have at most {MAX_RANK} axes, got {tensor.dim()}")
    if indices.dim() == 0 or indices.shape[-1] > data.dim():
        raise ValueError(
            f"{fn}: indices must have shape [..., k] with k at most {data.dim()}, the rank of "
            f"data, got {list(indices.shape)}; for one axis, pass indices[..., None]"
        )
    *batch, k = indices.shape
    wanted = [*batch, *data.shape[int(k) :]]
    if list(updates.shape) != wanted:
        raise ValueError(f"{fn}: updates must have shape {wanted}, got {list(updates.shape)}")
    checks.axis_limit(fn, "the number of indices", math.prod(batch))
    placed = None if checks.is_host_scalar(updates) else updates
    device = checks.same_device(fn, ("data", "indices", "updates"), data, indices, placed)
    return [Result(tuple(data.shape), data.dtype, device)]


def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str,
    zero_init: bool,
    out_of_range: str,
    deterministic: bool,
) -> list[Result]:
    scatter_nd(
        data, indices, updates, reduce, zero_init, out_of_range, deterministic, "scatter_nd_"
    )
    checks.writable("scatter_nd_", "data", data)
    return []


def sorted_like(
    fn: str,
    index: Tensor,
    length: int,
    dim_size: int,
    order: Tensor | None,
    offsets: Tensor | None,
) -> None:
    """The parts of a SortedIndex, for `length` rows."""
    wanted = {"index": length, "order": length, "offsets": dim_size + 1}
    for (name, size), part in zip(wanted.items(), (index, order, offsets), strict=True):
        checks.tensor(fn, name, part, dtypes.INDICES)
        if part is not None and (part.ndim != 1 or part.shape[0] != size):
            raise ValueError(
                f"{fn}: a SortedIndex's {name} must have shape [{size}], got {list(part.shape)}"
            )
    checks.same_device(fn, [*wanted], index, order, offsets)


def slot_count(fn: str, dim_size: int) -> None:
    if isinstance(dim_size, int) and dim_size < 0:
        raise ValueError(f"{fn}: dim_size must be at least 0, got {dim_size}")


def _scattered(
    fn: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> Result:
    checks.tensor(fn, "src", src, DTYPES)
    checks.tensor(fn, "index", index, dtypes.INDICES)
    checks.option(fn, "out_of_range", out_of_range, OUT_OF_RANGE)
    shape = src.shape
    if order is not None:
        sorted_like(fn, index, shape[dim], dim_size, order, offsets)
    sizes = axis.aligned_sizes(index.shape, 1, len(shape), dim)
    is_vector = index.ndim == 1 and sizes[dim] == shape[dim]
    if not is_vector and (
        len(sizes) > len(shape) or any(a != b and a != 1 for a, b in zip(sizes, shape, strict=True))
    ):
        raise ValueError(
            f"{fn}: index must have shape [{src.shape[dim]}] or broadcast to {list(src.shape)}, "
            f"got {list(index.shape)}"
        )
    slot_count(fn, dim_size)
    checks.axis_limit(fn, "the size of src along dim", shape[dim])
    device = checks.same_device(fn, ("src", "index"), src, index)
    return Result(axis.resized(shape, dim, dim_size), src.dtype, device)


def averages_numbers(fn: str, name: str, src: Tensor, reduce: str) -> None:
    if reduce == "mean" and src.dtype == torch.bool:
        raise TypeError(f"{fn}: {name} must be numbers for reduce='mean', got torch.bool")


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    averages_numbers("scatter", "src", src, reduce)
    return [_scattered("scatter", src, index, dim, dim_size, out_of_range, order, offsets)]


def target(fn: str, name: str, value: Tensor, src: Tensor, dim: int) -> None:
    """A tensor that `src` can be reduced into."""
    checks.tensor(fn, name, value, [src.dtype])
    others = [axis.resized(x.shape, dim, 0) for x in (value, src)]
    if value.dim() != src.dim() or any(a != b for a, b in zip(*others, strict=True)):
        raise ValueError(
            f"{fn}: {name} must have the shape of src, {list(src.shape)}, except along axis "
            f"{dim}, got {list(value.shape)}"
        )
    checks.same_device(fn, ("src", name), src, value)


def scatter_into(
    into: Tensor,
    src: Tensor,
    index: Tensor,
    dim: int,
    reduce: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    target("scatter", "into", into, src, dim)
    scatter(src, index, dim, into.shape[dim], reduce, out_of_range, deterministic, order, offsets)
    checks.writable("scatter", "into", into)
    return []


def scatter_arg(
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    reduce: str,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    values = _scattered(
        f"scatter_{reduce}", src, index, dim, dim_size, out_of_range, order, offsets
    )
    return [values, Result(values.shape, torch.int64, values.device)]


def scatter_exp(
    src: Tensor,
    index: Tensor,
    dim: int,
    dim_size: int,
    function: str,
    deterministic: bool,
    out_of_range: str,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    fn = f"scatter_{function}"
    checks.tensor(fn, "src", src, dtypes.FLOATS)
    result = _scattered(fn, src, index, dim, dim_size, out_of_range, order, offsets)
    return [result if function == "logsumexp" else result._replace(shape=tuple(src.shape))]


def segment_csr(src: Tensor, indptr: Tensor, reduce: str) -> list[Result]:
    fn = "segment_csr"
    checks.tensor(fn, "src", src, DTYPES)
    checks.tensor(fn, "indptr", indptr, dtypes.INDICES)
    averages_numbers(fn, "src", src, reduce)
    checks.min_rank(fn, "src", src, 1, "[rows, ...]")
    if indptr.dim() != 1 or indptr.shape[0] == 0:
        raise ValueError(f"{fn}: indptr must have shape [segments + 1], got {list(indptr.shape)}")
    checks.axis_limit(fn, "the number of rows in src", src.shape[0])
    device = checks.same_device(fn, ("src", "indptr"), src, indptr)
    return [Result(axis.resized(src.shape, 0, indptr.shape[0] - 1), src.dtype, device)]


def sort_index(index: Tensor, dim_size: int, out_of_range: str) -> list[Result]:
    fn = "sort_index"
    checks.rank(fn, "index", index, 1, "[entries]")
    checks.option(fn, "out_of_range", out_of_range, OUT_OF_RANGE)
    slot_count(fn, dim_size)
    checks.axis_limit(fn, "the number of entries", length := index.shape[0])
    return [Result((n,), torch.int64, index.device) for n in (length, length, dim_size + 1)]


def scatter_term(
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor | None,
    dim: int,
    dim_size: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    like = index if a is None else a
    dtype = FORMULAS[name].scattered_as(like.dtype)
    return [Result(axis.resized(like.shape, dim, dim_size), dtype, like.device)]


def gather_term(
    index: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    p: Tensor,
    q: Tensor | None,
    dim: int,
    length: int,
    name: str,
    out_of_range: str,
    deterministic: bool,
    order: Tensor | None,
    offsets: Tensor | None,
) -> list[Result]:
    return [Result(axis.resized(p.shape, dim, length), (p if a is None else a).dtype, p.device)]
