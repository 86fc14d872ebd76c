"""A GPU for machines without one. Only the device and the clock are replaced.

Kernels run in the interpreter, and time passes by a rule that the test gives, so the code that
captures graphs, checks outputs and picks winners is that of a real GPU. No time here is measured.
"""

import contextlib
import os
import signal
import threading
import types
from unittest import mock

import torch

from tests.simulated_cuda import NAME, Cuda
from tkernels.runtime import mode
from tkernels.runtime.call import Gpu
from tkernels.tuning import timing
from tkernels.tuning.space import spell

FAVOURITE = {"COLS": 2048, "num_warps": 8}  # of elementwise_flat, and not its heuristic


def favouring(config):
    """Microseconds for a run."""
    return 5.0 if config == FAVOURITE else 10.0


class Simulated(mode.Mode):
    """Takes CPU tensors. `faults` says, by spelled configuration, how a candidate goes wrong."""

    is_shared = True

    def __init__(self, name, microseconds, faults):
        self.cuda, self.ran = Cuda(), []
        self._gpu, self._microseconds, self._faults = Gpu(name, 90, 132), microseconds, faults

    def stand_in(self, device):
        return mode.Target(self._gpu, self._load) if device.type == "cpu" else None

    def run(self, plan, args):
        return self._load(plan)(*args)

    def _load(self, plan):
        from tkernels.testing.interpreter import Interpreter

        assert self.cuda.capturing not in self.cuda.graphs, "loading a kernel ends a capture"
        config = plan.choices[-1].config if plan.choices else {}
        fault = self._faults.get(spell(config))
        if fault == "does not load":
            raise RuntimeError("out of resources\nReduce the block sizes.")

        def run(*args):
            if self.cuda.capturing in self.cuda.graphs:
                buffers = [
                    torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in plan.buffers
                ]
                values = [*args, *buffers]
                self.cuda.capturing.runs.append(
                    types.SimpleNamespace(
                        microseconds=lambda: self._microseconds(config),
                        pointers=[x.data_ptr() for x in values if isinstance(x, torch.Tensor)],
                    )
                )
                return plan.collect(values)
            self.ran.append(config)
            _misbehave(fault)
            output = Interpreter(self._gpu).replay(plan)(*args)
            if fault == "wrong":
                (args[plan.mutated[0]] if plan.mutated else output).view(-1)[-1] += 1
            return output

        return run


def _misbehave(fault):
    if fault == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "hangs":
        threading.Event().wait()
    elif fault == "runs out of memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    elif callable(fault):
        fault()


@contextlib.contextmanager
def simulated(name=NAME, microseconds=favouring, faults=None):
    gpu = Simulated(name, microseconds, faults or {})
    with mock.patch.object(timing, "cuda", gpu.cuda), mode.use(gpu):
        yield gpu
