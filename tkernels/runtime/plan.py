"""A plan is one call worked out in advance: the buffers to allocate and the kernels to launch.

It is made from shapes, strides and dtypes alone, so it serves every call with that signature.
Tensors and per-call numbers appear in it as *slots*: first the call's arguments, then the buffers.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

VECTOR_BYTES = 16
"""The widest load or store, and the alignment that it needs."""

NARROW_LIMIT = 2**31 - 2**24
"""Index arithmetic is 32-bit below this. The margin is for lanes that overrun the last tile."""

MAX_PROGRAMS = 2**31 - 1


class Gpu(NamedTuple):
    name: str
    arch: int | str  # 90, or "gfx942"
    multiprocessors: int


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the axes innermost first; the default is row-major."""
    strides = [0] * len(shape)
    step: Any = 1  # symbolic under torch.compile
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis] = step
        size = shape[axis]
        step = step * ((size or 1) if type(size) is int else torch.sym_max(size, 1))
    return tuple(strides)


class Result(NamedTuple):
    """A tensor that an operator returns, as its check describes it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        return dense_strides(self.shape, self.order)

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Operand:
    """All that a plan knows of a tensor. As a kernel argument it is the tensor's pointer."""

    slot: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True
    on_host: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> int:
        """Elements from the first to the last, gaps included."""
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return 0 if 0 in self.shape else last + 1

    @property
    def vector(self) -> int:
        """Elements in the widest access."""
        return VECTOR_BYTES // self.dtype.itemsize

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Operand":
        return Operand(self.slot, shape, strides, self.dtype, self.aligned, self.on_host)

    def expand(self, shape: Sequence[int]) -> "Operand":
        own = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.as_strided(tuple(shape), (*[0] * (len(shape) - self.ndim), *own))

    def unsqueeze(self, axis: int) -> "Operand":
        at = axis % (self.ndim + 1)
        return self.as_strided(
            (*self.shape[:at], 1, *self.shape[at:]), (*self.strides[:at], 0, *self.strides[at:])
        )

    def view(self, dtype: torch.dtype) -> "Operand":
        """The same bits under another dtype of equal size."""
        assert dtype.itemsize == self.dtype.itemsize
        return Operand(self.slot, self.shape, self.strides, dtype, self.aligned, self.on_host)


@dataclass(frozen=True)
class Scalar:
    """A number that may change with each call: a Python number, or a 0-d tensor on the host."""

    slot: int
    dtype: torch.dtype

    def to(self, dtype: torch.dtype) -> "Scalar":
        return Scalar(self.slot, dtype)


@dataclass(frozen=True)
class Number:
    """A number that is fixed for the plan but not compiled in. Every float needs its dtype."""

    value: float
    dtype: torch.dtype


@dataclass(frozen=True)
class Multiple:
    """An index that the compiler may take for a multiple of `of`, which lets it widen accesses."""

    value: int
    of: int

    def __post_init__(self) -> None:
        if self.value % self.of:
            raise ValueError(f"{self.value} is no multiple of {self.of}")


