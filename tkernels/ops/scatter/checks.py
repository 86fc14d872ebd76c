"""What the scatter operators accept, and what they return."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tkernels.ops.scatter import axis
from tkernels.ops.scatter.formulas import FORMULAS
from tkernels.ops.scatter.sorted_index import SortedIndex
from tkernels.runtime import checks, dtypes, guard
from tkernels.runtime.checks import Arguments, Result
from tkernels.runtime.host import send
from tkernels.runtime.layout import may_overlap

DTYPES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED, torch.bool)
OUT_OF_RANGE = ("error", "wrap", "skip")
MAX_RANK = 8

_ALIASES = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
ND_REDUCTIONS = ("update", "add", "sub", "mul", "max", "min", *_ALIASES)
REDUCTIONS = ("sum", "mean", "mul", "max", "min", "add", "prod", "amax", "amin")

Sorting = tuple[Tensor | None, Tensor | None]
"""The order and offsets of a SortedIndex."""


class DimensionError(ValueError, IndexError):
    """`dim` names no axis. Also an IndexError, which torch raises."""


def reduction(fn: str, reduce: str, allowed: tuple[str, ...]) -> str:
    """The reduction under its one internal name."""
    checks.option(fn, "reduce", reduce, allowed)
    return _ALIASES.get(reduce, reduce)


def is_deterministic(deterministic: bool | None) -> bool:
    return (
        torch.are_deterministic_algorithms_enabled()
        if deterministic is None
        else bool(deterministic)
    )


def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool, fn: str = "scatter_nd",
) -> list[Result]:  # fmt: skip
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
    data: Tensor, indices: Tensor, updates: Tensor,
    reduce: str, zero_init: bool, out_of_range: str, deterministic: bool,
) -> list[Result]:  # fmt: skip
    scatter_nd(
        data, indices, updates, reduce, zero_init, out_of_range, deterministic, "scatter_nd_"
    )
    checks.writable("scatter_nd_", "data", data)
    return []


def place_updates(name: str, args: Arguments) -> Arguments | None:
    """A single update may come as a 0-d tensor on the host."""
    data, indices, updates = args[:3]
    if updates.device == data.device:
        return None
    return data, indices, send(updates, data.device), *args[3:]


def separate_from_target(name: str, args: Arguments) -> Arguments | None:
    """Copies of the two inputs if they share memory with the target, which changes meanwhile."""
    target, first, second = args[:3]
    if may_overlap(target, first) or may_overlap(target, second):
        return target, first.clone(), second.clone(), *args[3:]
    return place_updates(name, args)


def integer(fn: str, name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | numbers.Integral):
        raise TypeError(f"{fn}: {name} must be an integer, got {type(value).__name__}")
    return value if isinstance(value, int | torch.SymInt) else int(value)  # type: ignore[return-value]


def dimension(fn: str, src: Tensor, dim: int) -> int:
    rank, dim = src.ndim or 1, integer(fn, "dim", dim)
    if not -rank <= dim < rank:
        raise DimensionError(f"{fn}: dim must be from {-rank} to {rank - 1}, got {dim}")
    return dim % rank


def unpack(
    fn: str, index: Tensor | SortedIndex, dim_size: int | None, out_of_range: str,
    size_name: str = "dim_size",
) -> tuple[Tensor, Any, str, Sorting]:  # fmt: skip
    """The index as a tensor, with the size and the rule for bad entries that go with it."""
    if not isinstance(index, SortedIndex):
        return index, dim_size, out_of_range, (None, None)
    checks.option(fn, "out_of_range", out_of_range, OUT_OF_RANGE)
    if dim_size is not None and integer(fn, size_name, dim_size) != index.dim_size:
        raise ValueError(
            f"{fn}: {size_name} must be {index.dim_size}, as in the SortedIndex, got {dim_size}"
        )
    return index.index, index.dim_size, "skip", (index.order, index.offsets)


def sorted_like(
    fn: str, index: Tensor, length: int, dim_size: int,
    order: Tensor | None, offsets: Tensor | None,
) -> None:  # fmt: skip
    """The parts of a SortedIndex, for `length` rows."""
    wanted = {"index": length, "order": length, "offsets": dim_size + 1}
    for (name, size), part in zip(wanted.items(), (index, order, offsets), strict=True):
        checks.tensor(fn, name, part, dtypes.INDICES)
        if part is not None and (part.ndim != 1 or part.shape[0] != size):
            raise ValueError(
                f"{fn}: a SortedIndex's {name} must have shape [{size}], got {list(part.shape)}"
            )
    checks.same_device(fn, [*wanted], index, order, offsets)


def along(
    fn: str, src: Tensor, index: Any, dim: int, dim_size: Any, out_of_range: str,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, int, Any, str, *Sorting]:  # fmt: skip
    """The arguments as the operators take them: on one device, with an axis, `dim` from 0 up.

    `dim_size` stays None only if there is `into`.
    """
    if into is None and not is_dynamo_compiling() and type(src) is type(index) is Tensor:
        is_in_range = type(dim) is type(dim_size) is int and 0 <= dim_size < 2**63
        if is_in_range and 0 <= dim < src.ndim and index.ndim:  # the operator checks the rest
            return src, index, dim, dim_size, out_of_range, None, None
    index, dim_size, out_of_range, sorting = unpack(fn, index, dim_size, out_of_range)
    checks.tensor(fn, "src", src, DTYPES)
    checks.tensor(fn, "index", index, dtypes.INDICES)
    if isinstance(into, Tensor) and into.device != src.device and checks.is_host_scalar(src):
        src = send(src, into.device)
    if src.device != index.device:
        if checks.is_host_scalar(index):
            index = send(index, src.device)
        elif checks.is_host_scalar(src):
            src = send(src, index.device)
    dim, dim_size = dimension(fn, src, dim), size(fn, index, dim_size) if into is None else dim_size
    return src[None] if src.dim() == 0 else src, index, dim, dim_size, out_of_range, *sorting


def size(fn: str, index: Tensor, dim_size: int | None) -> int:
    """The number of slots. Without `dim_size` this waits for the device."""
    if dim_size is not None:
        dim_size = integer(fn, "dim_size", dim_size)
        if type(dim_size) is int and not -(2**63) <= dim_size < 2**63:
            raise ValueError(f"{fn}: dim_size must fit in int64, got {dim_size}")
        return dim_size
    if index.numel() == 0:
        return 0
    if index.is_meta:
        raise ValueError(f"{fn}: dim_size must be given with meta tensors, got None")
    return checks.at_least(index.max().item() + 1, 0)


def slot_count(fn: str, dim_size: int) -> None:
    if isinstance(dim_size, int) and dim_size < 0:
        raise ValueError(f"{fn}: dim_size must be at least 0, got {dim_size}")


def _scattered(
    fn: str, src: Tensor, index: Tensor, dim: int, dim_size: int, out_of_range: str,
    order: Tensor | None, offsets: Tensor | None,
) -> Result:  # fmt: skip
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
    src: Tensor, index: Tensor, dim: int, dim_size: int,
    reduce: str, out_of_range: str, deterministic: bool, *sorting: Tensor | None,
) -> list[Result]:  # fmt: skip
    averages_numbers("scatter", "src", src, reduce)
    return [_scattered("scatter", src, index, dim, dim_size, out_of_range, *sorting)]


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


def into(into: Tensor, src: Tensor, dim: int, dim_size: int | None) -> None:
    """With what the operator cannot see: `dim_size`, and whether a gradient is wanted."""
    target("scatter", "into", into, src, dim)
    if guard.wants_gradient((into, src)):
        raise checks.GradientError(
            "scatter: into= does not support gradients, got a tensor that requires one; "
            "combine the result with into yourself, or use scatter_nd"
        )
    if dim_size is not None and into.shape[dim] != dim_size:
        raise ValueError(
            f"scatter: dim_size must be {into.shape[dim]}, as in into, or None, got {dim_size}"
        )


def scatter_into(
    into: Tensor, src: Tensor, index: Tensor, dim: int,
    reduce: str, out_of_range: str, deterministic: bool, *sorting: Tensor | None,
) -> list[Result]:  # fmt: skip
    target("scatter", "into", into, src, dim)
    scatter(src, index, dim, into.shape[dim], reduce, out_of_range, deterministic, *sorting)
    checks.writable("scatter", "into", into)
    return []


def scatter_arg(
    src: Tensor, index: Tensor, dim: int, dim_size: int, reduce: str, out_of_range: str,
    *sorting: Tensor | None,
) -> list[Result]:  # fmt: skip
    values = _scattered(f"scatter_{reduce}", src, index, dim, dim_size, out_of_range, *sorting)
    return [values, Result(values.shape, torch.int64, values.device)]


def scatter_exp(
    src: Tensor, index: Tensor, dim: int, dim_size: int, function: str, deterministic: bool,
    out_of_range: str, *sorting: Tensor | None,
) -> list[Result]:  # fmt: skip
    fn = f"scatter_{function}"
    checks.tensor(fn, "src", src, dtypes.FLOATS)
    result = _scattered(fn, src, index, dim, dim_size, out_of_range, *sorting)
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
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor | None,
    dim: int, dim_size: int, name: str, out_of_range: str, deterministic: bool,
    *sorting: Tensor | None,
) -> list[Result]:  # fmt: skip
    like = index if a is None else a
    dtype = FORMULAS[name].scattered_as(like.dtype)
    return [Result(axis.resized(like.shape, dim, dim_size), dtype, like.device)]


def gather_term(
    index: Tensor, a: Tensor | None, b: Tensor | None, p: Tensor, q: Tensor | None,
    dim: int, length: int, name: str, out_of_range: str, *for_backward: Any,
) -> list[Result]:  # fmt: skip
    return [Result(axis.resized(p.shape, dim, length), (p if a is None else a).dtype, p.device)]
