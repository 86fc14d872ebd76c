"""The lines that a bug report should start with."""

import platform
from collections.abc import Iterator

import torch

import tkernels
from tkernels.runtime import mode
from tkernels.tuning import store


def versions() -> Iterator[str]:
    yield f"tkernels {tkernels.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield f"torch {torch.__version__}"
    if mode.has_triton():
        import triton

        yield f"Triton {triton.__version__}"
    else:
        yield "Triton is not installed: only CPU tensors work"


def gpus() -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "No GPU: CPU tensors take the CPU path, which runs no kernel"
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        table = "a" if (store.TABLES / store.file_name(gpu.name)).exists() else "no"
        yield (
            f"GPU {index}: {gpu.name}, {gpu.multi_processor_count} multiprocessors, "
            f"{table} shipped table"
        )
