"""From the arguments that users give to those that the scatter operators take."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tkernels.ops.scatter.checks import DTYPES, OUT_OF_RANGE, target
from tkernels.ops.scatter.sorted_index import SortedIndex
from tkernels.runtime import checks, dtypes, guard
from tkernels.runtime.checks import Arguments
from tkernels.runtime.host import send
from tkernels.runtime.layout import may_overlap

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
    fn: str,
    index: Tensor | SortedIndex,
    dim_size: int | None,
    out_of_range: str,
    size_name: str = "dim_size",
) -> tuple[Tensor, Any, str, Sorting]:
    """The index as a tensor, with the size and the rule for bad entries that go with it."""
    if not isinstance(index, SortedIndex):
        return index, dim_size, out_of_range, (None, None)
    checks.option(fn, "out_of_range", out_of_range, OUT_OF_RANGE)
    if dim_size is not None and integer(fn, size_name, dim_size) != index.dim_size:
        raise ValueError(
            f"{fn}: {size_name} must be {index.dim_size}, as in the SortedIndex, got {dim_size}"
        )
    return index.index, index.dim_size, "skip", (index.order, index.offsets)


def along(
    fn: str,
    src: Tensor,
    index: Any,
    dim: int,
    dim_size: Any,
    out_of_range: str,
    into: Tensor | None = None,
) -> tuple[Tensor, Tensor, int, Any, str, *Sorting]:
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
