"""A log's records, gathered by subject."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tkernels.tuning import Config, provenance
from tkernels.tuning.calls import fingerprint
from tkernels.tuning.search import Outcome

from . import calls
from .log import RACE, SCREEN, Record, Subject


@dataclass
class CaseResult:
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
        """What the heuristic gives now, which may differ from what it gave in the sweep."""
        return self.subject.problem.heuristic

    @property
    def timed(self) -> list[Config]:
        return [outcome.config for outcome in self.screened if outcome.samples]

    @property
    def finalists(self) -> list[Config]:
        return [outcome.config for outcome in self.raced]

    def slowdown(self, config: Config) -> float:
        """The time of `config` over the best time, in the last stage that it ran in.

        Times from different stages are never compared.
        """
        stage = self.raced if config in self.finalists else self.screened
        times = [(each.config, each.microseconds) for each in stage if each.samples]
        return next(time for each, time in times if each == config) / min(t for _, t in times)

    @property
    def is_current(self) -> bool:
        """Whether it was raced with today's kernels, launches and heuristic, under any Triton."""
        subject = self.subject
        return (
            subject.case.objection() is None
            and subject.kernel_hash == provenance.digest(subject.kernels)
            and self.heuristic in self.finalists
            and subject.launch_hash in ("", _launch_hash_now(subject))
        )


def _launch_hash_now(subject: Subject) -> str | None:
    try:
        (plan,) = calls.sketch(subject.case).plans(subject.problem.gpu, [subject.problem.heuristic])
    except ValueError:  # no call has these sizes any more
        return None
    return fingerprint(plan)


def gather(records: Iterable[Record]) -> dict[Subject, CaseResult]:
    results: dict[Subject, CaseResult] = {}
    for record in records:
        results.setdefault(record.subject, CaseResult(record.subject)).add(record)
    return results


def finished(records: Iterable[Record]) -> dict[tuple[str, str], list[CaseResult]]:
    """The current results that have had their race, by GPU model and Triton version."""
    grouped: dict[tuple[str, str], list[CaseResult]] = {}
    for subject, result in gather(records).items():
        if result.is_current:
            grouped.setdefault((subject.gpu, subject.triton), []).append(result)
    return grouped
