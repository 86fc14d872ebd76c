"""Run and compile the real kernels without a GPU. Needs Triton."""
# ruff: noqa: E402

from tkernels.runtime.mode import require_triton

require_triton("tkernels.testing")

from tkernels.testing.audit import MachineCode, audit
from tkernels.testing.faults import DeviceAssertion, KernelFault, OutOfBounds
from tkernels.testing.launches import Launches, RecordedLaunch, Run
from tkernels.testing.modes import execute, interpret, record
from tkernels.testing.ptx.native import NoCompiler
from tkernels.testing.ptx.parse import UnsupportedPtx

__all__ = [
    "DeviceAssertion",
    "KernelFault",
    "Launches",
    "MachineCode",
    "NoCompiler",
    "OutOfBounds",
    "RecordedLaunch",
    "Run",
    "UnsupportedPtx",
    "audit",
    "execute",
    "interpret",
    "record",
]
