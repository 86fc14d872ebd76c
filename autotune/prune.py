"""Drops implausible candidates for a GPU architecture, on a machine that need not have one."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from tkernels.runtime.call import Gpu
from tkernels.tuning.gpus import stand_in
from tkernels.tuning.search import Outcome, one_line

from . import calls
from .compiling import Compilers
from .log import PRUNE, Record, Subject
from .order import Event, Finished, Order


class Pruned:
    """The verdicts in a log. They hold for every GPU model of an architecture."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._verdicts = {_on_stand_in(x.subject): x.outcomes for x in records if x.stage == PRUNE}

    def __contains__(self, subject: Subject) -> bool:
        return _on_stand_in(subject) in self._verdicts

    def dropped(self, subject: Subject) -> list[Outcome]:
        return [each for each in self._verdicts.get(_on_stand_in(subject), ()) if each.failure]


def prune(order: Order, arch: int | str) -> Iterator[Event]:
    gpu, pruned, waiting = stand_in(arch), Pruned(order.known), []
    with contextlib.closing(Compilers(max(order.compilers, 1), order.timeout)) as compilers:
        for item in subjects(order, gpu):
            if isinstance(item, Finished):
                yield item
            elif item[1] in pruned:
                yield Finished(item[0].case, gpu.name, "done earlier")
            else:
                configs = item[0].case.on(gpu).space.candidates()
                waiting.append((item[1], configs, compilers.submit(item[0], gpu, configs)))
        for subject, configs, verdicts in waiting:
            outcomes = []
            for config, verdict in zip(configs, verdicts, strict=True):
                if order.is_overdue:
                    return
                outcomes.append(Outcome(config, failure=verdict()))
            heuristic = outcomes[configs.index(subject.case.on(gpu).heuristic)]
            if heuristic.failure:
                yield Finished(subject.case, gpu.name, f"the heuristic {heuristic.failure}", True)
                continue
            yield Record(subject, PRUNE, outcomes)
            kept = sum(outcome.failure is None for outcome in outcomes)
            yield Finished(subject.case, gpu.name, f"kept {kept} of {len(outcomes)}")


def subjects(order: Order, gpu: Gpu) -> Iterator[tuple[calls.CaughtCall, Subject] | Finished]:
    """Each case planned on meta tensors, or finished at once if no call has such sizes."""
    for case in order.cases:
        if order.is_overdue:
            return
        try:
            call = calls.sketch(case)
            (plan,) = call.plans(gpu, [case.on(gpu).heuristic])
        except (ValueError, TypeError, RuntimeError) as error:
            yield Finished(case, gpu.name, one_line(error), failed=True)
        else:
            yield call, Subject.of(case, plan)


def _on_stand_in(subject: Subject) -> Subject:
    gpu = stand_in(subject.arch)
    return dataclasses.replace(
        subject.without_launch(), gpu=gpu.name, multiprocessors=gpu.multiprocessors
    )
