"""Where and on what a run is made."""

import contextlib
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata

import torch

import tkernels

from ..results import Environment
from .benches import Bench
from .commit import current as current_commit

_LIBRARIES = ("torch", "triton", "torchvision", "torch_geometric", "torch_scatter", "scipy")


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return lines.strip().partition("\n")[0] or "unknown"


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
        commit or current_commit(),
        datetime.now(UTC).isoformat(timespec="seconds"),
        command,
    )
