"""Compiles for NVIDIA GPUs so that the assembler fuses no multiply with an add.

From sm_100 on, LLVM packs two float32 operations into one instruction. ptxas 12.9, which Triton 3.6
ships for those GPUs, turns `mul.rn.f32x2` and the add after it into a fused multiply-add, despite
`.rn` and `--fmad=false`. It leaves scalar multiplies alone, so it is given only those.
"""

import hashlib
import re
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.cache import get_cache_manager

FIRST_PACKED_ARCH = 100
FIRST_SOUND_PTXAS = (13, 3)
"""Triton 3.8's: the earliest release that the tests show to leave packed multiplies alone."""

_PACKED_MULTIPLY = re.compile(r"\bmul(\S*)\.f32x2\s+(\S+),\s*(\S+),\s*(\S+);")
_TWO_MULTIPLIES = (
    r"{ .reg .b32 a0, a1, b0, b1; mov.b64 {a0, a1}, \3; mov.b64 {b0, b1}, \4; "
    r"mul\1.f32 a0, a0, b0; mul\1.f32 a1, a1, b1; mov.b64 \2, {a0, a1}; }"
)


def compile(source: ASTSource, target: GPUTarget, options: dict[str, Any]) -> CompiledKernel:
    """`triton.compile`, a second time with other PTX if the first could have been fused."""
    kernel = triton.compile(source, target, options)
    if target.arch < FIRST_PACKED_ARCH or _ptxas_release() >= FIRST_SOUND_PTXAS:
        return kernel
    ptx, count = _PACKED_MULTIPLY.subn(_TWO_MULTIPLIES, kernel.asm.get("ptx", ""))
    if count:
        # The path becomes part of Triton's cache key, so it must follow from the text alone.
        cache = get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest())
        path = cache.get_file("unpacked.ptx") or cache.put(ptx, "unpacked.ptx")
        kernel = triton.compile(source, target, {**options, "ir_override": path})
    if kernel.asm.get("ptx") != ptx:
        raise RuntimeError(
            f"tkernels: ptxas {triton.knobs.nvidia.ptxas_blackwell.version} would fuse multiplies "
            f"and adds in {kernel.name} for sm_{target.arch}, and Triton did not let its PTX be "
            "changed. Unset TRITON_STORE_BINARY_ONLY and TRITON_KERNEL_OVERRIDE, or use Triton 3.8"
        )
    return kernel


def _ptxas_release() -> tuple[int, ...]:
    return tuple(map(int, triton.knobs.nvidia.ptxas_blackwell.version.split(".")))
