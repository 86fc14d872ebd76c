"""The launcher of `interpret()`: Triton's interpreter, on kernels that still compile.

`TRITON_INTERPRET` stays unset. Instead `triton.language` is patched for the length of each call,
through private names of `triton.runtime.interpreter`.
"""

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITFunction

from tkernels.runtime import compiler
from tkernels.runtime.arguments import Const, Number, map_leaves
from tkernels.runtime.plan import Launch, Operand
from tkernels.testing import repairs, schedule
from tkernels.testing.faults import DeviceAssertion, KernelFault
from tkernels.testing.launchers import OnCpu
from tkernels.testing.launches import RecordedLaunch
from tkernels.testing.memory import Memory
from tkernels.testing.regions import Region

_BUILDER = stock.interpreter_builder
_MISSING = object()
# What follows the builder, pointer, mask and default of a load varies with Triton's version.
_NO_HINTS = [None] * (InterpreterBuilder.create_masked_load.__code__.co_argcount - 4)


class Interpreter(OnCpu):
    def start(self, launch: Launch, regions: dict[int, Region]) -> None:
        self.launches.append(RecordedLaunch(launch, self.gpu.arch))
        order = schedule.InOrder() if self._rng is None else schedule.Interleaved(self._rng)
        _Run(launch, Memory(regions, launch.num_warps), order).start()


class _Run:
    """One launch. It stands between the interpreter and memory."""

    def __init__(self, launch: Launch, memory: Memory, order: schedule.InOrder) -> None:
        self._launch, self._memory, self._order = launch, memory, order

    def start(self) -> None:
        compiler.source(self._launch)  # refuses the arguments that compilation would
        hooks = [
            (_BUILDER, "create_masked_load", self._load),
            (_BUILDER, "create_masked_store", self._store),
            (_BUILDER, "create_atomic_rmw", self._atomic_rmw),
            (_BUILDER, "create_atomic_cas", self._atomic_cas),
            (_BUILDER, "create_assert", self._assert),
            (_BUILDER, "create_barrier", lambda: self._memory.barrier(self._program)),
        ]
        with compiler.LANGUAGE_LOCK, _patched([*_language(), *hooks]), np.errstate(all="ignore"):
            args = map_leaves(self._argument, self._launch.args)
            _BUILDER.set_grid_dim(self._launch.programs, 1, 1)
            self._order.run(self._launch.programs, functools.partial(self._run_program, args))

    def _run_program(self, args: tuple[Any, ...], program: int) -> None:
        _BUILDER.set_grid_idx(program, 0, 0)
        try:
            with np.errstate(all="ignore"):  # the setting is per thread
                _as_python(self._launch.kernel.fn)(*args)
        except Exception as error:
            error.add_note(f"in {self._launch.name}, program {program}")
            raise

    def _argument(self, leaf: Any) -> Any:
        """The value as the compiled kernel would receive it, rounded to the signature's type."""
        if isinstance(leaf, Const):
            return compiler.constant(leaf)
        if isinstance(leaf, Operand):
            pointer = tl.pointer_type(compiler.language_type(leaf.dtype))
            address = np.array([self._memory.pointer(leaf.number)], np.uint64)
            return tl.tensor(TensorHandle(address, pointer), pointer)
        is_index = not isinstance(leaf, Number)
        dtype = compiler.language_type(self._launch.index_dtype if is_index else leaf.dtype)
        value = float(leaf) if dtype.is_floating() else int(leaf)
        return tl.tensor(TensorHandle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)

    @property
    def _program(self) -> int:
        return _BUILDER.grid_idx[0]

    def _pause(self) -> None:
        program = self._program
        self._order.pause()
        _BUILDER.set_grid_idx(program, 0, 0)

    def _load(self, ptr: Any, mask: Any, other: Any, *hints: Any) -> Any:
        if volatile := hints[-1]:
            self._pause()
        lanes = _lanes(ptr, mask)
        real = self._memory.load(self._program, ptr.data, lanes, bool(volatile))
        if other is None:  # a GPU leaves whatever was in the register
            dtype = ptr.get_element_ty()
            junk = np.nan if dtype.is_floating() and not dtype.is_bf16() else 0x5A
            other = TensorHandle(np.full(lanes.shape, junk, stock._get_np_dtype(dtype)), dtype)
        return _read(TensorHandle(real, ptr.dtype), lanes, other)

    def _store(self, ptr: Any, value: Any, mask: Any, *hints: Any) -> None:
        lanes = _lanes(ptr, mask)

        def changes(addresses: np.ndarray) -> np.ndarray:
            present = _read(TensorHandle(addresses, ptr.dtype), lanes, value).data
            bits = f"u{present.itemsize}"
            return present[lanes].view(bits) != value.data[lanes].view(bits)

        real = self._memory.store(self._program, ptr.data, lanes, changes)
        lanes_handle = TensorHandle(lanes, tl.int1)
        InterpreterBuilder.create_masked_store(
            _BUILDER, TensorHandle(real, ptr.dtype), value, lanes_handle, *hints
        )
        if changes(real).any():
            raise KernelFault("race: two lanes of one store write different values to an element")

    def _atomic_rmw(self, op: Any, ptr: Any, value: Any, mask: Any, *ordering: Any) -> Any:
        self._pause()
        real = TensorHandle(
            self._memory.atomic(self._program, ptr.data, _lanes(ptr, mask)), ptr.dtype
        )
        if op == stock._ir.ATOMIC_OP.FADD and value.data.dtype == np.float32:
            subnormal = np.abs(value.data) < np.finfo(np.float32).tiny  # the hardware flushes them
            value = TensorHandle(np.where(subnormal, value.data * 0, value.data), value.dtype)
        return InterpreterBuilder.create_atomic_rmw(_BUILDER, op, real, value, mask, *ordering)

    def _atomic_cas(self, ptr: Any, *rest: Any) -> Any:
        self._pause()
        real = self._memory.atomic(self._program, ptr.data, np.ones(ptr.data.shape, bool))
        return InterpreterBuilder.create_atomic_cas(_BUILDER, TensorHandle(real, ptr.dtype), *rest)

    def _assert(self, condition: Any, message: str) -> None:
        if not condition.data.all():
            raise DeviceAssertion(message)


