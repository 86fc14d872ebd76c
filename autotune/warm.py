"""Compiles the kernels of recorded calls into Triton's cache on disk."""

import contextlib
import queue
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from tkernels.runtime import compiler, mode
from tkernels.runtime.call import Gpu
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.worker import Failure, Worker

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
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def build(name: str, call: StoredCall, number: int) -> bool:
        worker = idle.get()
        try:
            worker.call(_compile, call, gpu, number, is_present)
        except Failure as failure:
            print(f"{name} of {call.operator} FAILED: {failure}", flush=True)
            return False
        finally:
            idle.put(worker)
        return True

    print(f"{len(kernels)} kernels for {gpu.name}", flush=True)
    with ThreadPoolExecutor(jobs) as threads, contextlib.ExitStack() as stack:
        for _ in range(jobs):
            idle.put(stack.enter_context(contextlib.closing(Worker(_TIMEOUT))))
        built = sum(threads.map(lambda each: build(*each), kernels.values()))
    print(f"{built} are in Triton's cache, after {time.monotonic() - started:.0f} s")
    return int(built < len(kernels))
