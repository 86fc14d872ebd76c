"""Whether one run is slower than another by more than their noise.

There are two kinds of noise. Samples differ within a run, so a change must pass a rank test, and
the two runs' interquartile ranges must not overlap. A whole machine also drifts between runs, so a
change must show against the rivals too: their code is the same, and they ran in the same rounds.

`python -m tests.perf.recorded` times the same code twice, and once more with a planted slowdown.
The tests hold these rules to the committed timings of those runs.
"""

import math
import operator
import statistics
from collections.abc import Iterator
from typing import Literal, NamedTuple

from scipy.stats import mannwhitneyu

from . import PerfError
from .results import OURS, Clock, Measurement, Run

FALSE_ALARMS = 0.05
"""The chance that sampling noise alone fails a comparison, over all its workloads."""

_INTERRUPTED = 1.5
"""A sample this many times its contender's lower quartile lost the processor to something else."""

_CLOCKS: tuple[Clock, ...] = ("device", "wall")

Outcome = Literal["same", "faster", "slower", "too noisy", "drift", "broken", "not compared"]


class Change(NamedTuple):
    key: str
    outcome: Outcome
    clock: Clock | None = None
    old_seconds: float | None = None  # both are medians of the rounds that nothing interrupted
    new_seconds: float | None = None
    against_rivals: float | None = None

    @property
    def ratio(self) -> float | None:
        """The new time over the old."""
        return self.old_seconds and self.new_seconds and self.new_seconds / self.old_seconds

    @property
    def is_regression(self) -> bool:
        return self.outcome in ("slower", "broken")

    @property
    def is_undecided(self) -> bool:
        return self.outcome in ("too noisy", "drift")


def usual_threshold(run: Run) -> float:
    return 0.05 if run.environment.gpu else 0.1


def _error(*series: list[float]) -> float:
    """Twice the relative standard error of a ratio of two medians.

    For n normal samples, a median's standard error is 0.93 interquartile ranges over sqrt(n).
    """
    if min(map(len, series)) < 2:
        return math.inf
    quartiles = [statistics.quantiles(samples, method="inclusive") for samples in series]
    spreads = [(high - low) / middle for low, middle, high in quartiles]
    return 2 * 0.93 * math.hypot(*(x / len(s) ** 0.5 for x, s in zip(spreads, series, strict=True)))


def _ratio(old: list[float], new: list[float]) -> float:
    return statistics.median(new) / statistics.median(old)


def _calm_rounds(
    measurement: Measurement, rivals: list[str], clock: Clock
) -> tuple[list[float], list[float]]:
    """Our time in each round that nothing interrupted, and that time over the rivals'."""
    series = [measurement.timing(name).samples(clock) for name in (OURS, *rivals)]
    bounds = [_INTERRUPTED * sorted(samples)[len(samples) // 4] for samples in series]
    rounds = list(zip(*series, strict=False))
    calm = [each for each in rounds if all(map(operator.le, each, bounds))]
    if 2 * len(calm) < len(rounds):  # keeping only a lucky few would hide how noisy the run was
        calm = rounds
    return (
        [ours for ours, *_ in calm],
        [ours / statistics.geometric_mean(theirs or [1]) for ours, *theirs in calm],
    )


def _is_clearly_above(high: list[float], low: list[float], alpha: float) -> bool:
    if min(len(high), len(low)) < 2:
        return False
    parted = statistics.quantiles(high)[0] > statistics.quantiles(low)[2]
    return parted and mannwhitneyu(high, low, alternative="greater").pvalue <= alpha


def _change(
    old: Measurement, new: Measurement, clock: Clock, threshold: float, alpha: float
) -> Change:
    rivals = [
        rival.name
        for rival in old.rivals
        if rival.samples(clock) and new.timing(rival.name).samples(clock)
    ]
    old_times, before = _calm_rounds(old, rivals, clock)
    new_times, after = _calm_rounds(new, rivals, clock)
    ratio, relative = _ratio(old_times, new_times), _ratio(before, after)
    bar = 1 + threshold
    outcome: Outcome
    if 1 / bar <= ratio <= bar:
        is_sharp = min(_error(old_times, new_times), _error(before, after)) <= threshold
        outcome = "same" if is_sharp else "too noisy"
    elif (relative if ratio > 1 else 1 / relative) <= bar:
        outcome = "drift"
    elif not _is_clearly_above(*((after, before) if ratio > 1 else (before, after)), alpha):
        outcome = "too noisy"
    else:
        outcome = "slower" if ratio > 1 else "faster"
    medians = statistics.median(old_times), statistics.median(new_times)
    return Change(new.key, outcome, clock, *medians, against_rivals=relative if rivals else None)


def compare(old: Run, new: Run, threshold: float) -> Iterator[Change]:
    """`threshold` is the smallest relative change that matters."""
    first, second = (
        f"{each.hardware}, with host {each.cpu}" if each.gpu else each.hardware
        for each in (old.environment, new.environment)
    )
    if first != second:
        raise PerfError(f"the runs are from different hardware: {first}; and {second}")
    olds, news = ({each.key: each for each in run.measurements} for run in (old, new))
    if not (common := olds.keys() & news.keys()):
        raise PerfError("the runs have no workload in common")
    alpha = alpha_for(len(common), new)
    for key in olds | news:
        yield from between(olds.get(key), news.get(key), key, threshold, alpha)


def alpha_for(workloads: int, run: Run) -> float:
    """The level of each rank test, such that all of them together stay within `FALSE_ALARMS`."""
    return FALSE_ALARMS / (workloads * (len(_CLOCKS) if run.environment.gpu else 1))


def between(
    old: Measurement | None, new: Measurement | None, key: str, threshold: float, alpha: float
) -> Iterator[Change]:
    """A change for each clock that both measurements have, device time first."""
    if old and old.ours.samples() and new and new.is_broken:
        yield Change(key, "broken")
    elif (
        not (old and new and old.ours.samples() and new.ours.samples()) or old.shapes != new.shapes
    ):
        yield Change(key, "not compared")
    else:
        for clock in _CLOCKS:
            if old.ours.samples(clock) and new.ours.samples(clock):
                yield _change(old, new, clock, threshold, alpha)
