"""Compiles C and loads it into this process. The compiler is found as Triton finds it."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

_HERE = Path(__file__).parent
_FLAGS = (
    "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC", "-w",
    "-ffp-contract=off", "-frounding-math", "-fno-math-errno",  # round only where the PTX does
    "-fwrapv", "-fno-strict-aliasing",
)  # fmt: skip

_addresses: dict[str, int] = {}


class NoCompiler(RuntimeError):
    """There is no working C compiler."""


def _load(source: str) -> ctypes.CDLL:
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/library.so"
        command = [compiler, *_FLAGS, f"-I{_HERE}", "-xc", "-", "-o", library, "-lm"]
        try:
            subprocess.run(command, input=source, text=True, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoCompiler(
                "running compiled kernels on the CPU needs a C compiler: install gcc or clang, "
                f"or set CC. {compiler} gave: {getattr(error, 'stderr', error)}"
            ) from error
        return ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # instruction functions call the machine


@functools.cache
def machine() -> ctypes.CDLL:
    return _load('#include "machine.c"\n#include "memory.c"')


def functions(bodies: Iterable[str]) -> dict[str, int]:
    """The addresses of instruction functions, by body. Each is compiled once, for all kernels."""
    machine()
    if new := sorted(set(bodies) - _addresses.keys()):
        definitions = [
            f"void op{k}(Warp *w, const Instruction *i, u32 lanes) {{ {body} }}"
            for k, body in enumerate(new)
        ]
        library = _load("\n".join(['#include "arithmetic.h"', *definitions]))
        for k, body in enumerate(new):
            _addresses[body] = ctypes.c_void_p.from_buffer(library[f"op{k}"]).value or 0
    return _addresses
