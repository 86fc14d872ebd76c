"""Reads NVIDIA binaries with the tools that Triton ships."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton


class Resources(NamedTuple):
    registers: int
    stack_bytes: int  # for each thread; spilled registers go there


def dump(cubin: bytes, tool: str, flag: str) -> str:
    with tempfile.TemporaryDirectory() as folder:  # on Windows a tool cannot read an open file
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [getattr(triton.knobs.nvidia, tool).path, flag, str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def resources(cubin: bytes) -> Resources:
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", dump(cubin, "cuobjdump", "-res-usage")))
    return Resources(int(usage["REG"]), int(usage["STACK"]))
