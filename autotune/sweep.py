"""A sweep on one device: compile ahead, screen each candidate, race the leaders."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from tkernels.runtime.call import Gpu
from tkernels.tuning import Config, search
from tkernels.tuning.gpus import INTERPRETER
from tkernels.tuning.lookup import served_by
from tkernels.tuning.search import Outcome
from tkernels.tuning.space import spell
from tkernels.tuning.worker import Failure, Worker

from . import UsageError, results
from .bench import Bench
from .compiling import Compilers, Verdict
from .log import RACE, SCREEN, Record
from .order import Event, Finished, Order
from .prune import Pruned, subjects
from .results import CaseResult

_LEADERS = 8
"""More than `tune()` races: a table needs configurations that are good on many cases at once."""


@dataclass
class _Job:
    """What is left to do for a case."""

    result: CaseResult
    served: Config  # empty unless a table is being verified
    dropped: list[Outcome]
    untried: list[Config]  # the heuristic first
    verdicts: list[Verdict] | None = None

    @property
    def finalists(self) -> list[Config]:
        """The heuristic, what the table serves, and the leaders so far."""
        heuristic, space = self.result.heuristic, self.result.subject.problem.space
        required = [heuristic] if self.served in ({}, heuristic) else [heuristic, self.served]
        allowed = [outcome for outcome in self.result.screened if outcome.config in space]
        return search.finalists(required, allowed, _LEADERS)

    @property
    def is_done(self) -> bool:
        is_raced = all(config in self.result.finalists for config in self.finalists)
        return is_raced and not self.untried and self.served == self.result.served


def identify(worker: Worker, bench: Bench) -> Gpu:
    try:
        return worker.call(bench.gpu)
    except Failure as failure:
        raise UsageError(f"the device cannot be used: {failure}") from None


def sweep(order: Order, bench: Bench) -> Generator[Event, None, None]:
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(contextlib.closing(Worker(order.timeout)))
        gpu, compilers = identify(worker, bench), None
        if order.compilers and gpu != INTERPRETER:
            compilers = Compilers(order.compilers, order.timeout)
            stack.callback(compilers.close)

        known, pruned, jobs = results.gather(order.known), Pruned(order.known), []
        for item in subjects(order, gpu):
            if isinstance(item, Finished):
                yield item
                continue
            call, subject = item
            result = (
                known.get(subject) or known.get(subject.without_launch()) or CaseResult(subject)
            )
            job = _job(result, pruned.dropped(subject), order)
            if job.is_done:
                yield Finished(subject.case, gpu.name, "done earlier")
                continue
            if compilers:
                job.verdicts = compilers.submit(call, gpu, job.untried)
            jobs.append(job)

        for job in jobs:
            if order.is_overdue:
                return
            try:
                for event in _measure(job, worker, bench):
                    yield event
                    if isinstance(event, Record) and event.stage == SCREEN and order.is_overdue:
                        return
            except Failure as failure:
                yield Finished(job.result.subject.case, gpu.name, str(failure), failed=True)


def _job(result: CaseResult, dropped: list[Outcome], order: Order) -> _Job:
    problem = result.subject.problem
    served = {} if order.table is None else served_by(order.table, problem).config
    others = [config for config in problem.space.candidates() if config != problem.heuristic]
    tried = [outcome.config for outcome in result.screened]
    dropped = [each for each in dropped if each.config in others and each.config not in tried]
    tried += [outcome.config for outcome in dropped]
    untried = [config for config in others if config not in tried]
    if problem.heuristic not in result.timed:
        untried.insert(0, problem.heuristic)
    return _Job(result, served, dropped, untried)


def _measure(job: _Job, worker: Worker, bench: Bench) -> Iterator[Event]:
    """Raises `Failure` if the heuristic or the race fails. A later run tries that again."""
    result, subject = job.result, job.result.subject
    if job.dropped:
        yield Record(subject, SCREEN, job.dropped)
    for number, config in enumerate(job.untried):
        outcome = Outcome(config, failure=job.verdicts[number]() if job.verdicts else None)
        if outcome.failure is None:
            try:
                outcome = Outcome(config, _rounded(worker.call(bench.screen, subject.case, config)))
            except Failure as failure:
                outcome = Outcome(config, failure=str(failure))
        if outcome.failure and config == result.heuristic:
            raise Failure(f"the heuristic failed: {outcome.failure}")
        result.screened.append(outcome)
        yield Record(subject, SCREEN, [outcome])

    samples = worker.call(bench.race, subject.case, job.finalists)
    raced = list(map(Outcome, job.finalists, map(_rounded, samples)))
    yield Record(subject, RACE, raced, job.served)
    best = search.winner(raced[0], raced[1:])
    gain = f"{raced[0].microseconds / best.microseconds:.2f}x as fast as the heuristic"
    remark = "the heuristic" if best is raced[0] else gain
    summary = f"{spell(best.config)}, {best.microseconds:.1f} us, {remark}"
    yield Finished(subject.case, subject.gpu, summary)


def _rounded(samples: list[float]) -> list[float]:
    return [round(sample, 3) for sample in samples]
