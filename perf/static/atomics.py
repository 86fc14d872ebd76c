"""Counts the atomics of a scatter that is too large to run whole. They depend on its indices."""

import collections
import random
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from tkernels.runtime import mode
from tkernels.runtime.plan import Launch
from tkernels.testing import interpret
from tkernels.testing.executor import Emulator
from tkernels.testing.launchers import CPU
from tkernels.testing.memory import Memory
from tkernels.testing.modes import Launching
from tkernels.testing.regions import Region
from tkernels.tuning.gpus import stand_in

from .. import tensors
from ..workload import Workload
from . import model

_ROWS, _VALUES = 256, 2048  # at least so many of each: several tiles at every width
_PROGRAMS, _GROUPS = 2048, 64  # enough programs to reach each group of slots many times


def per_update(workload: Workload) -> tuple[float, float]:
    """Atomics for each update: over all slots, and on the slot that receives the most."""
    assert workload.index is not None
    width = workload.build("meta")[0].shape[1]
    torch.manual_seed(0)
    slots, index = workload.index()[: max(_ROWS, _VALUES // width)].unique(return_inverse=True)
    src = torch.ones(len(index), width, dtype=workload.dtype)
    hits: collections.Counter[int] = collections.Counter()
    atomic = Memory.atomic

    def counted(memory: Memory, program: int, pointers: Any, mask: Any) -> Any:
        hits.update(pointers[mask].tolist())
        return atomic(memory, program, pointers, mask)

    with mock.patch.object(Memory, "atomic", counted), interpret():
        workload.run(src, index, len(slots))
    fullest = int(index.bincount().max())
    return round(hits.total() / src.numel(), 3), round(max(hits.values()) / fullest, 3)


class _Sampling(Emulator):
    """Runs a random few of each launch's programs, so its results mean nothing."""

    def programs_to_run(self, programs: int) -> Sequence[int]:
        return random.Random(0).sample(range(programs), min(programs, _PROGRAMS))

    def start(self, launch: Launch, regions: dict[int, Region]) -> None:
        for region in regions.values():
            region.mark_written()
        super().start(launch, regions)


def bytes_at_once(workload: Workload) -> int:
    """`Run.atomic_bytes` of the launches that the workload makes at its full size.

    A few programs would seldom reach the same slot twice. So neighbouring slots are merged into
    groups, in every index among the inputs, and a group counts as all the slots that it stands for.
    That keeps the order of an index, and overstates the bytes where some slots get few atomics.
    """
    inputs = workload.build("cpu")
    indices = [x for x in tensors.within(inputs) if not x.is_floating_point()]
    slots = max(int(index.max()) for index in indices) + 1
    groups = min(slots, _GROUPS)
    for index in indices:
        index.copy_(index.long() * groups // slots)
    emulator = _Sampling(stand_in(model.ARCH))
    with mode.use(Launching(CPU, emulator)):
        workload.function(workload.ours)(*inputs)
    return max(run.atomic_bytes for run in emulator.launches) * slots // groups
