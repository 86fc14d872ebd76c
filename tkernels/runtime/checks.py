"""Argument checks. Each message names the function, the argument, what was wanted and what came."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import dtypes

AXIS_LIMIT = 2**31 - 1


class OverlapError(ValueError, RuntimeError):
    """A written tensor overlaps itself or an input. Also a RuntimeError, which torch raises."""


class GradientError(ValueError, RuntimeError):
    """A call cannot be differentiated. Also a RuntimeError, which torch raises."""


def tensor(fn: str, name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{fn}: {name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{fn}: {name} must be a dense tensor, got {kind}")
    dtype(fn, name, value.dtype, allowed)


def dtype(fn: str, name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if value not in allowed:
        wanted = ", ".join(dtypes.name(each) for each in allowed)
        raise TypeError(f"{fn}: {name} must have one of the dtypes {wanted}, got {value}")


def option(fn: str, name: str, value: object, allowed: Collection[object]) -> None:
    if value not in tuple(allowed):
        wanted = ", ".join(repr(each) for each in allowed)
        raise ValueError(f"{fn}: {name} must be one of {wanted}, got {value!r}")


def real(fn: str, name: str, value: Any) -> float:
    """`value` as a Python float. Tensors are refused: reading one would synchronise."""
    if type(value) is float:
        return value
    if not isinstance(value, numbers.Real | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{fn}: {name} must be a real number, got {type(value).__name__}")
    return float(value)


def min_rank(fn: str, name: str, value: Tensor, rank: int, form: str) -> None:
    if value.dim() < rank:
        raise ValueError(f"{fn}: {name} must have shape {form}, got {list(value.shape)}")


def rank(fn: str, name: str, value: Tensor, wanted: int, form: str) -> None:
    if value.dim() != wanted:
        raise ValueError(f"{fn}: {name} must have shape {form}, got {list(value.shape)}")


def axis_limit(fn: str, name: str, size: int) -> None:
    # A symbolic size is checked when the call runs; a guard here would narrow an exported range.
    if isinstance(size, int) and size > AXIS_LIMIT:
        raise ValueError(f"{fn}: {name} must be fewer than 2^31, got {size}")


def at_least(size: Any, lowest: int) -> Any:
    """`max` with no guard on a symbolic size.

    `torch.compile` in torch 2.11 cannot trace `sym_max` of two plain integers.
    """
    return max(size, lowest) if type(size) is int else torch.sym_max(size, lowest)


def is_host_scalar(value: Tensor) -> bool:
    """A 0-d CPU tensor, which goes with tensors on any device."""
    return value.dim() == 0 and value.device.type == "cpu"


def same_device(fn: str, **tensors: Tensor | None) -> torch.device:
    given = [(name, value.device) for name, value in tensors.items() if value is not None]
    first, device = given[0]
    for name, other in given[1:]:
        if other != device:
            raise ValueError(f"{fn}: {name} must be on {device} like {first}, got {other}")
    return device


def broadcast(fn: str, what: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape that `a` and `b` broadcast to."""
    rank = max(len(a), len(b))
    shape = []
    for x, y in zip([1] * (rank - len(a)) + list(a), [1] * (rank - len(b)) + list(b), strict=True):
        if x != 1 and y != 1 and x != y:
            raise ValueError(f"{fn}: {what} must broadcast, got {list(a)} and {list(b)}")
        shape.append(y if x == 1 else x)
    return tuple(shape)


def writable(fn: str, name: str, value: Tensor) -> None:
    """Refuse a target whose elements share memory, as those of an expanded tensor do."""
    axes = zip(value.shape, value.stride(), strict=True)
    if value.numel() > 0 and any(size > 1 and stride == 0 for size, stride in axes):
        raise OverlapError(
            f"{fn}: {name} must have a separate memory location for each element, got an "
            f"expanded tensor with strides {list(value.stride())}; clone it first"
        )
