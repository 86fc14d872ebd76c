"""Care of the user's cache: what in it is stale, and taking in other machines' entries."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tkernels.runtime.call import Gpu
from tkernels.tuning import catalog, files, store
from tkernels.tuning.entry import Entry

from . import UsageError
from .cases import Case


def read(path: Path) -> list[Entry]:
    return _document(path)["entries"]


def _document(path: Path) -> dict[str, Any]:
    try:
        return store.read_document(path)
    except files.FormatError as error:
        raise UsageError(f"{path} is no tuning cache: {error}") from None


def _is_usable(entry: Entry) -> bool:
    space = catalog.spaces().get(entry.space)
    return space is not None and entry.objection(space) is None


def stale(gpu: Gpu) -> list[Case]:
    """The problems that were tuned for `gpu`, and that no usable entry covers now."""
    path = store.cache_folder() / store.file_name(gpu.name)
    entries = [x for x in (read(path) if path.exists() else ()) if x.gpu == gpu.name]
    cases = [(Case(x.space, x.dtype, x.sizes), _is_usable(x)) for x in entries]
    cases = [(case, is_usable) for case, is_usable in cases if case.objection() is None]
    covered = {case.bucket() for case, is_usable in cases if is_usable}
    return [*{case.bucket(): case for case, _ in cases if case.bucket() not in covered}.values()]


def _merit(entry: Entry) -> tuple[bool, int, float]:
    """A key that sorts better entries higher.

    Machines differ, so an entry is judged by its gain over the heuristic and not by its time.
    """
    gain = entry.heuristic_microseconds / entry.microseconds if entry.microseconds else 0
    return _is_usable(entry), -entry.untried, gain


def merge(sources: Sequence[Path], folder: Path) -> Iterable[tuple[Path, int, int]]:
    """Yields each file that is written, with how many entries it was offered and took."""
    by_file = collections.defaultdict(list)
    beside: dict[Path, dict[str, Any]] = {}  # the sources' other fields
    for source in sources:  # all are read before any is written
        if not (paths := sorted(source.glob("*.json")) if source.is_dir() else [source]):
            raise UsageError(f"{source} holds no cache file")
        for document in map(_document, paths):
            for entry in document["entries"]:
                by_file[path := folder / store.file_name(entry.gpu)].append(entry)
                beside[path] = document | beside.get(path, {})
    for path, offered in by_file.items():
        with files.locked(path):
            own = read(path) if path.exists() else []
            best = {x.identity(): x for x in sorted([*offered, *own], key=_merit)}
            if taken := [entry for entry in best.values() if entry not in own]:
                store.merge(path, taken, Entry.identity, beside[path])
        yield path, len(offered), len(taken)
