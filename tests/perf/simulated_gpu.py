"""What the benchmarks use of `torch.cuda`, over a clock that moves only when it is told to."""

import contextlib
import inspect
from types import SimpleNamespace

import torch

from perf.timing.benches import GpuBench

TICK = 1e-9  # so that work which the simulation never hears of still takes some time


class Cuda:
    def __init__(self):
        self.clock, self.allocated, self.peak = 0.0, 0, 0
        self.capture, self.current_stream, self.sync_mode = None, None, "default"

    def work(self, seconds):
        """A kernel."""
        if self.capture is None:
            self.clock += seconds
        else:
            self.capture.append(seconds)

    def wait(self):
        """A read of a value."""
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        assert self.capture is None, "a capture that fails this way can ruin the context"

    def get_device_properties(self, device):
        return SimpleNamespace(name="Simulated GPU", L2_cache_size=1024)

    def Stream(self):
        return object()

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at + TICK) * 1000)
        event.record = lambda: setattr(event, "at", self.clock)
        return event

    def CUDAGraph(self):
        kernels = []
        return SimpleNamespace(kernels=kernels, replay=lambda: self.work(sum(kernels)))

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current_stream = self.current_stream, stream
        try:
            yield
        finally:
            self.current_stream = before

    @contextlib.contextmanager
    def graph(self, graph, stream):
        assert stream is not None, "the default stream cannot be captured"
        self.capture = graph.kernels
        try:
            yield
        finally:
            self.capture = None

    def synchronize(self):
        self.wait()

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    def empty_cache(self):
        assert self.capture is None

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak


class _AsInTorch:
    """Refuses a call that `torch.cuda` would not take."""

    def __init__(self, cuda):
        self._cuda = cuda

    def __getattr__(self, name):
        def call(*args, **kwargs):
            inspect.signature(getattr(torch.cuda, name)).bind(*args, **kwargs)
            return getattr(self._cuda, name)(*args, **kwargs)

        return call


class SimulatedBench(GpuBench):
    ceiling_bytes, burst_seconds, burst_calls = 2**16, 60, 4
    cpu_threads = 2

    def __init__(self):
        self.cuda = Cuda()
        self.on_gpu = True  # False while the CPU computes an expected result
        super().__init__(torch.device("cpu"), _AsInTorch(self.cuda))

    @contextlib.contextmanager
    def on_cpu(self):
        self.on_gpu = False
        try:
            with super().on_cpu():
                yield
        finally:
            self.on_gpu = True
