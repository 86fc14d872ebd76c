"""The configuration look-up. It runs when a plan is made, so a cached call pays nothing for it."""

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.plan import Gpu, Plan
from tkernels.tuning import store
from tkernels.tuning.entry import Entry
from tkernels.tuning.problem import Problem
from tkernels.tuning.space import Config, Space, spell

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
        shelf = _shelf(space, plan.gpu, dtype, store.revision(plan.gpu.name))
        choice = shelf.look_up(Problem(space, plan.gpu, dtype, sizes))
    if choice.config not in space:
        raise ValueError(f"{dict(choice.config)} is not in the search space of {space.name}")
    plan.choices.append(choice)
    return choice.config


def served_by(table: Sequence[Entry], problem: Problem) -> Choice:
    """What a user with this table and an empty cache would get."""
    return _Shelf(problem.space, problem.gpu, problem.dtype, [], table).look_up(problem)


class _Placed(NamedTuple):
    entry: Entry
    problem: Problem  # that it was timed on


class _Shelf:
    """The entries of one space, GPU and dtype, sorted out once for all the sizes to come."""

    def __init__(
        self,
        space: Space,
        gpu: Gpu,
        dtype: torch.dtype,
        cache: Sequence[Entry],
        table: Sequence[Entry],
    ) -> None:
        self._refused: list[tuple[_Placed, str]] = []
        usable: dict[str, list[_Placed]] = {"table": [], "cache": []}
        wanted = (gpu.name, space.name, dtypes.name(dtype))
        for source, entries in (("table", table), ("cache", cache)):
            for entry in entries:
                if (entry.gpu, entry.space, entry.dtype) != wanted:
                    continue
                placed = _Placed(entry, Problem(space, gpu, dtype, entry.sizes))
                if objection := entry.objection(space):
                    self._refused.append((placed, objection))
                else:
                    usable[source].append(placed)
        self._own = usable["cache"]
        self._shared = _affordable([*usable["table"], *usable["cache"]], space.departures)

    def look_up(self, problem: Problem) -> Choice:
        asked = problem.space, problem.dtype, dict(problem.sizes)
        passed_over = tuple(self._passed_over(problem))
        shared = self._shared.get(problem.form, []) if self._shared else []
        for source, entries in (("cache", self._own), ("table", shared), ("nearest", shared)):
            if source == "nearest":
                fitting = [each for each in entries if each.problem.distance(problem) <= REACH]
            else:
                fitting = [each for each in entries if each.problem.bucket == problem.bucket]
            if fitting:
                entry, _ = min(fitting, key=lambda each: each.problem.distance(problem))
                return Choice(*asked, entry.config, source, entry, passed_over)
        return Choice(*asked, problem.heuristic, "heuristic", None, passed_over)

    def _passed_over(self, problem: Problem) -> Iterable[str]:
        for (entry, timed), objection in self._refused:
            if timed.bucket == problem.bucket:
                if not objection.startswith("stale"):  # which every upgrade brings about
                    store.warn_once(str(entry), f"ignoring an entry that is {objection}: {entry}")
                yield f"{spell(entry.config)} ({objection})"


@functools.lru_cache(maxsize=256)
def _shelf(space: Space, gpu: Gpu, dtype: torch.dtype, revision: Hashable) -> _Shelf:
    return _Shelf(space, gpu, dtype, store.cached(gpu.name), store.shipped(gpu.name))


def _affordable(entries: Sequence[_Placed], departures: int) -> dict[Hashable, list[_Placed]]:
    """The entries that may serve other sizes than their own, by the heuristic's form.

    An entry stays on its side of any line where the heuristic changes its form. Each departure from
    the heuristic costs compilations, so only the first few count.
    """
    moves = [problem.move_to(entry.config) for entry, problem in entries]
    allowed = list(dict.fromkeys(move for move in moves if move[0] != move[1]))[:departures]
    by_form = collections.defaultdict(list)
    for placed, (usual, form) in zip(entries, moves, strict=True):
        if form == usual or (usual, form) in allowed:
            by_form[usual].append(placed)
    return by_form
