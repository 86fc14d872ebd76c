"""What a configuration is wanted for, and how near one such problem is to another."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from tkernels.runtime.call import Gpu
from tkernels.tuning.space import Config, Sizes, Space

Move = tuple[Hashable, Hashable]
"""The compiled form of the heuristic's configuration, and of one that takes its place."""


@dataclass(frozen=True)
class TuningProblem:
    space: Space
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes

    @functools.cached_property
    def heuristic(self) -> Config:
        return self.space.heuristic(self.gpu, self.dtype, **self.sizes)

    @functools.cached_property
    def form(self) -> Hashable:
        """What is compiled in of the heuristic's configuration."""
        return self.space.form(self.heuristic, **self.sizes)

    def move_to(self, config: Config) -> Move:
        return self.form, self.space.form(config, **self.sizes)

    @functools.cached_property
    def bucket(self) -> dict[str, int]:
        return {name: self.space.bucket(size) for name, size in self.sizes.items()}

    @property
    def ordered_sizes(self) -> list[int]:
        return [self.sizes[name] for name in self.space.sizes]

    @functools.cached_property
    def doublings(self) -> list[float]:
        return doublings(self.ordered_sizes)

    def distance(self, other: "TuningProblem") -> float:
        return distance(self.doublings, other.doublings)


def doublings(sizes: Sequence[int]) -> list[float]:
    return [math.log2(size or 1) for size in sizes]


def distance(a: Sequence[float], b: Sequence[float]) -> float:
    """How far apart two problems are: in doublings, summed over their sizes."""
    return sum(map(abs, map(operator.sub, a, b)))
