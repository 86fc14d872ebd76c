"""What a configuration is wanted for, and how near one such problem is to another."""

import functools
import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from tkernels.runtime.plan import Gpu
from tkernels.tuning.space import Config, Sizes, Space

Move = tuple[Hashable, Hashable]
"""The compiled form of the heuristic's configuration, and of one that takes its place."""


@dataclass(frozen=True)
class Problem:
    space: Space
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes

    @functools.cached_property
    def heuristic(self) -> Config:
        return self.space.heuristic(self.gpu, self.dtype, **self.sizes)

    @functools.cached_property
    def form(self) -> Hashable:
        """The heuristic's."""
        return self.space.form(self.heuristic, **self.sizes)

    def move_to(self, config: Config) -> Move:
        return self.form, self.space.form(config, **self.sizes)

    @functools.cached_property
    def bucket(self) -> dict[str, int]:
        return {name: self.space.bucket(size) for name, size in self.sizes.items()}

    @functools.cached_property
    def _doublings(self) -> list[float]:
        return [math.log2(max(size, 1)) for _, size in sorted(self.sizes.items())]

    def distance(self, other: "Problem") -> float:
        """In doublings, summed over the sizes."""
        return sum([abs(a - b) for a, b in zip(self._doublings, other._doublings, strict=True)])
