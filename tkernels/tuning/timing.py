"""Two timers: CUDA graphs for a GPU, and the wall clock for the interpreter."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from torch import cuda

from tkernels.runtime.plan import Operand, Plan
from tkernels.tuning.copies import copy_tensors
from tkernels.tuning.gpus import INTERPRETER

Run = Callable[..., Any]
Stopwatch = Callable[[], float]
"""Each call takes one sample, in microseconds for one run."""

_REPLAY_MICROSECONDS = 300  # long against the resolution of an event
_MAX_RUNS = 32


class Timer(Protocol):
    """Times runs of one call, on copies of its arguments."""

    screening_samples: int
    final_samples: int

    def stopwatch(self, run: Run) -> Stopwatch: ...


def timer_for(plan: Plan, run: Run, args: tuple[Any, ...]) -> Timer:
    return WallTimer(args) if plan.gpu == INTERPRETER else GraphTimer(plan, run, args)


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


class GraphTimer:
    """Replays a graph of several runs, so that no host time is counted.

    The runs rotate through copies of their inputs and outputs that add up to twice the L2 cache,
    as far as the number of runs allows. Each function must have run once before it is captured.
    """

    screening_samples, final_samples = 3, 15

    def __init__(self, plan: Plan, run: Run, args: tuple[Any, ...]) -> None:
        self._device = plan.device
        self._stream = cuda.Stream(plan.device)
        self._copies, self._runs = [copy_tensors(args)], 1
        # All graphs share the memory of this one, which must outlive their capture.
        self._first = self._capture(run, pool=None)
        once = max(self._replay(self._first), 1.0)

        self._runs = min(math.ceil(_REPLAY_MICROSECONDS / once), _MAX_RUNS)
        operands = [x for x in (*plan.arguments, *plan.buffers) if isinstance(x, Operand)]
        footprint = sum(operand.extent * operand.dtype.itemsize for operand in operands)
        cache = cuda.get_device_properties(plan.device).L2_cache_size
        copies = min(math.ceil(2 * cache / footprint), self._runs)
        self._copies += [copy_tensors(args) for _ in range(copies - 1)]

    def stopwatch(self, run: Run) -> Stopwatch:
        graph = self._capture(run, self._first.pool())
        return lambda: self._replay(graph) / self._runs

    def _capture(self, run: Run, pool: Any) -> cuda.CUDAGraph:
        # `torch.cuda.graph` would empty the allocator's cache each time.
        graph = cuda.CUDAGraph()
        outputs = [None] * len(self._copies)  # held, or each run would reuse the last one's memory
        with cuda.device(self._device), cuda.stream(self._stream):
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for number in range(self._runs):
                    turn = number % len(self._copies)
                    outputs[turn] = run(*self._copies[turn])
            finally:
                graph.capture_end()
        return graph

    def _replay(self, graph: cuda.CUDAGraph) -> float:
        """On the current stream, and so after the copies have been made."""
        with cuda.device(self._device):
            start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
            graph.replay()  # keeps the GPU busy while the host queues the timed replay
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
        return start.elapsed_time(end) * 1e3
