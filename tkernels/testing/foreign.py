"""Ordinary Triton launches, `kernel[grid](...)`, in the emulator.

While an `execute()` block is open, the `run` methods of Triton's kernels and autotuners are
replaced. Arguments are bound and specialised by Triton's own code, through private names.
"""

import contextlib
import copy
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction, TensorWrapper, create_function_from_signature

from tkernels.runtime import compiler, mode
from tkernels.runtime.arguments import leaves
from tkernels.testing.executor import Emulator, float_bits
from tkernels.testing.launchers import CPU
from tkernels.testing.launches import ForeignLaunch, ForeignRun
from tkernels.testing.ptx.parse import UnsupportedPtx
from tkernels.testing.regions import Region, region_of

_MAX_GRID = 2**31 - 1, 65_535, 65_535  # CUDA's
_FLOATS = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}

_lock = threading.Lock()
_open_blocks = 0
_originals: dict[type, Callable[..., Any]] = {}
_compiled: dict[tuple[object, ...], CompiledKernel] = {}


@contextlib.contextmanager
def intercepted() -> Iterator[None]:
    """Send Triton's launches to the emulator.

    Blocks may end in any order: the last to end leaves Triton as the first found it.
    """
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _originals.update({JITFunction: JITFunction.run, Autotuner: Autotuner.run})
            JITFunction.run, Autotuner.run = _run_kernel, _run_autotuned
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                JITFunction.run, Autotuner.run = _originals[JITFunction], _originals[Autotuner]


def _emulator_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Emulator | None:
    """The emulator to run a launch in.

    None if this thread is in another mode, or the launch is meant for a real GPU.
    """
    launcher = mode.current().launchers.get(CPU)
    on_gpu = any(getattr(_unwrapped(x), "is_cuda", False) for x in leaves((args, *kwargs.values())))
    return launcher if isinstance(launcher, Emulator) and not on_gpu else None


def _unwrapped(x: Any) -> Any:
    return x.base if isinstance(x, TensorWrapper) else x  # which `triton.reinterpret` returns


def _run_autotuned(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
    """Nothing can be timed, so the first configuration that survives pruning is used."""
    if _emulator_for(args, kwargs) is not None and len(tuner.configs) > 1:
        alone = copy.copy(tuner)  # so that the choice is not cached for a real GPU
        alone.nargs = dict(zip(tuner.arg_names, args, strict=False))
        tuner.best_config = next(iter(alone.prune_configs(kwargs)))
        tuner, alone.configs = alone, [tuner.best_config]
    return _originals[Autotuner](tuner, *args, **kwargs)


def _run_kernel(kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if (emulator := _emulator_for(args, kwargs)) is None:
        return _originals[JITFunction](kernel, *args, grid=grid, warmup=warmup, **kwargs)
    kwargs["debug"] = kwargs.get("debug", kernel.debug) or triton.knobs.runtime.debug
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    compiled, values, types = _compile(kernel, emulator.gpu.arch, args, kwargs)
    if warmup:
        return compiled
    name, arch = kernel.__name__, emulator.gpu.arch
    sizes = _checked_grid(name, grid(values) if callable(grid) else grid)
    regions: dict[int, Region] = {}
    parameters = [
        bits
        for parameter, value in values.items()
        for bits in _parameters(f"{name}: {parameter}", types[parameter], value, regions)
    ]
    if math.prod(sizes):
        work = emulator.run_compiled(compiled, sizes, parameters, regions)
        emulator.launches.append(ForeignRun(ForeignLaunch(name, sizes, compiled), arch, *work))
    return compiled


def _compile(
    kernel: JITFunction, arch: int | str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[CompiledKernel, dict[str, Any], dict[str, Any]]:
    """The kernel as Triton would compile it, and the value and type of each parameter."""
    backend = make_backend(target := compiler.target(arch))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    values, specialisation, options = bind(*args, **kwargs)
    options, types, constants, attributes = kernel._pack_args(
        backend, kwargs, values, specialisation, options
    )
    if options.num_ctas != 1:
        raise UnsupportedPtx(f"{kernel.__name__}: clusters, with num_ctas={options.num_ctas}")
    with compiler.LANGUAGE_LOCK:
        source = ASTSource(kernel, types, constants, attributes)
        if (key := (source.hash(), arch, options.hash())) not in _compiled:
            _compiled[key] = triton.compile(source, target, vars(options))
    return _compiled[key], values, types


def _checked_grid(name: str, grid: Any) -> tuple[int, ...]:
    is_listed = isinstance(grid, Sequence) and 1 <= len(grid) <= len(_MAX_GRID)
    if not is_listed or not all(hasattr(size, "__index__") for size in grid):
        raise TypeError(f"{name}: the grid must be one to three integers, got {grid!r}")
    sizes = tuple(map(int, grid))
    if not all(0 <= size <= most for size, most in zip(sizes, _MAX_GRID, strict=False)):
        raise ValueError(f"{name}: the grid must be from 0 to {_MAX_GRID}, got {sizes}")
    if math.prod(sizes) > _MAX_GRID[0]:
        raise ValueError(f"{name}: the emulator runs fewer than 2^31 programs, got {sizes}")
    return sizes


def _parameters(name: str, kind: Any, value: Any, regions: dict[int, Region]) -> Iterator[int]:
    """The bits that the kernel is given for an argument of Triton's type `kind`."""
    if isinstance(kind, tuple):
        for n, (item_kind, item) in enumerate(zip(kind, value, strict=True)):
            yield from _parameters(f"{name}[{n}]", item_kind, item, regions)
    elif kind.startswith("*"):
        yield _region(name, _unwrapped(value), regions).pointer
    elif kind in _FLOATS:
        yield float_bits(value, _FLOATS[kind])
    elif kind[0] in "iu":
        yield int(value)
    elif kind != "constexpr":
        raise UnsupportedPtx(f"{name}, an argument of type {kind}")


def _region(name: str, x: Any, regions: dict[int, Region]) -> Region:
    """The region of a tensor argument, which may be written.

    Arguments with the same elements share a region, so that races between them are found.
    """
    if not isinstance(x, Tensor) or not x.is_cpu:
        found = f"one on {x.device}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{name} must be a CPU tensor under execute(), got {found}")
    new = region_of(x, len(regions), name.partition(": ")[2])
    for known in regions.values():
        is_alike = (known.base, known.itemsize, known.size) == (new.base, new.itemsize, new.size)
        if is_alike and np.array_equal(known.offsets, new.offsets):  # type: ignore[arg-type]
            return known
    new.unwritten = np.zeros(new.size, bool)
    regions[new.number] = new
    return new
