"""Finds a configuration: the user's cache, the shipped table, the nearest entry, a heuristic."""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

import torch

from tkernels.runtime import dtypes
from tkernels.runtime.call import Call, Gpu
from tkernels.runtime.plan import Plan, Tracer
from tkernels.tuning import store
from tkernels.tuning.entry import Entry
from tkernels.tuning.problem import TuningProblem, distance, doublings
from tkernels.tuning.space import UNTUNED, Config, Space, spell

RECHECK_SECONDS = 1.0
"""How soon ordinary calls notice what another process has added to the cache."""

REACH = 3
"""How far an entry serves beyond its own buckets: in doublings, summed over the sizes."""

_STALE = (
    "your tuning of {} is not used, nor perhaps that of other kernels ({}). "
    "`tkernels autotune retune` tunes those problems again"
)


class Choice(NamedTuple):
    """A configuration, the problem that it was chosen for, and where it came from."""

    space: Space
    dtype: torch.dtype
    sizes: dict[str, int]
    config: Config
    source: str  # "override", "cache", "table", "nearest" or "heuristic"
    entry: Entry | None = None
    passed_over: tuple[str, ...] = ()  # why other entries for these sizes were not used


_EXPIRED: Any = None, -math.inf
_recent: dict[tuple[Space, Gpu, torch.dtype], tuple[Callable[..., Config], float]] = {}
"""A function from sizes to their configuration, and when to look at the files again."""

refresh = _recent.clear


def configure(call: Call, space: Space, dtype: torch.dtype, *sizes: int) -> Config:
    """The configuration for a launch. `sizes` come in the order of the space's heuristic."""
    if call.overrides is not None:
        named = dict(zip(space.sizes, sizes, strict=True))
        if isinstance(call, Tracer):
            return choose(call.plan, space, dtype, **named)
        return _choice(call.gpu, call.overrides, space, dtype, named).config
    config_for, expiry = _recent.get(subject := (space, call.gpu, dtype), _EXPIRED)
    if expiry < monotonic():
        config_for = _entries(*subject, store.revision(call.gpu.name)).config_for
        _recent[subject] = config_for, monotonic() + RECHECK_SECONDS
    return config_for(*sizes)


def choose(plan: Plan, space: Space, dtype: torch.dtype, **sizes: int) -> Config:
    """`configure` for a call that is being traced: the choice and its source go in the plan."""
    plan.choices.append(choice := _choice(plan.gpu, plan.overrides, space, dtype, sizes))
    return choice.config


def _choice(
    gpu: Gpu,
    overrides: Mapping[str, Config],
    space: Space,
    dtype: torch.dtype,
    sizes: dict[str, int],
) -> Choice:
    if (forced := overrides.get(space.name, overrides.get(space.family))) is not None:
        choice = Choice(space, dtype, sizes, forced, "override")
    elif UNTUNED.keys() <= overrides.keys():
        choice = Choice(space, dtype, sizes, space.heuristic(gpu, dtype, **sizes), "heuristic")
    else:
        entries = _entries(space, gpu, dtype, store.revision(gpu.name))
        choice = entries.look_up(TuningProblem(space, gpu, dtype, sizes))
    if choice.config not in space:
        raise ValueError(f"{dict(choice.config)} is not in the search space of {space.name}")
    return choice


def served_by(table: Sequence[Entry], problem: TuningProblem) -> Choice:
    """What a user with this table and an empty cache would get."""
    return _Entries(problem.space, problem.gpu, problem.dtype, [], table).look_up(problem)


class _Placed(NamedTuple):
    entry: Entry
    problem: TuningProblem  # the one that the entry was timed on


class _Shortlist(NamedTuple):
    """The entries that may serve a bucket, and where they come from."""

    source: str
    candidates: list[_Placed]

    def nearest(self, sizes: Sequence[int]) -> Entry | None:
        """`sizes` are in the order of the space's heuristic."""
        if self.source != "nearest" and len(self.candidates) == 1:
            return self.candidates[0].entry
        point, best, least = doublings(sizes), None, math.inf
        for entry, timed in self.candidates:
            if (apart := distance(point, timed.doublings)) < least:
                best, least = entry, apart
        return best if least <= REACH or self.source != "nearest" else None


