"""Speed targets, and whether a run meets them. Only contenders of the same run are compared."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .results import NOISY, Clock, Measurement, Run

LEVEL = 0.98
"""The speed-up that counts as level with a rival."""

AT_THE_CEILING = 0.9
"""A workload at this share of its ceiling meets any speed-up target, unless a rival is faster."""


class Verdict(NamedTuple):
    outcome: Literal["met", "missed", "not measured"]
    evidence: str = ""


def _met_if(met: bool, evidence: str) -> Verdict:
    return Verdict("met" if met else "missed", evidence)


@dataclass(frozen=True)
class Speedup:
    """At least `factor` times as fast as the best of some rivals, all of which must have run."""

    factor: float
    rivals: tuple[str, ...]
    clock: Clock = "device"

    def __str__(self) -> str:
        *others, rival = self.rivals
        if others:
            rival = (
                f"the {'best' if len(others) > 1 else 'better'} of {', '.join(others)} and {rival}"
            )
        if self.factor > 1:
            text = f"{self.factor:g}x {rival}"
        elif self.factor < LEVEL:
            text = f"within {1 / self.factor:g}x of {rival}"
        else:
            text = f"{'no slower than' if self.factor == 1 else 'level with'} {rival}"
        return text if self.clock == "device" else f"{text}, {self.clock} time"

    def verdict(self, run: Run, measurement: Measurement) -> Verdict:
        speedups = []
        for each in (measurement.ours, *map(measurement.timing, self.rivals)):
            if measurement.is_speedup_noisy(each, self.clock):
                return Verdict("not measured", NOISY)
            if (speedup := measurement.speedup(each, self.clock)) is None:
                return Verdict("not measured", f"{each.name}: {each.status}")
            speedups.append((speedup, measurement.fair_clock(each, self.clock)))
        least, clock = min(speedups[1:], key=lambda pair: pair[0])
        share = 0 if measurement.is_time_noisy() else run.share(measurement, measurement.ours) or 0
        if 1 <= least < self.factor and share >= AT_THE_CEILING:
            return Verdict("met", f"{least:.2f}x, at {share:.0%} of the ceiling")
        evidence = f"{1 / least:.2f}x its time" if self.factor < LEVEL else f"{least:.2f}x"
        evidence += "" if clock == self.clock else f", in {clock} time"
        return _met_if(least >= self.factor, evidence)


@dataclass(frozen=True)
class Share:
    """At least this share of the workload's ceiling."""

    share: float

    def __str__(self) -> str:
        return f"{self.share:.0%} of the ceiling"

    def verdict(self, run: Run, measurement: Measurement) -> Verdict:
        if (share := run.share(measurement, measurement.ours)) is None:
            return Verdict("not measured")
        if measurement.is_time_noisy():
            return Verdict("not measured", NOISY)
        return _met_if(share >= self.share, f"{share:.1%}")


@dataclass(frozen=True)
class Leaner:
    """A peak of memory at most 1 / `factor` of a rival's."""

    factor: int
    rival: str

    def __str__(self) -> str:
        return f"1/{self.factor} of {self.rival}'s memory"

    def verdict(self, run: Run, measurement: Measurement) -> Verdict:
        rival = measurement.timing(self.rival)
        ours, theirs = measurement.ours.peak_bytes, rival.peak_bytes
        if ours is None or not theirs:
            return Verdict("not measured", f"{rival.name}: {rival.status}")
        return _met_if(ours * self.factor <= theirs, f"{ours / theirs:.0%} of it")


Target = Speedup | Share | Leaner


@dataclass(frozen=True)
class Goal:
    """What is asked of a group of workloads, on an H100."""

    subject: str
    targets: tuple[Target, ...]

    def verdict(self, target: Target, found: tuple[Run, Measurement] | None) -> Verdict:
        if found is None or found[0].environment.gpu is None:
            return Verdict("not measured")
        run, measurement = found
        if measurement.is_broken:
            return Verdict("missed", measurement.ours.status)
        verdict = target.verdict(run, measurement)
        if not run.environment.is_h100 and verdict.outcome != "not measured":
            return Verdict("not measured", f"not an H100; this card gives {verdict.evidence}")
        return verdict
