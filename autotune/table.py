"""From the results of a sweep to the entries of a table."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune import UsageError, results
from autotune.log import Record
from autotune.results import Result
from tkernels.tuning import catalog, files, store
from tkernels.tuning.entry import Entry
from tkernels.tuning.gpus import INTERPRETER
from tkernels.tuning.space import Form, form

_Move = tuple[Form, Form]  # the heuristic's, and the one that takes its place


def distil(measured: Iterable[Result]) -> list[Entry]:
    """One entry for each result of one GPU model."""
    groups = collections.defaultdict(list)
    for result in measured:
        groups[result.subject.case.space, result.subject.case.dtype].append(result)
    return [entry for _, group in sorted(groups.items()) for entry in _distil_group(group)]


def export(records: Sequence[Record], folder: Path) -> Iterator[str]:
    """Write a table for each GPU model. Spaces and dtypes not swept keep their entries."""
    timed = {
        key: each for key, each in results.finished(records).items() if key[0] != INTERPRETER.name
    }
    interpreted = any(record.subject.gpu == INTERPRETER.name for record in records)
    refusal = "timings of the interpreter say nothing about a GPU, and are never exported"
    if not timed:
        raise UsageError(refusal if interpreted else "no finished results for today's kernels")
    if interpreted:
        yield refusal
    for (gpu, triton), measured in timed.items():
        path, entries = folder / store.file_name(gpu), distil(measured)
        try:
            store.merge(path, entries, Entry.group)
        except files.FormatError as error:
            raise UsageError(f"{path} is left as it is: {error}") from None
        yield f"{path}: {len(entries)} entries for {gpu} with Triton {triton}"


def _distil_group(group: Sequence[Result]) -> list[Entry]:
    """Only a few departures from the heuristic are affordable: take those that gain most."""
    group = sorted(group, key=lambda result: tuple(result.subject.case.sizes.values()))
    options = [
        [((form(result.heuristic), form(entry.config)), entry) for entry in _options(result)]
        for result in group
    ]
    moves = dict.fromkeys(move for case in options for move, _ in case)
    allowed = {move for move in moves if move[0] == move[1]}

    def select(allowed: set[_Move]) -> list[Entry]:
        return [next(entry for move, entry in case if move in allowed) for case in options]

    def cost(allowed: set[_Move]) -> float:
        return sum(math.log(_ratio(entry)) for entry in select(allowed))

    for _ in range(catalog.spaces()[group[0].subject.case.space].departures):
        allowed = min((allowed | {move} for move in moves), key=cost)
    return select(allowed)


def _options(result: Result) -> list[Entry]:
    """The heuristic, after whatever beats it by more than the noise, fastest first."""
    subject, heuristic, entries = result.subject, result.heuristic, []
    space = subject.case.on(subject.model).space
    for config in result.timed:
        outcome, usual = result.side_by_side(config, heuristic)
        if config == heuristic or (config in space and outcome.beats(usual)):
            entries.append(
                Entry(
                    subject.gpu,
                    space.name,
                    subject.case.dtype,
                    subject.case.sizes,
                    config,
                    outcome.microseconds,
                    usual.microseconds,
                    subject.triton,
                    subject.kernels,
                    subject.kernel_hash,
                )
            )
    return sorted(entries, key=_ratio)


def _ratio(entry: Entry) -> float:
    return entry.microseconds / entry.heuristic_microseconds
