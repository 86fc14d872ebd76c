"""Compiles the kernels of a check on every core first. They land in Triton's cache on disk."""

import contextlib
from collections.abc import Sequence

import torch

from tkernels.testing import record
from tkernels.testing.check.cases import CASES, Case
from tkernels.testing.check.report import trials_of
from tkernels.testing.check.verdict import differentiable_inputs, outputs, seeded_inputs
from tkernels.tuning.pool import compile_in_parallel, spare_cores

_TIMEOUT = 60
_BYTES_EACH = 2**31  # GPU memory allowed for each process; its CUDA context takes a quarter


def _compile(number: int, n: int, dtype: torch.dtype, device: torch.device) -> None:
    """On a GPU the kernels also run, since Triton builds a kernel's launcher as it loads it."""
    torch.set_num_threads(1)
    case = CASES[number]
    inputs = tuple(x.to(device) for x in seeded_inputs(case, n, dtype))
    with record() if device.type == "cpu" else contextlib.nullcontext():
        outputs(case.run, differentiable_inputs(case, inputs))


def compile_ahead(
    cases: Sequence[Case], device: torch.device, *, large: bool, full: bool, jobs: int | None
) -> None:
    """Failures are ignored here: the check itself will meet them again, and report them."""
    trials = [
        (CASES.index(x), *trial, device) for x in cases for trial in trials_of(x, large, full)
    ]
    jobs = jobs or _affordable_jobs(device)
    if summary := compile_in_parallel(_compile, trials, "calls", jobs=jobs, timeout=_TIMEOUT):
        print(summary, end="\n\n")


def _affordable_jobs(device: torch.device) -> int:
    if device.type == "cpu":
        return spare_cores()
    return min(spare_cores(), torch.cuda.mem_get_info(device)[0] // _BYTES_EACH)
