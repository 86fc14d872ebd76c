"""The rules of a search: screen every candidate, race the leaders, and doubt a narrow win."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from tkernels.tuning.space import Config

MARGIN = 0.01
"""A gain below this is not worth a compilation, however steady the timings."""


@dataclass(frozen=True)
class Outcome:
    """What came of a configuration: samples in microseconds, or why there are none."""

    config: Config
    samples: Sequence[float] = ()
    failure: str | None = None

    @property
    def microseconds(self) -> float:
        return statistics.median(self.samples)

    def beats(self, other: "Outcome") -> bool:
        """Whether this is faster by more than the noise: its upper quartile must be MARGIN below
        the other's lower one.
        """
        return _quartiles(self.samples)[-1] < _quartiles(other.samples)[0] * (1 - MARGIN)


def finalists(
    required: Sequence[Config], screened: Sequence[Outcome], leaders: int
) -> list[Config]:
    """`required`, of which the heuristic is the first, and the fastest of the others."""
    others = [each for each in screened if each.failure is None and each.config not in required]
    others.sort(key=lambda outcome: outcome.microseconds)
    return [*required, *(outcome.config for outcome in others[:leaders])]


def winner(heuristic: Outcome, rivals: Sequence[Outcome]) -> Outcome:
    faster = [rival for rival in rivals if rival.beats(heuristic)]
    return min(faster, key=lambda outcome: outcome.microseconds, default=heuristic)


def one_line(error: BaseException) -> str:
    """A failure as it is reported. Triton ends a long message with the cause."""
    lines = str(error).strip().splitlines() or [""]
    compiling = type(error).__name__ == "CompilationError"
    return f"{type(error).__name__}: {lines[-1 if compiling else 0]}"


def _quartiles(samples: Sequence[float]) -> Sequence[float]:
    return statistics.quantiles(samples, method="inclusive") if len(samples) > 1 else samples
