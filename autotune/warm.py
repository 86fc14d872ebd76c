"""Compiles the kernels of recorded calls into Triton's cache on disk."""

import time
from collections.abc import Sequence

import torch

from tkernels.runtime import compiler, mode
from tkernels.runtime.call import Gpu
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.pool import Pool

from .shapes import Noted

_TIMEOUT = 600


def _compile(call: StoredCall, gpu: Gpu, number: int, loads: bool) -> None:
    launch = call.plan(gpu).launches[number]
    if loads:  # which has Triton build the C code that starts the kernel, and cache that too
        mode.launcher_for(torch.device("cuda", 0)).prepare(launch)
    else:
        compiler.compile_launch(launch, gpu.arch)


def warm(calls: Sequence[Noted], gpu: Gpu, is_present: bool, jobs: int) -> int:
    """Returns the exit status."""
    started = time.monotonic()
    kernels = {
        launch.signature: (launch.name, each.call, number)
        for each in calls
        for number, launch in enumerate(each.call.plan(gpu).launches)
    }
    print(f"{len(kernels)} kernels for {gpu.name}", flush=True)
    built = 0
    with Pool(jobs, _TIMEOUT) as pool:
        futures = [pool.submit(_compile, x, gpu, n, is_present) for _, x, n in kernels.values()]
        for (name, call, _), future in zip(kernels.values(), futures, strict=True):
            if failure := future.exception():
                print(f"{name} of {call.operator} FAILED: {failure}", flush=True)
            else:
                built += 1
    print(f"{built} are in Triton's cache, after {time.monotonic() - started:.0f} s")
    return int(built < len(kernels))