def _lanes(ptr: TensorHandle, mask: TensorHandle) -> np.ndarray:
    return np.broadcast_to(mask.data, ptr.data.shape).astype(bool)


def _read(ptr: TensorHandle, lanes: np.ndarray, other: TensorHandle) -> TensorHandle:
    mask = TensorHandle(lanes, tl.int1)
    return InterpreterBuilder.create_masked_load(_BUILDER, ptr, mask, other, *_NO_HINTS)


@functools.cache
def _as_python(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The function rewritten for the interpreter, which adds names to the globals it is given."""
    copy = types.FunctionType(fn.__code__, dict(fn.__globals__), fn.__name__)
    return stock.InterpretedFunction(copy).rewrite()


@functools.cache
def _language() -> list[repairs.Patch]:
    """Everything that turns `triton.language` into the interpreter, found once and kept."""
    # `_patch_lang` patches the modules that it finds in a function's globals.
    scope = stock._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = [(owner, name, getattr(owner, name)) for owner, name, _ in scope._changes]
    scope.restore()

    def call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _as_python(function.fn)(*args, **kwargs)

    patches.append((JITFunction, "__call__", call))
    for name, member in vars(tl.tensor).items():  # x.sum() and its like
        if isinstance(member, JITFunction):
            patches.append(
                (
                    tl.tensor,
                    name,
                    functools.partialmethod(lambda x, f, *a, **k: f(x, *a, **k), member),
                )
            )
    options = dataclasses.replace(_BUILDER.options, debug=True, sanitize_overflow=False)
    return [*patches, (_BUILDER, "options", options), *repairs.patches()]


@contextlib.contextmanager
def _patched(patches: list[repairs.Patch]) -> Iterator[None]:
    originals = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in patches]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    try:
        yield
    finally:
        for owner, name, original in originals:
            if original is not _MISSING:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
