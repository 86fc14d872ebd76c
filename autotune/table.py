"""From the results of a sweep on one GPU model to entries, for a table or for the user's cache."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tkernels.tuning import files, store
from tkernels.tuning.entry import Entry, launch_hash
from tkernels.tuning.problem import Move

from . import UsageError, calls
from .results import CaseResult


def distil(measured: Iterable[CaseResult]) -> list[Entry]:
    """A table: one entry for each result."""
    groups = collections.defaultdict(list)
    for result in measured:
        groups[result.subject.case.space, result.subject.case.dtype].append(result)
    return [entry for _, group in sorted(groups.items()) for entry in _distil_group(group)]


def ship(gpu: str, measured: Sequence[CaseResult], folder: Path) -> Path:
    """Write the table for `gpu`.

    The entries of a space and dtype are chosen together, and so are replaced together.
    """
    path = folder / store.file_name(gpu)
    _merge(path, distil(measured), Entry.group)
    return path


def cache(gpu: str, measured: Sequence[CaseResult]) -> Path:
    """Save each case's own winner in the user's cache, as `tune()` would have."""
    path = store.cache_folder() / store.file_name(gpu)
    with files.locked(path):
        _merge(path, [_options(result)[0] for result in measured], Entry.identity)
    return path


def _merge(path: Path, entries: Sequence[Entry], key: Callable[[Entry], object]) -> None:
    try:
        store.merge(path, entries, key)
    except files.FormatError as error:
        raise UsageError(f"{path} is left as it is: {error}") from None


def _distil_group(group: Sequence[CaseResult]) -> list[Entry]:
    """Only a few departures from the heuristic are affordable: take those that gain most."""
    group = sorted(group, key=lambda result: tuple(result.subject.case.sizes.values()))
    options = [
        [(result.subject.problem.move_to(entry.config), entry) for entry in _options(result)]
        for result in group
    ]
    moves = dict.fromkeys(move for case in options for move, _ in case)
    allowed = {move for move in moves if move[0] == move[1]}

    def select(allowed: set[Move]) -> list[Entry]:
        return [next(entry for move, entry in case if move in allowed) for case in options]

    def cost(allowed: set[Move]) -> float:
        return sum(math.log(entry.microseconds) for entry in select(allowed))

    for _ in range(group[0].subject.problem.space.departures):
        allowed = min((allowed | {move} for move in moves), key=cost)
    return select(allowed)


def _options(result: CaseResult) -> list[Entry]:
    """Entries for what beat the heuristic by more than the noise, fastest first, and then one for
    the heuristic.
    """
    subject = result.subject
    usual = result.raced[result.finalists.index(result.heuristic)]
    better = [each for each in result.raced if each.config in subject.problem.space]
    better = [each for each in better if each.beats(usual)]
    call = calls.sketch(subject.case).stored
    return [
        Entry(
            gpu=subject.gpu,
            space=subject.case.space,
            dtype=subject.case.dtype,
            sizes=subject.case.sizes,
            config=outcome.config,
            microseconds=outcome.microseconds,
            heuristic_microseconds=usual.microseconds,
            triton=subject.triton,
            kernels=subject.kernels,
            kernel_hash=subject.kernel_hash,
            call=call,
            launch_hash=launch_hash(call, subject.case.space, outcome.config),
        )
        for outcome in [*sorted(better, key=lambda each: each.microseconds), usual]
    ]
