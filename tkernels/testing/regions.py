"""The tensors of one call, as the interpreter and the emulator both check them.

A pointer carries its tensor's number in its top bits, so an access is checked against the tensor
that it was derived from: landing in a gap between strides, or inside a neighbour, is a fault too.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.runtime.layout import has_no_gaps
from tkernels.runtime.plan import Operand, Plan, number_among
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


def region_of(x: Tensor, number: int, name: str) -> Region:
    """The region of `x`. It is read-only until it is given `unwritten` flags."""
    region = Region(number, f"{name} (shape {list(x.shape)})", x.data_ptr(), x.itemsize, x.numel())
    if region.size and not has_no_gaps(x.shape, x.stride()):
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(x.shape, x.stride(), strict=True):
            if stride:
                offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        region.offsets = np.unique(offsets)
        region.size = len(region.offsets)
    return region


class Tensors:
    """The arguments of one call and its buffers so far, numbered as in its plan."""

    def __init__(self, plan: Plan, args: Sequence[Any]) -> None:
        self.values, self.targets = list(args), [args[number] for number in plan.mutated]
        self._plan = plan
        self._regions: dict[int, Region] = {}

    def describe(self, x: Tensor) -> Operand:
        return Operand.of(x, number_among(self.values, x))

    def region_of(self, x: Tensor) -> Region:
        return self.region(number_among(self.values, x))

    def region(self, number: int) -> Region:
        if number not in self._regions:
            is_new = number >= len(self._plan.arguments)
            is_result = any(result.number == number for result in self._plan.results)
            role = "result" if is_result else "scratch" if is_new else "argument"
            region = region_of(self.values[number], number, f"{role} {number}")
            if is_new or number in self._plan.mutated:
                region.unwritten = np.full(region.size, is_new)
            self._regions[number] = region
        return self._regions[number]


def poisoned(tensor: Tensor) -> Tensor:
    """Fill a new buffer with NaN, or with a bit pattern that no right answer is likely to have."""
    if tensor.is_floating_point():
        return tensor.fill_(float("nan"))
    torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0x5A)
    return tensor


@contextlib.contextmanager
def restored_on_bad_index(targets: list[Tensor]) -> Iterator[None]:
    """Undo the writes to `targets` if an index is refused.

    They are CPU tensors, and on the CPU a refused call leaves its target as it was.
    """
    before = [target.detach().clone() for target in targets]
    try:
        yield
    except DeviceAssertion:
        for target, saved in zip(targets, before, strict=True):
            target.detach().copy_(saved)
        raise
