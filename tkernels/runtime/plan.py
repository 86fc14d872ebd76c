"""A plan is the trace of one call: the buffers that it allocates, and the kernels that it launches.

The general path to a GPU makes none. Plans serve `record`, `explain`, the tuner and the making of
templates. A plan holds no tensor, and knows each by its *number*: first come the call's arguments,
then the buffers.
"""

import functools
import math
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import layout
from tkernels.runtime.arguments import Const, Multiple, Number, const, leaves
from tkernels.runtime.call import MAX_PROGRAMS, Call, Gpu

_signatures: dict[Hashable, Hashable] = {}  # of every launch traced so far, by cache key


@dataclass(frozen=True)
class Operand:
    """All that a plan knows of a tensor."""

    number: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def of(cls, x: Tensor, number: int = 0) -> "Operand":
        aligned = x.data_ptr() % layout.VECTOR_BYTES == 0
        return cls(number, tuple(x.shape), x.stride(), x.dtype, aligned)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        return layout.extent(self.shape, self.strides)


def _described(value: Any, describe: Callable[[Tensor], Operand]) -> Any:
    """A kernel's argument, as a `Launch` holds it."""
    if isinstance(value, tuple):
        items = [_described(item, describe) for item in value]
        if type(value) is layout.Indices:
            return layout.Strided(replace(items[0], aligned=False), *items[1:])
        return tuple.__new__(type(value), items)
    if type(value) is float:
        raise TypeError(f"a kernel argument needs a type: wrap {value!r} in number_of")
    if isinstance(value, Tensor):
        return describe(value)
    is_ready = type(value) is int or isinstance(value, Const | Multiple | Number)
    return value if is_ready else const(value)


@dataclass(frozen=True)
class Launch:
    """A kernel on a one-dimensional grid. The leaves of `args` are Operands, Consts and numbers."""

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    num_warps: int
    index_dtype: torch.dtype  # of every index argument, and through them of all offsets

    @classmethod
    def of(
        cls, kernel: Any, programs: int, warps: int, args: tuple[Any, ...],
        constants: tuple[Any, ...], wide: bool, describe: Callable[[Tensor], Operand] = Operand.of,
    ) -> "Launch":  # fmt: skip
        fixed = [x if isinstance(x, Const) else const(x) for x in constants]
        index_dtype = torch.int64 if wide else torch.int32
        return cls(kernel, programs, (*_described(args, describe), *fixed), warps, index_dtype)

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @functools.cached_property
    def signature(self) -> Hashable:
        """Everything that the compiled code depends on."""

        def kind(x: Any) -> Any:
            if isinstance(x, tuple):
                return type(x), *map(kind, x)
            return (
                (x.dtype, x.aligned) if type(x) is Operand else x if type(x) is Const else type(x)
            )

        return self.kernel.fn, self.num_warps, self.index_dtype, kind(self.args)


@dataclass(frozen=True)
class TorchStep:
    fn: Callable[..., object]
    writes: tuple[Operand, ...]
    reads: tuple[Operand, ...]


@dataclass
class Plan:
    name: str
    gpu: Gpu
    device: torch.device
    arguments: list[Any]  # the call's, with an Operand for each tensor
    mutated: tuple[int, ...] = ()  # the numbers of those that kernels may write
    overrides: Mapping[str, Any] = field(default_factory=dict)  # forced configurations, by space
    choices: list[Any] = field(default_factory=list)  # the configurations that `tuning` gave
    buffers: list[Operand] = field(default_factory=list)
    results: list[Operand] = field(default_factory=list)
    steps: list[Launch | TorchStep] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def collect(self, values: Sequence[Any]) -> Any:
        return as_output([values[result.number] for result in self.results])

    def zeros(self) -> Any:
        """What stands for the results where nothing runs."""
        empty = functools.partial(torch.empty_strided, device=self.device)
        return as_output([empty(x.shape, x.strides, dtype=x.dtype).zero_() for x in self.results])


def as_output(results: list[Tensor]) -> Any:
    """Results as a torch operator returns them: None, one tensor or a tuple."""
    return results[0] if len(results) == 1 else tuple(results) or None


class Tracer(Call):
    """A call that writes a plan, and runs nothing. Its buffers are meta tensors."""

    def __init__(self, plan: Plan, args: Sequence[Any]) -> None:
        self.plan, self._tensors = plan, (tensors := list(args))

        # Not a method: that would make a cycle, and keep `args` until the collector runs.
        def allocate(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
            x = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            plan.buffers.append(Operand.of(x, len(tensors)))
            tensors.append(x)
            return x

        launcher = types.SimpleNamespace(gpu=plan.gpu, overrides=plan.overrides, allocate=allocate)
        super().__init__(plan.name, launcher, 0)

    def _describe(self, x: Tensor) -> Operand:
        return Operand.of(x, number_among(self._tensors, x))

    def launch(
        self, kernel: Any, programs: int, warps: int, args: tuple[Any, ...], *constants: Hashable
    ) -> None:
        if not 0 < programs <= MAX_PROGRAMS:
            return self._require_empty(programs)
        launch = Launch.of(kernel, programs, warps, args, constants, self.wide, self._describe)
        key = (kernel.fn, warps, self.wide, constants, *self.key)
        if _signatures.setdefault(key, launch.signature) != launch.signature:
            raise AssertionError(f"{launch.name}: one cache key stands for two kernels: {key}")
        for x in leaves(launch.args):
            if isinstance(x, Multiple) and x % x.of:
                raise AssertionError(f"{launch.name}: {x} is no multiple of {x.of}")
            is_index = type(x) is int or isinstance(x, Multiple)
            reach = max(x.extent, x.numel) if type(x) is Operand else x if is_index else 0
            if reach >= 2**31 and not self.wide:
                raise AssertionError(f"{launch.name}: {x} needs 64-bit indices")
        self.plan.steps.append(launch)

    def torch_step(
        self, fn: Callable[..., object], writes: Sequence[Tensor], reads: Sequence[Tensor] = ()
    ) -> None:
        operands = (tuple(map(self._describe, tensors)) for tensors in (writes, reads))
        self.plan.steps.append(TorchStep(fn, *operands))


def number_among(values: Sequence[Any], x: Tensor) -> int:
    """Where `x` is among a call's arguments and buffers, or the same elements as another dtype."""
    tensors = [(n, known) for n, known in enumerate(values) if isinstance(known, Tensor)]
    same = [n for n, known in tensors if known is x]
    return (same or [n for n, known in tensors if _place(known) == _place(x)])[0]


def _place(x: Tensor) -> tuple[object, ...]:
    return x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.itemsize
