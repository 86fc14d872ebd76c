"""Timing calls: on a GPU with CUDA graphs and a cold L2 cache, in the interpreter by the clock.

Tuning and the benchmarks both time with these, so a configuration wins on the terms that it is
later judged on. Triton's `do_bench` takes all of one function's samples at once, so rivals could
not take turns, and its `do_bench_cudagraph` leaves the inputs in L2.
"""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, cuda

from tkernels.runtime.plan import Plan
from tkernels.tuning.copies import copy_tensors
from tkernels.tuning.gpus import INTERPRETER

Run = Callable[..., Any]
Stopwatch = Callable[[], float]
"""Each call takes one sample, in microseconds for one run."""

_MAX_RUNS = 32  # in one graph
_TUNING_MICROSECONDS = 300  # for a replay: long against the resolution of an event
_TUNING_BYTES = 2**28  # for the copies: the user's model needs the rest of the memory


class Timer(Protocol):
    """Times runs of one call, on copies of its arguments."""

    screening_samples: int
    final_samples: int

    def stopwatch(self, run: Run) -> Stopwatch: ...


def timer_for(plan: Plan, run: Run, args: tuple[Any, ...]) -> Timer:
    """The timer for tuning a call, of which `run` is one candidate."""
    if plan.gpu == INTERPRETER:
        return WallTimer(args)
    clock = GpuClock(plan.device, cuda)
    probe = GraphTimer(clock, args, runs=1)
    once = max(probe.stopwatch(run)(), 1.0)
    runs = min(math.ceil(_TUNING_MICROSECONDS / once), _TUNING_BYTES // max(probe.nbytes, 1))
    return probe if runs <= 1 else GraphTimer(clock, args, runs)


def is_capturing(plan: Plan) -> bool:
    """Whether the caller is building a CUDA graph, during which nothing can be timed."""
    return plan.gpu != INTERPRETER and cuda.is_current_stream_capturing()


class WallTimer:
    screening_samples, final_samples = 1, 5

    def __init__(self, args: tuple[Any, ...]) -> None:
        self._args = copy_tensors(args)

    def stopwatch(self, run: Run) -> Stopwatch:
        def sample() -> float:
            start = time.perf_counter()
            run(*self._args)
            return (time.perf_counter() - start) * 1e6

        return sample


class GpuClock:
    """Times work on one GPU between two events. `cuda` is `torch.cuda`, or a stand-in for it."""

    def __init__(self, device: torch.device, cuda: Any) -> None:
        self.device, self.cuda = device, cuda
        self.capture_stream = cuda.Stream(device)  # the default stream cannot be captured
        size = 5 * cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.empty(size, dtype=torch.int8, device=device)

    def microseconds(self, work: Callable[[], Any]) -> float:
        """The time of `work` on the current stream, once L2 is filled with something else."""
        with self.cuda.device(self.device):
            start, end = (self.cuda.Event(enable_timing=True) for _ in range(2))
            self._filler.zero_()  # also keeps the GPU busy while the host queues the work
            start.record()
            work()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) * 1e3


class GraphTimer:
    """Replays a graph of up to `runs` runs, so that no host time is counted.

    Each run has inputs and results of its own, so none finds them in L2. A function must have run
    once before it is captured.
    """

    screening_samples, final_samples = 3, 15

    def __init__(self, clock: GpuClock, args: tuple[Any, ...], runs: int) -> None:
        self._clock = clock
        self._copies = [copy_tensors(args) for _ in range(min(max(runs, 1), _MAX_RUNS))]
        self._first: Any = None  # later graphs share its memory, which lasts as long as it does
        self.nbytes = 0  # of the inputs and results of one run, as last captured

    def stopwatch(self, run: Run) -> Stopwatch:
        from torch.utils._pytree import tree_leaves  # private, so only timing depends on it

        cuda = self._clock.cuda
        with cuda.device(self._clock.device):
            graph = cuda.CUDAGraph()
            # `torch.cuda.graph` would empty the allocator's cache for each of many candidates.
            with cuda.stream(self._clock.capture_stream):
                pool = None if self._first is None else self._first.pool()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:  # the results are held, or each run would reuse the last one's memory
                    results = [run(*args) for args in self._copies]
                finally:
                    graph.capture_end()
            graph.replay()  # the first replay uploads the graph, and is not typical
        if self._first is None:
            self._first = graph
        tensors = [x for x in tree_leaves((self._copies[0], results[0])) if isinstance(x, Tensor)]
        self.nbytes = sum(x.untyped_storage().nbytes() for x in tensors)
        # A graph holds addresses, not tensors. The stopwatch keeps the copies alive through `self`.
        return lambda: self._clock.microseconds(graph.replay) / len(self._copies)
