"""A run: the ceilings, then each workload, saved as it arrives."""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from tkernels.runtime import mode

from .. import PerfError, documents
from ..results import COMPILED, OURS, Environment, Measurement, Run, Timing
from ..workload import Workload
from . import contest, environment
from .benches import Bench

if TYPE_CHECKING:
    from .isolation import IsolatedSession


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
        # `copy_` may use a GPU's copy engine, which can be slower than a kernel such as `neg`.
        "copy": max(
            rate(torch.Tensor.copy_, target, source),
            rate(lambda out, x: torch.neg(x, out=out), target, source),
        ),
        "fill": rate(lambda x: x.fill_(1), target),
    }


def failed(workload: Workload, note: str) -> Measurement:
    return Measurement(
        family=workload.family,
        name=workload.name,
        dtype=workload.dtype_name,
        size=workload.size,
        shapes="",
        bytes=0,
        ceiling=workload.ceiling,
        timings=[Timing(OURS, "failed", note)],
        calls=workload.calls,
    )


@dataclass
class Session:
    """Times workloads in this process. `compiles` says which ones `torch.compile` takes part in."""

    bench: Bench
    workloads: Sequence[Workload]
    rounds: int
    compiles: Callable[[Workload], bool]

    def describe(self, command: str, commit: str | None) -> Environment:
        return environment.describe(self.bench, command, commit)

    def ceilings(self) -> dict[str, float]:
        return ceilings(self.bench, self.rounds)

    def compile(self, key: str) -> None:
        """Call each contender that compiles, so that the caches on disk have its code.

        Inductor also times a kernel's configurations at its first call. Other processes are using
        the GPU now, so those timings mean nothing, and the winner must not be saved.
        """
        from torch._inductor import config as inductor_config
        from torch._inductor.runtime.autotune_cache import AutotuneCache

        workload = self._workload(key)
        compiled = [x for x in workload.rivals if x.name == COMPILED and self.compiles(workload)]
        with mock.patch.object(AutotuneCache, "save"), inductor_config.patch(compile_threads=1):
            for each in () if workload.stubbed else (workload.ours, *compiled):
                with each.context():
                    workload.function(each)(*each.prepare(*workload.build(self.bench.device)))
        self.bench.release()

    def _workload(self, key: str) -> Workload:
        return next(each for each in self.workloads if each.key == key)

    def measure(self, key: str) -> Measurement:
        workload = self._workload(key)
        try:
            with self.bench.memory_capped():
                found = contest.measure(workload, self.bench, self.rounds, self.compiles(workload))
        except Exception as error:  # no memory for the inputs, say
            return failed(workload, contest.reason(error))
        return replace(found, calls=workload.calls)

    def reset(self) -> bool:
        """Free the last workload's memory. False if this process can no longer use the device.

        After an illegal access or a device assertion, every CUDA call fails. After a failed graph
        capture, drawing random numbers can.
        """
        gc.collect()
        try:
            torch.rand(1, device=self.bench.device)
            self.bench.synchronize()
            self.bench.release()
        except RuntimeError:
            return False
        return True


def prepare_process(threads: int) -> None:
    if mode.current() is not mode.ORDINARY or os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise PerfError("interpreter time is not throughput: unset TRITON_INTERPRET")
    torch.set_num_threads(threads)
    # glibc maps each large allocation afresh until one such block has been freed, and reuses memory
    # from then on. Free one now, or the first workloads alone would pay for page faults.
    torch.empty(31 * 2**20, dtype=torch.uint8)


def measure_all(
    run: Run, session: "Session | IsolatedSession", path: Path, deadline: float
) -> Iterator[Measurement]:
    """Time `run.left_out`. None is started after `deadline`, on the clock of `time.monotonic`."""
    while run.left_out and time.monotonic() <= deadline:
        measurement = session.measure(run.left_out[0])
        run.measurements.append(measurement)
        del run.left_out[0]
        documents.save(path, run)
        yield measurement
        if not session.reset():
            raise PerfError(
                f"{measurement.key} left the device unusable; --resume carries on after it"
            )
