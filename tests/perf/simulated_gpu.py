"""The GPU's bench, on CPU tensors and a stand-in for `torch.cuda`."""

import contextlib

import torch

from perf.timing.benches import GpuBench
from tests.simulated_cuda import Cuda


class SimulatedBench(GpuBench):
    ceiling_bytes, burst_seconds, burst_calls = 2**16, 60, 4
    cpu_threads = 2

    def __init__(self):
        self.cuda = Cuda()
        self.on_gpu = True  # False while the CPU computes an expected result
        super().__init__(torch.device("cpu"), self.cuda)

    @contextlib.contextmanager
    def on_cpu(self):
        self.on_gpu = False
        try:
            with super().on_cpu():
                yield
        finally:
            self.on_gpu = True
