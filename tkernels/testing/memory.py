"""Checks each access that the interpreter makes: bounds, initialisation and races."""

from typing import Any

import numpy as np

from tkernels.testing.faults import KernelFault, OutOfBounds
from tkernels.testing.regions import TAG_SHIFT, Region

_ADDRESS = np.uint64(2**TAG_SHIFT - 1)

# Who last wrote an element in this launch: one of these, or program << 32 | barriers passed.
_NOBODY, _ATOMIC = -1, -2


class _Tracked:
    """One tensor, and what this launch has done to each of its elements."""

    def __init__(self, region: Region) -> None:
        self._region, self.name, self.writable = region, region.name, region.writable
        self.unwritten: Any = region.unwritten
        self.writer = np.full(region.size if region.writable else 0, _NOBODY)
        self.shared_reader = self.writer.copy()  # likewise, of loads that every warp repeats

    def locate(self, addresses: np.ndarray, action: str) -> np.ndarray:
        """The element numbers at `addresses`."""
        region = self._region
        offsets = (addresses.astype(np.int64) - region.base) // region.itemsize
        if region.offsets is None:
            elements, inside = offsets, (offsets >= 0) & (offsets < region.size)
        else:
            elements = np.minimum(np.searchsorted(region.offsets, offsets), region.size - 1)
            inside = region.offsets[elements] == offsets
        if not inside.all():
            raise OutOfBounds(
                f"{action} out of bounds, at offset {offsets[~inside][0]} of {self.name}"
            )
        return elements


class Memory:
    """The tensors of one launch. Each access method checks its lanes and returns true addresses."""

    def __init__(self, regions: dict[int, Region], num_warps: int) -> None:
        self._pointers = {number: region.pointer for number, region in regions.items()}
        self._regions = {number: _Tracked(region) for number, region in regions.items()}
        self._barriers: dict[int, int] = {}
        self._num_warps = num_warps

    def pointer(self, number: int) -> int:
        return self._pointers[number]

    def barrier(self, program: int) -> None:
        self._barriers[program] = self._barriers.get(program, 0) + 1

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
    ) -> list[tuple[_Tracked, np.ndarray]]:
        """The tensor and the elements that the active lanes reach; nothing if there are none."""
        active = pointers[mask]
        if active.size == 0:
            return []
        tags = active >> np.uint64(TAG_SHIFT)
        region = self._regions.get(int(tags[0]) - 1)
        if region is None or (tags != tags[0]).any():
            raise OutOfBounds(f"{action} out of bounds, far from any tensor")
        elements = region.locate(active & _ADDRESS, action)
        if writes and not region.writable:
            raise KernelFault(f"{action} to {region.name}, which is an input")
        return [(region, elements)]


def _require_initialised(region: _Tracked, elements: np.ndarray, action: str) -> None:
    if region.unwritten[elements].any():
        raise KernelFault(f"{action} reads an element of {region.name} that was never written")
