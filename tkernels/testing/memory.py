"""Checked memory for the interpreter.

A pointer carries its tensor's slot in its top bits, so an access is checked against the tensor
that it was derived from: landing in a gap between strides, or inside a neighbour, is a fault too.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tkernels.runtime.layout import is_dense
from tkernels.runtime.plan import Operand, Plan

_TAG_SHIFT = 48
_ADDRESS = np.uint64(2**_TAG_SHIFT - 1)

# Who last wrote an element in this launch: one of these, or program << 32 | barriers passed.
_NOBODY, _ATOMIC = -1, -2


class KernelFault(RuntimeError):
    """A kernel did something that is undefined on a GPU."""


class OutOfBounds(KernelFault, IndexError):
    """A kernel reached outside a tensor."""


class DeviceAssertion(IndexError, RuntimeError):
    """A `tl.device_assert` failed: an IndexError as on the CPU, a RuntimeError as on a GPU."""


def poison(tensor: torch.Tensor) -> None:
    """Fill a new buffer with NaN, or with a bit pattern that no right answer is likely to have."""
    if tensor.is_floating_point():
        tensor.fill_(float("nan"))
    else:
        torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(0x5A)


class _Region:
    """One tensor, and what has happened to each of its elements."""

    def __init__(self, name: str, operand: Operand, base: int, writable: bool, fresh: bool) -> None:
        self.name, self.base, self.writable = name, base, writable
        self._itemsize = operand.dtype.itemsize
        self._offsets = None
        self.size = operand.numel
        if self.size and not is_dense(operand.shape, operand.strides):
            offsets = np.zeros(1, np.int64)
            for size, stride in zip(operand.shape, operand.strides, strict=True):
                if stride:
                    offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
            self._offsets = np.unique(offsets)
            self.size = len(self._offsets)
        self.unwritten = np.full(self.size if writable else 0, fresh)
        self.writer = np.full(self.size if writable else 0, _NOBODY)
        self.shared_reader = self.writer.copy()  # likewise, of loads that every warp repeats

    def locate(self, addresses: np.ndarray, action: str) -> np.ndarray:
        """The element numbers at `addresses`."""
        offsets = (addresses.astype(np.int64) - self.base) // self._itemsize
        if self._offsets is None:
            elements, inside = offsets, (offsets >= 0) & (offsets < self.size)
        else:
            elements = np.minimum(np.searchsorted(self._offsets, offsets), self.size - 1)
            inside = self._offsets[elements] == offsets
        if not inside.all():
            raise OutOfBounds(
                f"{action} out of bounds, at offset {offsets[~inside][0]} of {self.name}"
            )
        return elements


class Memory:
    """The tensors of one call. Each access method checks its lanes and returns true addresses."""

    def __init__(self, plan: Plan, slots: Sequence[Any]) -> None:
        self._regions: dict[int, _Region] = {}
        for operand in (*plan.arguments, *plan.buffers):
            if isinstance(operand, Operand):
                fresh = operand.slot >= len(plan.arguments)
                kind = "result" if operand in plan.results else "scratch" if fresh else "argument"
                self._regions[operand.slot] = _Region(
                    f"{kind} {operand.slot} (shape {list(operand.shape)})",
                    operand,
                    slots[operand.slot].data_ptr(),
                    writable=fresh or operand.slot in plan.mutated,
                    fresh=fresh,
                )
        self._barriers: dict[int, int] = {}
        self._num_warps = 1

    def pointer(self, operand: Operand) -> int:
        return (operand.slot + 1) << _TAG_SHIFT | self._regions[operand.slot].base

    def begin_launch(self, num_warps: int) -> None:
        self._num_warps = num_warps
        self._barriers.clear()
        for region in self._regions.values():
            region.writer.fill(_NOBODY)
            region.shared_reader.fill(_NOBODY)

    def barrier(self, program: int) -> None:
        self._barriers[program] = self._barriers.get(program, 0) + 1

    def mark_written(self, operand: Operand) -> None:
        self._regions[operand.slot].unwritten.fill(False)

    def require_written(self, operand: Operand) -> None:
        region = self._regions[operand.slot]
        if region.unwritten.any():
            missing = np.flatnonzero(region.unwritten)
            raise KernelFault(
                f"{len(missing)} elements of {region.name} were never written, "
                f"the first at offset {missing[0]}"
            )

    def load(self, program: int, pointers: np.ndarray, mask: Any, volatile: bool) -> np.ndarray:
        for region, elements in self._resolve(pointers, mask, "load"):
            if region.writable:
                _require_initialised(region, elements, "load")
                writer = region.writer[elements]
                settled = (writer >> 32 == program) & (writer < self._stamp(program))
                if not volatile and not ((writer == _NOBODY) | settled).all():
                    raise KernelFault(f"race: load from {region.name}, which this launch writes")
                if self._num_warps > 1 and pointers.size < 32 * self._num_warps:
                    region.shared_reader[elements] = self._stamp(program)
        return pointers & _ADDRESS

    def store(self, program: int, pointers: np.ndarray, mask: Any, changes: Any) -> np.ndarray:
        """`changes(addresses)` says which of the active lanes would alter what is there."""
        for region, elements in self._resolve(pointers, mask, "store", writes=True):
            if (region.shared_reader[elements] == self._stamp(program)).any():
                raise KernelFault(f"race: store to {region.name}, which a slower warp may yet load")
            writer = region.writer[elements]
            # Programs may store the same value twice: whichever lands last, the result is the same.
            contested = (writer != _NOBODY) & (writer >> 32 != program)
            if contested.any() and (contested & changes(pointers & _ADDRESS)).any():
                raise KernelFault(f"race: two programs write different values to {region.name}")
            region.writer[elements] = self._stamp(program)
            region.unwritten[elements] = False
        return pointers & _ADDRESS

    def atomic(self, program: int, pointers: np.ndarray, mask: Any) -> np.ndarray:
        for region, elements in self._resolve(pointers, mask, "atomic", writes=True):
            _require_initialised(region, elements, "atomic")
            writer = region.writer[elements]
            if ((writer >= 0) & (writer >> 32 != program)).any():
                raise KernelFault(f"race: atomic on {region.name}, which this launch also stores")
            region.writer[elements] = _ATOMIC
        return pointers & _ADDRESS

    def _stamp(self, program: int) -> int:
        return program << 32 | self._barriers.get(program, 0)

    def _resolve(
        self, pointers: np.ndarray, mask: Any, action: str, writes: bool = False
    ) -> list[tuple[_Region, np.ndarray]]:
        """The tensor and the elements that the active lanes reach; nothing if there are none."""
        active = pointers[mask]
        if active.size == 0:
            return []
        tags = active >> np.uint64(_TAG_SHIFT)
        region = self._regions.get(int(tags[0]) - 1)
        if region is None or (tags != tags[0]).any():
            raise OutOfBounds(f"{action} out of bounds, far from any tensor")
        elements = region.locate(active & _ADDRESS, action)
        if writes and not region.writable:
            raise KernelFault(f"{action} to {region.name}, which is an input")
        return [(region, elements)]


def _require_initialised(region: _Region, elements: np.ndarray, action: str) -> None:
    if region.unwritten[elements].any():
        raise KernelFault(f"{action} reads an element of {region.name} that was never written")
