"""Where entries are kept: the user's cache and the shipped tables, each one file for a GPU model.

Trouble with a file is one warning. It never fails an operator, and the file is left as it is.
"""

import functools
import os
import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tkernels.tuning import files
from tkernels.tuning.entry import Entry

TABLES = Path(__file__).with_name("tables")

_unsaved: dict[Path, list[Entry]] = {}
_warned: set[object] = set()


class TuningWarning(UserWarning):
    """Something kept a call from its best configuration. Results are not affected."""


def warn_once(subject: object, message: str) -> None:
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"tkernels: {message}", TuningWarning, stacklevel=2)


def cache_folder() -> Path:
    return Path(_cache_folder())


def _cache_folder() -> str:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.expanduser(os.environ.get("TKERNELS_CACHE_DIR") or f"{caches}/tkernels")


@functools.cache
def file_name(gpu: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", gpu.lower())) + ".json"


def revision(gpu: str) -> Hashable:
    """A value that changes whenever the entries for `gpu` may have changed."""
    paths = f"{_cache_folder()}/{file_name(gpu)}", f"{TABLES}/{file_name(gpu)}"
    return *paths, *map(_version, paths), sum(map(len, _unsaved.values()))


def cached(gpu: str) -> list[Entry]:
    path = cache_folder() / file_name(gpu)
    return [*_unsaved.get(path, ()), *_load(path)]


def shipped(gpu: str) -> list[Entry]:
    return _load(TABLES / file_name(gpu))


def save(entry: Entry) -> None:
    """Add to the user's cache. If that cannot be done, the entry still serves this process."""
    path = cache_folder() / file_name(entry.gpu)
    try:
        with files.locked(path):
            merge(path, [entry], Entry.identity)
    except (OSError, files.FormatError) as error:
        _unsaved.setdefault(path, []).insert(0, entry)
        warn_once(
            path, f"cannot save to {path}: {cause(error)}; tuning lasts for this process only"
        )


def read(path: Path) -> list[Entry]:
    """The entries in a file. Raises `OSError` or `FormatError`."""
    return read_document(path)["entries"]


def read_document(path: Path) -> dict[str, Any]:
    """The entries, and whatever else a later release or the user has put beside them."""
    document = files.parse(files.read_bytes(path))
    return document | {"entries": files.build(list[Entry], document.get("entries"), "entries")}


def merge(
    path: Path,
    entries: Sequence[Entry],
    key: Callable[[Entry], object],
    beside: Mapping[str, Any] = {},
) -> None:
    """Write `entries` in place of those with the same `key`. `beside` has fields to add."""
    document = read_document(path) if path.exists() else {"entries": []}
    replaced = set(map(key, entries))
    kept = [entry for entry in document["entries"] if key(entry) not in replaced]
    files.replace(path, files.listing({**beside, **document, "entries": [*kept, *entries]}))


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def _version(path: str | Path) -> Hashable:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


def _load(path: Path) -> list[Entry]:
    try:
        return _load_version(path, _version(path))
    except FileNotFoundError:
        return []
    except (OSError, files.FormatError) as error:
        warn_once(path, f"ignoring {path}, and saving nothing to it: {cause(error)}")
        return []


@functools.lru_cache(maxsize=32)
def _load_version(path: Path, version: Hashable) -> list[Entry]:
    return read(path)
