"""From a launch to a compiled kernel, for any GPU, present or not."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from tkernels.runtime import cubin, dtypes, unfused
from tkernels.runtime.arguments import Const, Multiple, Number, map_leaves
from tkernels.runtime.layout import VECTOR_BYTES
from tkernels.runtime.plan import Launch, Operand

LANGUAGE_LOCK = threading.RLock()
"""Held to compile and to interpret: the interpreter patches `triton.language` while it runs."""
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(  # so that no child starts with the language patched
        before=LANGUAGE_LOCK.acquire,
        after_in_parent=LANGUAGE_LOCK.release,
        after_in_child=LANGUAGE_LOCK.release,
    )

OPTIONS = {
    "enable_fp_fusion": False,  # the same formula gives the same bits in every kernel
    "debug": True,  # without it `tl.device_assert` compiles to nothing
    "sanitize_overflow": False,  # `debug` would also trap integer sums, which must wrap
    "num_stages": 1,  # no kernel here feeds a matrix unit, so there is nothing to pipeline
}
NVIDIA_OPTIONS = {"enable_reflect_ftz": False}  # libdevice keeps subnormals

_compiled: dict[object, CompiledKernel] = {}


def language_type(dtype: torch.dtype) -> tl.dtype:
    return tl.int1 if dtype == torch.bool else getattr(tl, dtypes.name(dtype))


def constant(leaf: Const) -> Any:
    """The value of a compile-time argument, with torch dtypes translated."""
    return language_type(leaf.value) if isinstance(leaf.value, torch.dtype) else leaf.value


def _type_name(dtype: torch.dtype) -> str:
    return language_type(dtype).name.replace("uint", "u").replace("int", "i")


def _leaf_type(leaf: Any, index_dtype: torch.dtype) -> str:
    match leaf:
        case Operand():
            return "*" + _type_name(leaf.dtype)
        case Number():
            return _type_name(leaf.dtype)
        case Const():
            return "constexpr"
    return _type_name(index_dtype)


def _paths(values: tuple[Any, ...], *prefix: int) -> Iterator[tuple[tuple[int, ...], Any]]:
    for position, value in enumerate(values):
        if isinstance(value, tuple):
            yield from _paths(value, *prefix, position)
        else:
            yield (*prefix, position), value


def source(launch: Launch) -> ASTSource:
    """The kernel with all that it is specialised on: types, constants and alignments."""
    index_dtype = launch.index_dtype
    types = map_leaves(lambda leaf: _leaf_type(leaf, index_dtype), launch.args)
    constants, attributes = {}, {}
    for path, leaf in _paths(launch.args):
        if isinstance(leaf, Const):
            constants[path] = constant(leaf)
        elif isinstance(leaf, Multiple):
            attributes[path] = [["tt.divisibility", leaf.of]]
        elif isinstance(leaf, Operand) and leaf.aligned:
            attributes[path] = [["tt.divisibility", VECTOR_BYTES]]
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    return ASTSource(launch.kernel, signature, constants, attributes)


def target(arch: int | str) -> GPUTarget:
    """90 is sm_90; a string such as "gfx942" is an AMD GPU."""
    if isinstance(arch, int):
        return GPUTarget("cuda", arch, 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def compile_launch(launch: Launch, arch: int | str, device: int | None = None) -> CompiledKernel:
    """Compile, once. A kernel is loaded onto one `device`, so each device has its own."""
    with LANGUAGE_LOCK:
        key = (launch.signature, arch, device)
        if key not in _compiled:
            _compiled[key] = _compile(launch, arch)
        return _compiled[key]


def _compile(launch: Launch, arch: int | str) -> CompiledKernel:
    options = {**OPTIONS, "num_warps": launch.num_warps}
    if not isinstance(arch, int):
        return triton.compile(source(launch), target(arch), options)
    options.update(NVIDIA_OPTIONS)
    kernel = unfused.compile(source(launch), target(arch), options)
    # ptxas will spill a few registers to fit one more program on a multiprocessor, unless it is
    # given a register limit. Only kernels that spill get one: under a limit, the others would use
    # more registers than they need.
    limit = min(255, 2048 // launch.num_warps)
    with contextlib.suppress(OSError, RuntimeError, subprocess.CalledProcessError):  # no cuobjdump
        registers, stack_bytes = cubin.resources(kernel.asm["cubin"])
        if stack_bytes > 0 and registers < limit:
            return unfused.compile(source(launch), target(arch), {**options, "maxnreg": limit})
    return kernel
