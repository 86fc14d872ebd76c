"""What the scatter operators accept, and what they return."""

import math
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import checks, dtypes
from tkernels.runtime.host import send
from tkernels.runtime.layout import may_overlap
from tkernels.runtime.plan import Result

DTYPES = (*dtypes.FLOATS, *dtypes.INTEGERS, *dtypes.WIDE_UNSIGNED, torch.bool)
OUT_OF_RANGE = ("error", "wrap", "skip")
MAX_RANK = 8

_ALIASES = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
_REDUCTIONS = ("update", "add", "sub", "mul", "max", "min", *_ALIASES)


def reduction(fn: str, reduce: str) -> str:
    """The reduction under its one internal name."""
    checks.option(fn, "reduce", reduce, _REDUCTIONS)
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
    others = {"indices": indices, "updates": None if checks.is_host_scalar(updates) else updates}
    return [Result(tuple(data.shape), data.dtype, checks.same_device(fn, data=data, **others))]


def scatter_nd_(data: Tensor, *rest: Any) -> list[Result]:
    scatter_nd(data, *rest, fn="scatter_nd_")  # type: ignore[misc]
    checks.writable("scatter_nd_", "data", data)
    return []


def place_updates(
    data: Tensor, indices: Tensor, updates: Tensor, *rest: Any
) -> tuple[Any, ...] | None:
    """A single update may come as a 0-d tensor on the host."""
    if updates.device == data.device:
        return None
    return data, indices, send(updates, data.device), *rest


def separate_from_data(
    data: Tensor, indices: Tensor, updates: Tensor, *rest: Any
) -> tuple[Any, ...] | None:
    """Copies of the arguments that share memory with `data`, which changes while they are read."""
    if may_overlap(data, indices) or may_overlap(data, updates):
        return data, indices.clone(), updates.clone(), *rest
    return place_updates(data, indices, updates, *rest)
