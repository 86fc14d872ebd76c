"""Counts a scatter's atomics, which depend on its indices, by interpreting its first rows."""

import collections
from typing import Any
from unittest import mock

import torch

from tkernels.testing import interpret
from tkernels.testing.memory import Memory

from ..workload import Workload

_ROWS, _VALUES = 256, 2048  # at least so many of each: several tiles at every width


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
