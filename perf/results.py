"""What a run measured. Times are seconds for one call, and rates are bytes a second."""

import operator
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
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

Clock = Literal["device", "wall", "host"]
Status = Literal["ok", "missing", "skipped", "failed", "wrong"]


def key_of(name: str, size: int | None, dtype: str) -> str:
    return f"{name}{'' if size is None else f'@{size}'}:{dtype}"


@dataclass
class Timing:
    """One contender on one workload. Sample i of every contender comes from the same round."""

    name: str
    status: Status = "ok"
    note: str = ""
    timer: str | None = None  # how device time was taken
    first_call: float | None = None
    peak_bytes: int | None = None
    device: list[float] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    host: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        if 0 in (*self.device, *self.wall, *self.host):
            raise ValueError("a call cannot take no time")

    def samples(self, clock: Clock | None = None) -> list[float]:
        """The default is device time on a GPU, and wall time on a CPU."""
        if self.status != "ok":
            return []
        return getattr(self, clock) if clock else self.device or self.wall

    def median(self, clock: Clock | None = None) -> float | None:
        samples = self.samples(clock)
        return statistics.median(samples) if samples else None

    def spread(self, clock: Clock | None = None) -> float | None:
        """The interquartile range over the median."""
        if len(samples := self.samples(clock)) < 2:
            return None
        low, middle, high = statistics.quantiles(samples, method="inclusive")
        return (high - low) / middle


@dataclass
class Measurement:
    """`bytes` is that of inputs and results, the same for all; 0 where none were moved."""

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
    def ours(self) -> Timing:
        return self.timings[0]

    @property
    def rivals(self) -> list[Timing]:
        return self.timings[1:]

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
        """A host cost has none: its yardsticks do other work."""
        timed = [rival for rival in self.rivals if rival.samples() and self.family != HOST]
        return min(timed, key=lambda rival: self.speedup(rival) or 0, default=None)

    def fair_clock(self, rival: Timing, clock: Clock | None = None) -> Clock | None:
        """A graph leaves out the host's time and events do not: such a pair meets in wall time."""
        return "wall" if clock in (None, "device") and rival.timer != self.ours.timer else clock

    def speedup(self, rival: Timing | None, clock: Clock | None = None) -> float | None:
        """Round by round: if the machine changes speed, two medians may not be of the same one."""
        if rival is None:
            return None
        ours, theirs = (each.samples(self.fair_clock(rival, clock)) for each in (self.ours, rival))
        return statistics.median(map(operator.truediv, theirs, ours)) if ours and theirs else None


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
        """Of the copy or fill rate of this run."""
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
    """For each kind of hardware, the last measurement of each workload."""
    found: dict[str, Latest] = {}
    for run in runs:
        by_key = found.setdefault(run.environment.hardware, {})
        by_key.update({measurement.key: (run, measurement) for measurement in run.measurements})
    return found
