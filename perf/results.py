"""What a run measured. Times are seconds for one call, and rates are bytes a second."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import ClassVar, Literal

from . import PerfError, documents

OURS, COMPILED = "tkernels", "torch.compile"
HOST = "host"
"""The family that times the Python side of a call."""

TRAINING = "training"
"""The family of whole training steps, with their networks."""

PUBLISHED = Path(__file__).parent / "results"

MAX_SPREAD = 0.25
"""A figure whose samples have a larger spread is too noisy to be a result."""

AGREEMENT = 0.1
"""So is one that differs by more than this between two runs of the same code."""

NOISY = "too noisy"
"""What reports show in place of such a figure."""

Clock = Literal["device", "wall", "host"]
Status = Literal["ok", "missing", "skipped", "failed", "wrong"]


def key_of(name: str, size: int | None, dtype: str) -> str:
    return f"{name}{'' if size is None else f'@{size}'}:{dtype}"


def _spread(samples: list[float]) -> float:
    """The interquartile range over the median. A single sample has none."""
    if len(samples) < 2:
        return 0
    low, middle, high = statistics.quantiles(samples, method="inclusive")
    return (high - low) / middle


def disagree(first: float | None, second: float | None) -> bool:
    """Whether two figures that should be equal are both known, and too far apart."""
    return bool(first and second and max(first, second) > (1 + AGREEMENT) * min(first, second))


@dataclass
class Timing:
    """One contender on one workload. Sample i of every contender comes from the same round."""

    name: str
    status: Status = "ok"
    note: str = ""
    timer: str | None = None  # how device time was taken: "graph" or "events"
    first_call: float | None = None
    peak_bytes: int | None = None
    device: list[float] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if 0 in (*self.device, *self.wall, *self.host):
            raise ValueError("a call cannot take no time")
        if self.status != "ok":  # a wrong result has no figures, whatever a file holds
            self.timer = self.first_call = self.peak_bytes = None

    def samples(self, clock: Clock | None = None) -> list[float]:
        """The default is device time on a GPU, and wall time on a CPU."""
        if self.status != "ok":
            return []
        return getattr(self, clock) if clock else self.device or self.wall

    def median(self, clock: Clock | None = None) -> float | None:
        samples = self.samples(clock)
        return statistics.median(samples) if samples else None

    def spread(self, clock: Clock | None = None) -> float | None:
        samples = self.samples(clock)
        return _spread(samples) if len(samples) > 1 else None

    def is_noisy(self, clock: Clock | None = None) -> bool:
        return _spread(self.samples(clock)) > MAX_SPREAD


@dataclass
class Measurement:
    """One workload in one run. `bytes` is the size of its inputs and results; 0 gives no rate."""

    family: str
    name: str
    dtype: str
    size: int | None
    shapes: str
    bytes: int
    ceiling: Literal["copy", "fill"] | None
    timings: list[Timing]
    calls: int = 0  # how often a recorded script made such a call

    def __post_init__(self) -> None:
        if not self.timings or self.timings[0].name != OURS:
            raise ValueError(f"the timings must start with that of {OURS}")

    @property
    def key(self) -> str:
        return key_of(self.name, self.size, self.dtype)

    @property
    def operator(self) -> str:
        return self.name.partition("/")[0]

    @property
    def ours(self) -> Timing:
        return self.timings[0]

    @property
    def rivals(self) -> list[Timing]:
        return self.timings[1:]

    @property
    def was_tried(self) -> bool:
        """False if tkernels was not called, as when a workload needs a library that is missing."""
        return self.ours.status not in ("missing", "skipped")

    @property
    def is_broken(self) -> bool:
        return self.ours.status in ("failed", "wrong")

    def timing(self, name: str) -> Timing:
        return next((each for each in self.timings if each.name == name), Timing(name, "missing"))

    def rate(self, timing: Timing) -> float | None:
        seconds = timing.median()
        return self.bytes / seconds if seconds and self.bytes else None

    @property
    def best_rival(self) -> Timing | None:
        """The fastest. A host cost has none, since its yardsticks do other work."""
        timed = [rival for rival in self.rivals if rival.samples() and self.family != HOST]
        shared_clock: Clock | None = "wall" if len({x.timer for x in timed}) > 1 else None

        def slowness(rival: Timing) -> float:
            return statistics.median(self.ratios(rival) or rival.samples(shared_clock) or [0])

        return min(timed, key=slowness, default=None)

    def fair_clock(self, rival: Timing, clock: Clock | None = None) -> Clock | None:
        """`clock`, or wall time if only one of the two was timed in a CUDA graph.

        A graph's device time leaves out the host's gaps between launches, and that between two
        events includes them, so the two cannot be compared.
        """
        return "wall" if clock in (None, "device") and rival.timer != self.ours.timer else clock

    def ratios(self, rival: Timing, clock: Clock | None = None) -> list[float]:
        """The rival's time over ours in each round, which cancels changes in the machine's pace."""
        clock = self.fair_clock(rival, clock)
        rounds = zip(rival.samples(clock), self.ours.samples(clock), strict=False)
        return [theirs / ours for theirs, ours in rounds]

    def speedup(self, rival: Timing | None, clock: Clock | None = None) -> float | None:
        """The median of the ratios. None if either has no time, or if it is too noisy."""
        if rival is None or self.is_speedup_noisy(rival, clock):
            return None
        ratios = self.ratios(rival, clock)
        return statistics.median(ratios) if ratios else None

    def is_speedup_noisy(self, rival: Timing | None, clock: Clock | None = None) -> bool:
        """The times may spread twice as far as their ratios, since part of their noise cancels."""
        if rival is None or not (ratios := self.ratios(rival, clock)):
            return False
        times = (each.samples(self.fair_clock(rival, clock)) for each in (self.ours, rival))
        return _spread(ratios) > MAX_SPREAD or max(map(_spread, times)) > 2 * MAX_SPREAD

    def is_time_noisy(self, clock: Clock | None = None) -> bool:
        return self.ours.is_noisy(clock)


@dataclass(kw_only=True)
class Repeat(Measurement):
    """A measurement of code that was measured before. Its figures count only where both agree."""

    earlier: Measurement

    def is_speedup_noisy(self, rival: Timing | None, clock: Clock | None = None) -> bool:
        if rival is None or not (ratios := self.ratios(rival, clock)):
            return False
        before = self.earlier.speedup(self.earlier.timing(rival.name), clock)
        return super().is_speedup_noisy(rival, clock) or disagree(before, statistics.median(ratios))

    def is_time_noisy(self, clock: Clock | None = None) -> bool:
        before = None if self.earlier.is_time_noisy(clock) else self.earlier.ours.median(clock)
        return super().is_time_noisy(clock) or disagree(before, self.ours.median(clock))


@dataclass
class Environment:
    gpu: str | None
    driver: str | None
    cpu: str
    threads: int
    versions: dict[str, str]
    commit: str
    date: str  # ISO 8601, in UTC
    command: str

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.date)  # refuses any other text

    @property
    def stamp(self) -> str:
        return f"{datetime.fromisoformat(self.date):%Y%m%d-%H%M%S}"

    @property
    def is_h100(self) -> bool:
        """The card that the speed targets are set for."""
        return "H100" in (self.gpu or "").split()

    @property
    def hardware(self) -> str:
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        return self.gpu or f"CPU path on {self.cpu}, {threads}"

    def ran_same_code(self, other: "Environment") -> bool:
        """The same commit and libraries, on the same kind of host."""
        return (self.commit, self.versions, self.cpu) == (other.commit, other.versions, other.cpu)


@dataclass
class Run:
    """`left_out` lists the workloads that were asked for and not reached."""

    FORMAT: ClassVar[str] = "tkernels benchmark results"
    VERSION: ClassVar[int] = 1

    environment: Environment
    ceilings: dict[str, float]
    left_out: list[str]
    measurements: list[Measurement]

    def is_part_of(self, other: "Run") -> bool:
        first = other.measurements[: len(self.measurements)]
        return self.environment == other.environment and self.measurements == first

    def share(self, measurement: Measurement, timing: Timing) -> float | None:
        """A contender's rate over the workload's ceiling, which is this run's copy or fill rate."""
        rate, ceiling = measurement.rate(timing), self.ceilings.get(measurement.ceiling or "")
        return rate / ceiling if rate and ceiling else None


