"""Where and on what a run is made."""

import contextlib
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

import tkernels
from perf.results import Environment
from perf.timing.benches import Bench

_LIBRARIES = ("torch", "triton", "torchvision", "torch_geometric", "torch_scatter", "scipy")


def _output(*command: str) -> str:
    try:
        return subprocess.check_output(
            command, cwd=Path(__file__).parents[2], stderr=subprocess.DEVNULL, text=True, timeout=30
        ).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def _commit() -> str:
    commit = _output("git", "rev-parse", "--short", "HEAD")
    changes = _output("git", "status", "--porcelain", "--", "tkernels", "perf/*.py")
    return f"{commit}-dirty" if changes else commit or "unknown"


def _driver() -> str:
    lines = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    return lines.partition("\n")[0] or "unknown"


def describe(bench: Bench, command: str, commit: str | None = None) -> Environment:
    versions = {"python": platform.python_version(), "tkernels": tkernels.__version__}
    for library in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return Environment(
        bench.gpu,
        bench.gpu and _driver(),
        torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        torch.get_num_threads(),
        versions,
        commit or _commit(),
        datetime.now(UTC).isoformat(timespec="seconds"),
        command,
    )
