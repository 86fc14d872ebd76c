"""Run and compile the real kernels without a GPU. Needs Triton."""

from tkernels.runtime.mode import require_triton

require_triton("tkernels.testing")

from tkernels.testing.audit import MachineCode, audit  # noqa: E402
from tkernels.testing.memory import DeviceAssertion, KernelFault, OutOfBounds  # noqa: E402
from tkernels.testing.modes import Launches, RecordedLaunch, interpret, record  # noqa: E402

__all__ = [
    "DeviceAssertion",
    "KernelFault",
    "Launches",
    "MachineCode",
    "OutOfBounds",
    "RecordedLaunch",
    "audit",
    "interpret",
    "record",
]
