"""The two places where a call is timed: the CPU, and a GPU."""

import contextlib
import functools
import math
import os
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from tkernels.tuning.timing import GpuClock, GraphTimer

from ..workload import Inputs

Call = Callable[[], Any]


class DeviceTimer(NamedTuple):
    method: str
    sample: Callable[[], float]


class Bench:
    """The CPU, where wall time is all there is."""

    device = torch.device("cpu")
    ceiling_bytes = 2**28
    burst_seconds, burst_calls = 0.002, 5000  # short, so that few bursts are interrupted

    @property
    def gpu(self) -> str | None:
        return None

    def synchronize(self) -> None:
        """Wait for the device."""

    def release(self) -> None:
        """Give back cached memory."""

    @contextlib.contextmanager
    def memory_capped(self) -> Iterator[None]:
        """A contender that wants over half the machine's memory fails, and the run goes on."""
        if sys.platform != "linux":
            yield
            return
        import resource

        before = resource.getrlimit(resource.RLIMIT_DATA)
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        if before[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (half, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)

    @contextlib.contextmanager
    def on_cpu(self) -> Iterator[None]:
        """The context in which the CPU computes an expected result."""
        yield

    def burst(self, call: Call, count: int) -> tuple[float, float]:
        """Host and wall time for each of `count` calls made back to back."""
        self.synchronize()
        host = timeit.timeit(call, number=count)
        queued = time.perf_counter()
        self.synchronize()
        return host / count, (host + time.perf_counter() - queued) / count

    def calls_in_burst(self, seconds: float) -> int:
        return min(math.ceil(self.burst_seconds / seconds), self.burst_calls)

    def peak_bytes(self, call: Call) -> int:
        """The most that torch holds at once for a call, its results included."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            call()
        events = profile.kineto_results.events() if profile.kineto_results else []
        changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
        return max(accumulate((change for _, change in changes), initial=0))

    def device_timer(
        self, function: Callable[..., Any], inputs: Inputs, seconds: float, nbytes: int, graph: bool
    ) -> DeviceTimer | None:
        """For a call that takes about `seconds` and moves `nbytes`. `graph` allows a capture."""
        return None


class GpuBench(Bench):
    """A GPU, reached only through `cuda`, which is `torch.cuda`."""

    ceiling_bytes = 2**30
    burst_seconds, burst_calls = 0.005, 200  # more calls could fill the launch queue
    graph_bytes = 2**32  # for the copies of one contender's inputs and results
    cpu_threads = 16  # at most: a container may see many more cores than it may use

    def __init__(self, device: torch.device, cuda: Any = torch.cuda) -> None:
        self.device, self._cuda = device, cuda
        self._clock = GpuClock(device, cuda)

    @property
    def gpu(self) -> str:
        return self._cuda.get_device_properties(self.device).name

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def release(self) -> None:
        self._cuda.empty_cache()

    @contextlib.contextmanager
    def memory_capped(self) -> Iterator[None]:
        yield  # running out of a GPU's memory is an ordinary error

    @contextlib.contextmanager
    def on_cpu(self) -> Iterator[None]:
        """The GPU is idle meanwhile, so the CPU gets more threads than contenders are given."""
        before = torch.get_num_threads()
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(min(cores, self.cpu_threads))
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def peak_bytes(self, call: Call) -> int:
        self._cuda.reset_peak_memory_stats()
        before = self._cuda.memory_allocated()
        call()
        return self._cuda.max_memory_allocated() - before

    def device_timer(
        self, function: Callable[..., Any], inputs: Inputs, seconds: float, nbytes: int, graph: bool
    ) -> DeviceTimer:
        call = functools.partial(function, *inputs)
        if graph and not self._waits_for_gpu(call):
            runs = min(self.calls_in_burst(seconds), self.graph_bytes // nbytes)
            try:
                self._prepare_capture(call)
                stopwatch = GraphTimer(self._clock, inputs, runs).stopwatch(function)
                return DeviceTimer("graph", lambda: stopwatch() / 1e6)
            except RuntimeError:  # it does something else that a graph cannot hold
                self.synchronize()
        return DeviceTimer("events", lambda: self._clock.microseconds(call) / 1e6)

    def _waits_for_gpu(self, call: Call) -> bool:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            self._cuda.set_sync_debug_mode("error")
            try:
                call()
            except RuntimeError:
                return True
            finally:
                self._cuda.set_sync_debug_mode("default")
        return False

    def _prepare_capture(self, call: Call) -> None:
        """Warm up on the capture's stream and free memory now, since a capture allows neither."""
        self.synchronize()
        with self._cuda.stream(self._clock.capture_stream):
            call()
        self.synchronize()
        self.release()
