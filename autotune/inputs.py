"""Synthetic tensors to time kernels on. They are the same on every run."""

import torch
from torch import Tensor

from tkernels.inputs.boxes import random_boxes

_IMAGE = 1000.0


class Inputs:
    """On the meta device, where only plans are made, nothing is computed."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype, self._device = dtype, device
        self._random = None if device.type == "meta" else torch.Generator(device).manual_seed(0)

    def values(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uniform below 1, or below 100 for integers."""
        dtype = dtype or self.dtype
        if self._random is None:
            return torch.empty(shape, dtype=dtype, device=self._device)
        uniform = torch.rand(shape, generator=self._random, device=self._device)
        return (uniform if dtype.is_floating_point else uniform * 100).to(dtype)

    def boxes(self, *shape: int) -> Tensor:
        """Random boxes, of which most pairs do not overlap."""
        dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
        if self._random is None:
            return self.values(*shape, 4, dtype=dtype)
        return random_boxes(*shape, generator=self._random).to(dtype) * _IMAGE

    def indices(self, count: int, bound: int) -> Tensor:
        """Indices below `bound`: unsorted, and crowded towards 0 as a graph's edges are towards its
        hubs.
        """
        if self._random is None:
            return self.values(count, dtype=torch.int64)
        return (self.values(count, dtype=torch.float64).square() * bound).long()

    def offsets(self, count: int, segments: int) -> Tensor:
        """Where each segment starts once such indices are sorted, and where the last one ends."""
        if self._random is None:
            return self.values(segments + 1, dtype=torch.int64)
        starts = torch.arange(segments + 1, device=self._device)
        return torch.searchsorted(self.indices(count, segments).sort().values, starts)
