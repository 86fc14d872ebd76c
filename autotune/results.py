"""A log's records, gathered by subject."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from autotune.log import RACE, SCREEN, Record, Subject
from tkernels.tuning import Config, provenance
from tkernels.tuning.search import Outcome


@dataclass
class Result:
    subject: Subject
    screened: list[Outcome] = field(default_factory=list)
    raced: list[Outcome] = field(default_factory=list)
    served: Config = field(default_factory=dict)

    def add(self, record: Record) -> None:
        if record.stage == SCREEN:
            self.screened += record.outcomes
        elif record.stage == RACE:
            self.raced, self.served = list(record.outcomes), record.served

    @property
    def heuristic(self) -> Config:
        """Today's, which need not be that of the day of the sweep."""
        return self.subject.case.on(self.subject.model).heuristic

    @property
    def timed(self) -> list[Config]:
        return [outcome.config for outcome in self.screened if outcome.samples]

    @property
    def best(self) -> Config:
        return min(self.raced, key=lambda outcome: outcome.microseconds).config

    def side_by_side(self, a: Config, b: Config) -> tuple[Outcome, Outcome]:
        """From the race if both ran in it. Times from different stages are never compared."""
        for stage in (self.raced, self.screened):
            pair = [_timing(stage, a), _timing(stage, b)]
            if pair[0] and pair[1]:
                return pair[0], pair[1]
        raise KeyError((a, b))

    def slowdown(self, config: Config) -> float:
        """Its time over that of the best."""
        outcome, best = self.side_by_side(config, self.best)
        return outcome.microseconds / best.microseconds

    @property
    def is_current(self) -> bool:
        """Whether it is of today's kernels and heuristic. Triton's version is the user's affair."""
        subject = self.subject
        return (
            subject.case.objection() is None
            and subject.kernel_hash == provenance.digest(subject.kernels)
            and self.heuristic in self.timed
        )


def gather(records: Iterable[Record]) -> dict[Subject, Result]:
    results: dict[Subject, Result] = {}
    for record in records:
        results.setdefault(record.subject, Result(record.subject)).add(record)
    return results


def finished(records: Iterable[Record]) -> dict[tuple[str, str], list[Result]]:
    """The current results that have had their race, by GPU model and Triton version."""
    grouped: dict[tuple[str, str], list[Result]] = {}
    for subject, result in gather(records).items():
        if result.raced and result.is_current:
            grouped.setdefault((subject.gpu, subject.triton), []).append(result)
    return grouped


def _timing(outcomes: Iterable[Outcome], config: Config) -> Outcome | None:
    return next((each for each in outcomes if each.config == config and each.samples), None)
