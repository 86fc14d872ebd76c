"""A stand-in for `torch.cuda`, with the rules that CUDA enforces. Its clock moves when told to."""

import contextlib
import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import torch

NAME = "Simulated GPU"
_TICK = 1e-6  # milliseconds, so that work which the simulation never hears of takes some time


def _as_in(original):
    """Refuses arguments that the method of the same name in `original` would not take."""

    def decorate(method):
        @functools.wraps(method)
        def checked(self, *args, **kwargs):
            bound = (self, *args) if inspect.isclass(original) else args
            inspect.signature(getattr(original, method.__name__)).bind(*bound, **kwargs)
            return method(self, *args, **kwargs)

        return checked

    return decorate


_as_in_torch = _as_in(torch.cuda)


class Cuda:
    def __init__(self):
        self.milliseconds, self.capturing, self.graphs = 0.0, None, []
        self.allocated, self.peak = 0, 0
        self.current_stream, self.sync_mode = None, "default"

    def work(self, seconds):
        """Stands for a kernel."""
        if self.capturing is None:
            self.milliseconds += seconds * 1e3
        else:
            self.capturing.runs.append(SimpleNamespace(microseconds=lambda: seconds * 1e6))

    @_as_in_torch
    def synchronize(self):
        if self.sync_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        assert self.capturing is None, "a capture that fails this way can ruin the context"

    @_as_in_torch
    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode

    @_as_in_torch
    def get_device_properties(self, device):
        return SimpleNamespace(name=NAME, L2_cache_size=1024)

    def device(self, device):
        return contextlib.nullcontext()

    @_as_in_torch
    def Stream(self, device):
        return object()

    def stream(self, stream):
        return mock.patch.object(self, "current_stream", stream)

    def is_current_stream_capturing(self):
        return self.capturing is not None

    def CUDAGraph(self):
        self.graphs.append(_Graph(self))
        return self.graphs[-1]

    @_as_in_torch
    def Event(self, enable_timing=False):
        assert enable_timing
        return _Event(self)

    def empty_cache(self):
        assert self.capturing is None

    def reset_peak_memory_stats(self):
        self.peak = self.allocated

    def memory_allocated(self):
        return self.allocated

    def max_memory_allocated(self):
        return self.peak


class _Graph:
    """Each of its `runs` has a function `microseconds`, which is asked again at every replay."""

    def __init__(self, cuda):
        self._cuda, self.runs = cuda, []

    @_as_in(torch.cuda.CUDAGraph)
    def capture_begin(self, **options):
        assert self._cuda.current_stream is not None, "the default stream cannot be captured"
        assert self._cuda.capturing is None
        self._cuda.capturing = self

    def capture_end(self):
        self._cuda.capturing = None

    def pool(self):
        return (0, id(self))

    def replay(self):
        assert self._cuda.capturing is None
        self._cuda.milliseconds += sum(run.microseconds() for run in self.runs) / 1000


class _Event:
    def __init__(self, cuda):
        self._cuda, self._reached = cuda, False

    def record(self):
        self.time = self._cuda.milliseconds

    def synchronize(self):
        self._cuda.synchronize()
        self._reached = True

    def elapsed_time(self, end):
        assert end._reached, "the event has not happened yet"
        return max(end.time - self.time, _TICK)
