"""Argument checks. Each message names the function, the argument, what was wanted and what came."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tkernels.runtime import dtypes

AXIS_LIMIT = 2**31 - 1
_REALS = (numbers.Real, torch.SymFloat, torch.SymInt)

Arguments = tuple[Any, ...]
"""An operator's arguments, in the order of its schema."""


class Result(NamedTuple):
    """A tensor that an operator returns, as its check describes it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None = None  # the axes, innermost first; None for row-major

    def empty(self) -> Tensor:
        order = range(len(self.shape)) if self.order is None else self.order[::-1]
        return torch.empty_permuted(self.shape, [*order], dtype=self.dtype, device=self.device)


class OverlapError(ValueError, RuntimeError):
    """A written tensor overlaps itself or an input. Also a RuntimeError, which torch raises."""


class GradientError(ValueError, RuntimeError):
    """A call cannot be differentiated. Also a RuntimeError, which torch raises."""


def tensor(fn: str, name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{fn}: {name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{fn}: {name} must be a dense tensor, got {kind}")
    if value.dtype not in allowed:
        dtype(fn, name, value.dtype, allowed)


def dtype(fn: str, name: str, value: object, allowed: Collection[torch.dtype]) -> None:
    if value not in allowed:
        wanted = ", ".join(dtypes.name(each) for each in allowed)
        raise TypeError(f"{fn}: {name} must have one of the dtypes {wanted}, got {value}")


def option(fn: str, name: str, value: object, allowed: Collection[object]) -> None:
    if value not in tuple(allowed):
        wanted = ", ".join(repr(each) for each in allowed)
        raise ValueError(f"{fn}: {name} must be one of {wanted}, got {value!r}")


def is_traced_numpy_scalar(value: Any) -> bool:
    """`torch.compile` shows NumPy's scalars as arrays."""
    return is_dynamo_compiling() and isinstance(value, np.ndarray) and value.ndim == 0


def traced_number(fn: str, name: str, value: Any) -> Any:
    """The value of a NumPy scalar under `torch.compile`, which knows it only for 64-bit types.

    For the others this raises, which makes `torch.compile` break the graph there.
    """
    if torch.as_tensor(value).dtype not in (torch.float64, torch.int64):
        raise TypeError(f"{fn}: under torch.compile, a NumPy scalar as {name} must have 64 bits")
    return value.item()


def real(fn: str, name: str, value: Any) -> float:
    """`value` as a Python float. A tensor must be on the CPU, where it is read without a wait."""
    if type(value) is float:
        return value
    if type(value) is not int and not isinstance(value, _REALS):
        if is_traced_numpy_scalar(value):
            return float(traced_number(fn, name, value))
        if isinstance(value, Tensor):
            return _held_number(fn, name, value)
        raise TypeError(f"{fn}: {name} must be a real number, got {type(value).__name__}")
    return float(value)


def _held_number(fn: str, name: str, value: Tensor) -> float:
    if not is_host_scalar(value) or value.is_complex():
        raise TypeError(
            f"{fn}: {name} must be a real number or a real 0-d CPU tensor, got a "
            f"{dtypes.name(value.dtype)} tensor of shape {list(value.shape)} on {value.device}"
        )
    return float(value.item())


def threshold(fn: str, name: str, value: Any) -> float:
    if type(value) is float and value == value:
        return value
    number = real(fn, name, value)
    if not is_traced_numpy_scalar(value) and number != number:
        raise ValueError(f"{fn}: {name} must be a number, got NaN")
    return number


def min_rank(fn: str, name: str, value: Tensor, rank: int, expected: str) -> None:
    if value.dim() < rank:
        raise ValueError(f"{fn}: {name} must have shape {expected}, got {list(value.shape)}")


def rank(fn: str, name: str, value: Tensor, wanted: int, expected: str) -> None:
    if value.dim() != wanted:
        raise ValueError(f"{fn}: {name} must have shape {expected}, got {list(value.shape)}")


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
    return value.ndim == 0 and value.is_cpu


def same_device(fn: str, names: Sequence[str], *tensors: Tensor | None) -> torch.device:
    """The device of the first tensor, which the others must share unless they are None."""
    device = tensors[0].device  # type: ignore[union-attr]
    for other in tensors[1:]:
        if other is not None and other.device != device:
            name = next(name for name, x in zip(names, tensors, strict=True) if x is other)
            raise ValueError(
                f"{fn}: {name} must be on {device} like {names[0]}, got {other.device}"
            )
    return device


def broadcast(fn: str, what: str, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The shape that `a` and `b` broadcast to."""
    if not b:
        return tuple(a)
    shape, shorter = ([*a], b) if len(a) >= len(b) else ([*b], a)
    for axis, size in enumerate(shorter, len(shape) - len(shorter)):
        if shape[axis] == 1:
            shape[axis] = size
        elif size != 1 and size != shape[axis]:
            raise ValueError(f"{fn}: {what} must broadcast, got {list(a)} and {list(b)}")
    return tuple(shape)


def writable(fn: str, name: str, value: Tensor) -> None:
    """Refuse a target whose elements share memory, as those of an expanded tensor do."""
    axes = zip(value.shape, value.stride(), strict=True)
    if value.numel() > 0 and any(size > 1 and stride == 0 for size, stride in axes):
        raise OverlapError(
            f"{fn}: {name} must have a separate memory location for each element, got an "
            f"expanded tensor with strides {list(value.stride())}; clone it first"
        )
