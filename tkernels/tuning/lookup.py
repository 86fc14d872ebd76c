"""The configuration look-up. It runs when a plan is made, so a cached call pays nothing for it."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.plan import Gpu, Plan
from tkernels.tuning import store
from tkernels.tuning.entry import Entry
from tkernels.tuning.space import Config, Sizes, Space, form, spell

REACH = 3
"""How far an entry serves beyond its own buckets: in doublings, summed over the sizes."""


class Choice(NamedTuple):
    """A configuration, the problem that it was chosen for, and where it came from."""

    space: Space
    dtype: torch.dtype
    sizes: dict[str, int]
    config: Config
    source: str  # "override", "cache", "table", "nearest" or "heuristic"
    entry: Entry | None = None
    passed_over: tuple[str, ...] = ()  # why other entries for these sizes were not used


def choose(plan: Plan, space: Space, dtype: torch.dtype, **sizes: int) -> Config:
    """The configuration of `space` for this problem, which is also noted in the plan."""
    if space.name in plan.overrides:
        choice = Choice(space, dtype, sizes, plan.overrides[space.name], "override")
    else:
        problem = Problem(space, plan.gpu, dtype, sizes)
        choice = problem.look_up(store.cached(plan.gpu.name), store.shipped(plan.gpu.name))
    if choice.config not in space:
        raise ValueError(f"{dict(choice.config)} is not in the search space of {space.name}")
    plan.choices.append(choice)
    return choice.config


@dataclass(frozen=True)
class Problem:
    """What a configuration is wanted for."""

    space: Space
    gpu: Gpu
    dtype: torch.dtype
    sizes: Sizes

    @functools.cached_property
    def heuristic(self) -> Config:
        return self._heuristic_at(self.sizes)

    def look_up(self, cache: Sequence[Entry], table: Sequence[Entry]) -> Choice:
        passed_over: list[str] = []
        cache, table = self._usable(cache, passed_over), self._usable(table, passed_over)
        shared = self._affordable([*table, *cache])
        found: dict[str, Iterable[Entry]] = {
            "cache": filter(self._in_bucket, cache),
            "table": filter(self._in_bucket, shared),
            "nearest": filter(lambda entry: self._distance(entry) <= REACH, shared),
        }
        choice = functools.partial(
            Choice, self.space, self.dtype, dict(self.sizes), passed_over=tuple(passed_over)
        )
        for source, entries in found.items():
            if entry := min(entries, key=self._distance, default=None):
                return choice(entry.config, source, entry)
        return choice(self.heuristic, "heuristic")

    def _usable(self, entries: Sequence[Entry], passed_over: list[str]) -> list[Entry]:
        wanted = (self.gpu.name, self.space.name, dtypes.name(self.dtype), self.sizes.keys())
        usable = []
        for entry in entries:
            if (entry.gpu, entry.space, entry.dtype, entry.sizes.keys()) != wanted:
                continue
            if (objection := entry.objection(self.space)) is None:
                usable.append(entry)
            elif self._in_bucket(entry):
                passed_over.append(f"{spell(entry.config)} ({objection})")
                if not objection.startswith("stale"):
                    store.warn_once(str(entry), f"ignoring an entry that is {objection}: {entry}")
        return usable

    def _affordable(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those that may serve other sizes than their own, and these in particular.

        An entry stays on its side of any line where the heuristic changes its form. Each departure
        from the heuristic costs compilations, so only the first few count.
        """
        moves = [(form(self._heuristic_at(each.sizes)), form(each.config)) for each in entries]
        departures = list(dict.fromkeys(move for move in moves if move[0] != move[1]))
        usual = form(self.heuristic)
        allowed = {(usual, usual), *departures[: self.space.departures]}
        pairs = zip(entries, moves, strict=True)
        return [entry for entry, move in pairs if move in allowed and move[0] == usual]

    def _heuristic_at(self, sizes: Sizes) -> Config:
        return self.space.heuristic(self.gpu, self.dtype, **sizes)

    def _in_bucket(self, entry: Entry) -> bool:
        bucket = self.space.bucket
        return all(bucket(entry.sizes[name]) == bucket(n) for name, n in self.sizes.items())

    def _distance(self, entry: Entry) -> float:
        return sum(
            abs(math.log2(max(entry.sizes[name], 1)) - math.log2(max(n, 1)))
            for name, n in self.sizes.items()
        )