class _Entries:
    """The entries of one space, GPU and dtype, sorted out once for all the sizes to come."""

    def __init__(
        self,
        space: Space,
        gpu: Gpu,
        dtype: torch.dtype,
        cache: Sequence[Entry],
        table: Sequence[Entry],
    ) -> None:
        self._subject = space, gpu, dtype
        self._shortlists: dict[tuple[int, ...], _Shortlist] = {}  # by buckets and heuristic
        self._refused: list[tuple[_Placed, str]] = []
        usable: dict[str, list[_Placed]] = {"table": [], "cache": []}
        stale: list[tuple[_Placed, str]] = []
        wanted = (gpu.name, space.name, dtypes.name(dtype))
        for source, entries in (("table", table), ("cache", cache)):
            for entry in entries:
                if (entry.gpu, entry.space, entry.dtype) != wanted:
                    continue
                placed = _Placed(entry, TuningProblem(space, gpu, dtype, entry.sizes))
                if objection := entry.objection(space):
                    self._refused.append((placed, objection))
                    if not objection.startswith("stale"):
                        message = f"ignoring an entry that is {objection}: {entry}"
                        store.warn_once(str(entry), message)
                    elif source == "cache":
                        stale.append((placed, objection))
                else:
                    usable[source].append(placed)
        self._own = usable["cache"]
        for placed, objection in stale:
            if all(each.problem.bucket != placed.problem.bucket for each in self._own):
                store.warn_once("stale", _STALE.format(space.name, objection))
        self._shared = _affordable([*usable["table"], *usable["cache"]], space.departures)
        self._heuristic = functools.partial(space.heuristic, gpu, dtype)
        self.config_for = self._config_for if self._own or self._shared else self._heuristic

    def _config_for(self, *sizes: int) -> Config:
        """The configuration of `look_up`, in a few microseconds."""
        space, heuristic = self._subject[0], self._heuristic(*sizes)
        key = (*map(space.bucket, sizes), *heuristic.values())
        if key not in self._shortlists:
            problem = TuningProblem(*self._subject, dict(zip(space.sizes, sizes, strict=True)))
            self._shortlists[key] = self._shortlist(problem)
        entry = self._shortlists[key].nearest(sizes)
        return heuristic if entry is None else entry.config

    def look_up(self, problem: TuningProblem) -> Choice:
        asked = problem.space, problem.dtype, dict(problem.sizes)
        passed_over, shortlist = tuple(self._passed_over(problem)), self._shortlist(problem)
        if (entry := shortlist.nearest(problem.ordered_sizes)) is None:
            return Choice(*asked, problem.heuristic, "heuristic", None, passed_over)
        return Choice(*asked, entry.config, shortlist.source, entry, passed_over)

    def _shortlist(self, problem: TuningProblem) -> _Shortlist:
        shared = self._shared.get(problem.form, [])
        for source, entries in (("cache", self._own), ("table", shared)):
            if same_bucket := [each for each in entries if each.problem.bucket == problem.bucket]:
                return _Shortlist(source, same_bucket)
        # Other sizes in these buckets lie up to a doubling each nearer to an entry.
        reach = REACH + len(problem.sizes)
        return _Shortlist("nearest", [x for x in shared if x.problem.distance(problem) <= reach])

    def _passed_over(self, problem: TuningProblem) -> Iterable[str]:
        for (entry, timed), objection in self._refused:
            if timed.bucket == problem.bucket:
                yield f"{spell(entry.config)} ({objection})"


@functools.lru_cache(maxsize=256)
def _entries(space: Space, gpu: Gpu, dtype: torch.dtype, revision: Hashable) -> _Entries:
    return _Entries(space, gpu, dtype, store.cached(gpu.name), store.shipped(gpu.name))


def _affordable(entries: Sequence[_Placed], departures: int) -> dict[Hashable, list[_Placed]]:
    """The entries that may serve other sizes than their own, by the heuristic's form.

    An entry serves only sizes for which the heuristic has the same form as for the entry's own.
    Each way of departing from the heuristic costs compilations, so only the first few are used.
    """
    moves = [problem.move_to(entry.config) for entry, problem in entries]
    allowed = list(dict.fromkeys(move for move in moves if move[0] != move[1]))[:departures]
    by_form = collections.defaultdict(list)
    for placed, (usual, form) in zip(entries, moves, strict=True):
        if form == usual or (usual, form) in allowed:
            by_form[usual].append(placed)
    return by_form