Latest = dict[str, tuple[Run, Measurement]]


def files_in(paths: Iterable[Path]) -> list[Path]:
    """Files, and the JSON files in folders."""
    found = []
    for path in paths:
        if not (files := [*path.glob("*.json")] if path.is_dir() else [path]):
            raise PerfError(f"{path} holds no results")
        found += files
    return sorted(found)


def load_all(paths: Iterable[Path]) -> list[Run]:
    """Oldest first. A run that is given twice, perhaps from before it was resumed, counts once."""
    runs: list[Run] = []
    loaded = [documents.load(file, Run) for file in files_in(paths)]
    for run in sorted(loaded, key=lambda run: -len(run.measurements)):
        if not any(run.is_part_of(other) for other in runs):
            runs.append(run)
    return sorted(runs, key=lambda run: run.environment.date)


def latest(runs: Iterable[Run]) -> dict[str, Latest]:
    """For each kind of hardware, the last measurement of each workload in which tkernels ran."""
    histories: dict[str, dict[str, list[tuple[Run, Measurement]]]] = {}
    for run in runs:
        by_key = histories.setdefault(run.environment.hardware, {})
        for measurement in run.measurements:
            by_key.setdefault(measurement.key, []).append((run, measurement))
    return {
        hardware: {key: _last(history) for key, history in by_key.items()}
        for hardware, by_key in histories.items()
    }


def _last(history: list[tuple[Run, Measurement]]) -> tuple[Run, Measurement]:
    *before, (run, last) = [(run, each) for run, each in history if each.was_tried] or history
    for then, earlier in reversed(before):
        if then.environment.ran_same_code(run.environment) and earlier.shapes == last.shapes:
            own = {each.name: getattr(last, each.name) for each in fields(last)}
            return run, Repeat(**own, earlier=earlier)
    return run, last
