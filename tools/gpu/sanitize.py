"""Runs `tkernels check` under a tool of NVIDIA's compute-sanitizer: memcheck or racecheck."""

import os
import shutil
import sys
from pathlib import Path


def main(tool: str, *operators: str) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if program is None:
        sys.exit(f"compute-sanitizer is not on PATH or in {toolkit}, so nothing was checked")
    # torch's allocator hands out parts of large blocks, inside which an overrun would not show.
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    check = [sys.executable, "-m", "tkernels", "check", "--small", "--jobs", "1", *operators]
    os.execv(program, [program, "--tool", tool, "--error-exitcode", "1", *check])


if __name__ == "__main__":
    main(*sys.argv[1:])
