"""A run: the ceilings, then each workload, saved as it arrives."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from perf import PerfError, documents
from perf.results import OURS, Environment, Measurement, Run, Timing
from perf.timing import contest
from perf.timing.benches import Bench
from perf.workload import Workload
from tkernels.runtime import mode


def ceilings(bench: Bench, rounds: int) -> dict[str, float]:
    """Bytes read and written in a second by torch's copy and fill, far beyond any cache."""
    source = torch.rand(bench.ceiling_bytes // 4, device=bench.device)
    target = torch.empty_like(source)

    def rate(function: Callable[..., Any], *inputs: torch.Tensor) -> float:
        def call() -> None:
            function(*inputs)

        nbytes = sum(x.nbytes for x in inputs)
        call()
        timer = bench.device_timer(function, inputs, bench.burst(call, 1)[1], nbytes, graph=True)
        samples = [timer.sample() if timer else bench.burst(call, 1)[1] for _ in range(rounds)]
        return round(nbytes / statistics.median(samples))

    return {
        # A GPU's copy may go to a copy engine, which a kernel can beat.
        "copy": max(
            rate(torch.Tensor.copy_, target, source),
            rate(lambda out, x: torch.neg(x, out=out), target, source),
        ),
        "fill": rate(lambda x: x.fill_(1), target),
    }


def begin(bench: Bench, environment: Environment, rounds: int) -> Run:
    if mode.current is not mode.ORDINARY or os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise PerfError("interpreter time is not throughput: unset TRITON_INTERPRET")
    # Freeing a large block makes glibc keep smaller ones, as in any program that has run a while.
    # Until then they are mapped afresh, and early workloads would pay for the page faults.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    return Run(environment, ceilings(bench, rounds), [], [])


def measure_all(
    run: Run,
    workloads: Sequence[Workload],
    bench: Bench,
    path: Path,
    *,
    rounds: int,
    deadline: float,
    compiles: Callable[[Workload], bool],
) -> Iterator[Measurement]:
    """No workload is started after `deadline`, on the clock of `time.monotonic`."""
    run.left_out = [workload.key for workload in workloads]
    documents.save(path, run)
    for workload in workloads:
        if time.monotonic() > deadline:
            return
        try:
            with bench.memory_capped():
                measurement = contest.measure(workload, bench, rounds, compiles(workload))
            gc.collect()
            bench.release()
        except Exception as error:  # no memory for the inputs, say
            names = workload.family, workload.name, workload.dtype_name, workload.size
            failure = Timing(OURS, "failed", contest.reason(error))
            measurement = Measurement(*names, "", 0, workload.ceiling, [failure])
        run.measurements.append(measurement)
        run.left_out.remove(workload.key)
        documents.save(path, run)
        yield measurement