@dataclass(frozen=True)
class Const:
    """A value that is compiled in. Parameters annotated `tl.constexpr` need no wrapper."""

    value: Any


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(fn: Callable[[Any], Any], value: Any) -> Any:
    """Apply `fn` throughout nested tuples. Named tuples keep their class."""
    if not isinstance(value, tuple):
        return fn(value)
    items = [map_leaves(fn, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


class Parts(NamedTuple):
    """A launch's arguments, split into what its code depends on and what it does not."""

    form: tuple[Any, ...]  # ends with the index dtype
    numbers: list[float]


def _split(values: tuple[Any, ...], form: list[Any], numbers: list[float]) -> int:
    """Returns the largest index in play. This runs for each new shape, so it is kept lean."""
    reach = 0
    form.append(type(values))
    for x in values:
        kind = type(x)
        if kind is Const:
            form += type(x.value), x.value
        elif kind is int or kind is Multiple:
            index, of = (x, 0) if kind is int else (x.value, x.of)
            form += Multiple, of
            numbers.append(index)
            reach = max(reach, index)
        elif kind is Number:
            form += Number, x.dtype
            numbers.append(float(x.value) if x.dtype.is_floating_point else int(x.value))
        elif kind is Operand:
            form += Operand, x.slot, x.dtype, x.aligned
            reach = max(reach, x.extent, x.numel)
        elif isinstance(x, tuple):
            reach = max(reach, _split(x, form, numbers))
        elif kind is Scalar or x is None:
            form.append(x)
        else:
            raise TypeError(f"a kernel argument needs a type: wrap {x!r} in Number or Const")
    form.append(...)
    return reach


@dataclass(frozen=True)
class Launch:
    """One kernel on a one-dimensional grid.

    Nothing is specialised unless it says so: a plain int is a run-time index that the compiler
    knows nothing of, so changing sizes cause no new compilation.
    """

    kernel: Any
    programs: int
    args: tuple[Any, ...]
    num_warps: int

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @functools.cached_property
    def parts(self) -> Parts:
        form: list[Any] = [self.kernel.fn, self.num_warps]
        numbers: list[float] = []
        reach = _split(self.args, form, numbers)
        return Parts((*form, torch.int32 if reach < NARROW_LIMIT else torch.int64), numbers)

    @property
    def index_dtype(self) -> torch.dtype:
        """The type of every index argument, and through them of all offsets."""
        return self.parts.form[-1]


@dataclass(frozen=True)
class Call:
    """A step that torch already does at full speed: a copy, a fill or a sort."""

    fn: Callable[..., object]
    writes: tuple[Operand, ...]
    reads: tuple[Operand, ...]

    def __call__(self, slots: Sequence[Any]) -> None:
        self.fn(*[slots[operand.slot] for operand in (*self.writes, *self.reads)])


@dataclass
class Plan:
    name: str
    gpu: Gpu
    device: torch.device
    arguments: list[Any]  # an Operand, a Scalar or an option for each argument of the call
    mutated: tuple[int, ...] = ()  # the slots of arguments that kernels may write
    overrides: Mapping[str, Any] = field(default_factory=dict)  # forced configurations, by space
    choices: list[Any] = field(default_factory=list)  # the configurations that `tuning` gave
    buffers: list[Operand] = field(default_factory=list)
    results: list[Operand] = field(default_factory=list)
    steps: list[Launch | Call] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def scratch(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Operand:
        """A new, uninitialised buffer."""
        slot = len(self.arguments) + len(self.buffers)
        strides = dense_strides(shape) if strides is None else strides
        self.buffers.append(Operand(slot, tuple(shape), tuple(strides), dtype))
        return self.buffers[-1]

    def launch(self, kernel: Any, programs: int, *args: Any, num_warps: int, **named: Any) -> None:
        """Add a launch, unless there is nothing to do."""
        if programs > MAX_PROGRAMS:
            raise ValueError(
                f"{self.name}: the input must fit in 2^31 - 1 programs, got {programs}; "
                "split the batch"
            )
        if programs == 0:
            return
        rest = [named.pop(each.name, each.default) for each in kernel.params[len(args) :]]
        if named or any(value is inspect.Parameter.empty for value in rest):
            raise TypeError(f"the arguments do not fit {kernel.__name__}{kernel.signature}")
        values = zip(kernel.params, (*args, *rest), strict=True)
        wrapped = tuple([Const(value) if each.is_constexpr else value for each, value in values])
        self.steps.append(Launch(kernel, programs, wrapped, num_warps))

    def call(
        self, fn: Callable[..., object], writes: Sequence[Operand], reads: Sequence[Operand] = ()
    ) -> None:
        """Add `fn(*writes, *reads)`, on the whole tensors in those slots."""
        self.steps.append(Call(fn, tuple(writes), tuple(reads)))

    def allocate(self) -> list[torch.Tensor]:
        return [
            torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=self.device)
            for each in self.buffers
        ]

    def collect(self, slots: Sequence[Any]) -> Any:
        return as_output([slots[result.slot] for result in self.results])


def as_output(results: list[torch.Tensor]) -> Any:
    """Results as a torch operator returns them: None, one tensor or a tuple."""
    return results[0] if len(results) == 1 else tuple(results) or None
