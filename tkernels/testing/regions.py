"""The tensors of one call, as the interpreter and the emulator both check them.

A pointer carries its tensor's number in its top bits, so an access is checked against the tensor
that it was derived from: landing in a gap between strides, or inside a neighbour, is a fault too.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tkernels.runtime.layout import is_dense
from tkernels.runtime.plan import Launch, Operand, Plan
from tkernels.testing.faults import DeviceAssertion, KernelFault

TAG_SHIFT = 48


@dataclass
class Region:
    number: int
    name: str
    base: int
    itemsize: int
    size: int  # distinct elements
    offsets: np.ndarray | None = None  # of each, ascending; None if there are no gaps
    unwritten: np.ndarray | None = None  # a flag for each; None if the tensor is read-only

    @property
    def pointer(self) -> int:
        return (self.number + 1) << TAG_SHIFT | self.base

    @property
    def writable(self) -> bool:
        return self.unwritten is not None

    def mark_written(self) -> None:
        if self.unwritten is not None:
            self.unwritten.fill(False)

    def require_written(self) -> None:
        if self.unwritten is not None and self.unwritten.any():
            missing = np.flatnonzero(self.unwritten)
            raise KernelFault(
                f"{len(missing)} elements of {self.name} were never written, "
                f"the first at offset {missing[0]}"
            )


Runner = Callable[[Launch, dict[int, Region]], None]
"""Runs one launch, given the regions by number."""


def run_checked(plan: Plan, args: Sequence[Any], run: Runner) -> Any:
    """Run a plan on the CPU. Its buffers start out poisoned, and its results must be written."""
    values = [*args, *map(_poisoned, plan.allocate())]
    operands = [x for x in (*plan.arguments, *plan.buffers) if isinstance(x, Operand)]
    regions = {x.number: _region(plan, x, values[x.number].data_ptr()) for x in operands}
    with _restored_on_bad_index([args[number] for number in plan.mutated]):
        for step in plan.steps:
            if isinstance(step, Launch):
                run(step, regions)
                continue
            for operand in step.reads:
                regions[operand.number].require_written()
            with torch.no_grad():
                step(values)
            for operand in step.writes:
                regions[operand.number].mark_written()
    for result in plan.results:
        regions[result.number].require_written()
    return plan.collect(values)


def _poisoned(tensor: torch.Tensor) -> torch.Tensor:
    """Fill a new buffer with NaN, or with a bit pattern that no right answer is likely to have."""
    if tensor.is_floating_point():
        return tensor.fill_(float("nan"))
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0x5A)
    return tensor


def _region(plan: Plan, operand: Operand, base: int) -> Region:
    fresh = operand.number >= len(plan.arguments)
    kind = "result" if operand in plan.results else "scratch" if fresh else "argument"
    name = f"{kind} {operand.number} (shape {list(operand.shape)})"
    region = Region(operand.number, name, base, operand.dtype.itemsize, operand.numel)
    if region.size and not is_dense(operand.shape, operand.strides):
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(operand.shape, operand.strides, strict=True):
            if stride:
                offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        region.offsets = np.unique(offsets)
        region.size = len(region.offsets)
    if fresh or operand.number in plan.mutated:
        region.unwritten = np.full(region.size, fresh)
    return region


@contextlib.contextmanager
def _restored_on_bad_index(targets: list[torch.Tensor]) -> Iterator[None]:
    """These are CPU tensors, and on the CPU a refused call leaves its target as it was."""
    before = [target.detach().clone() for target in targets]
    try:
        yield
    except DeviceAssertion:
        for target, saved in zip(targets, before, strict=True):
            target.detach().copy_(saved)
        raise
