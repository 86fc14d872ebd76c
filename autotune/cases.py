"""A case is one problem for one search space. Cases come from the grid, or from a shapes file."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.call import Gpu
from tkernels.tuning import Choice, catalog
from tkernels.tuning.problem import TuningProblem
from tkernels.tuning.space import Sizes, spell

from .grid import GRIDS, Grid


@dataclass(frozen=True)
class Case:
    space: str
    dtype: str
    sizes: Sizes

    @classmethod
    def of(cls, choice: Choice) -> "Case":
        return cls(choice.space.name, dtypes.name(choice.dtype), choice.sizes)

    def on(self, gpu: Gpu) -> TuningProblem:
        return TuningProblem(
            catalog.spaces()[self.space], gpu, getattr(torch, self.dtype), self.sizes
        )

    def bucket(self) -> "Case":
        """Equal for cases that one entry serves."""
        coarse = catalog.spaces()[self.space].bucket
        return Case(self.space, self.dtype, {name: coarse(n) for name, n in self.sizes.items()})

    def tiny(self) -> "Case":
        """For the interpreter, in which a call of real size would be taken to hang."""
        (sizes,) = GRIDS[self.space].swept(tiny=True)
        return Case(self.space, self.dtype, sizes)

    def objection(self) -> str | None:
        """Why this version of tkernels has no such problem, or None."""
        if self.space not in GRIDS:
            return f"the space must be one of {', '.join(GRIDS)}"
        if str(getattr(torch, self.dtype, None)) != f"torch.{self.dtype}":
            return "the dtype must be the full name of one of torch's, such as float32"
        names = GRIDS[self.space].axes.keys()
        if self.sizes.keys() != names or not all(0 < n < 2**63 for n in self.sizes.values()):
            return f"the sizes must be {' and '.join(names)}, above 0"
        return None

    def __hash__(self) -> int:
        return hash((self.space, self.dtype, frozenset(self.sizes.items())))

    def __str__(self) -> str:
        return f"{self.space} {self.dtype} {spell(self.sizes)}"


def swept(tiny: bool) -> list[Case]:
    return _from_grids(Grid.swept, tiny)


def between(tiny: bool) -> list[Case]:
    return _from_grids(Grid.between, tiny)


def _from_grids(points: Callable[[Grid, bool], Sequence[Sizes]], tiny: bool) -> list[Case]:
    """The spaces take turns, float32 first, so that a sweep cut short has some of each."""
    queues = [
        [
            Case(space, dtype, sizes)
            for dtype in grid.dtypes[: 1 if tiny else None]
            for sizes in reversed(points(grid, tiny))
        ]
        for space, grid in GRIDS.items()
    ]
    return [case for turn in itertools.zip_longest(*queues) for case in turn if case]
