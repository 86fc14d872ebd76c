"""Dataclasses as JSON files, each with the name of its format and a version."""

import functools
import json
from pathlib import Path
from typing import Any, TypeVar

from tkernels.tuning import files

from . import PerfError

_T = TypeVar("_T")


def load(path: Path, kind: type[_T]) -> _T:
    """A dataclass with a FORMAT and a VERSION. Fields added later must have defaults."""
    name, newest = kind.FORMAT, kind.VERSION  # type: ignore[attr-defined]
    try:
        document = json.loads(files.read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise PerfError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != name:
        raise PerfError(f"{path} is not a file of {name}")
    if document.get("version") not in range(1, newest + 1):
        raise PerfError(
            f"{path} has format version {document.get('version')!r}, "
            f"and this release reads up to {newest}"
        )
    try:
        return files.build(kind, document, "", allows=lambda number: 0 <= number < 1e30)
    except files.FieldError as error:
        raise PerfError(f"{path} is damaged: {error.where} cannot be {error.value!r:.40}") from None
    except files.FormatError as error:
        raise PerfError(f"{path} is damaged: {error}") from None


def save(path: Path, value: Any) -> None:
    document = {"format": value.FORMAT, "version": value.VERSION, **files.plain(value)}
    fields = ",\n".join(f"{json.dumps(name)}: {_in_lines(part)}" for name, part in document.items())
    files.replace(path, f"{{\n{fields}\n}}\n")


def _in_lines(value: Any) -> str:
    """JSON with one line for each item, so that a diff shows which workloads changed."""
    dumps = functools.partial(json.dumps, allow_nan=False)
    if not value or not isinstance(value, list | dict):
        return dumps(value)
    if isinstance(value, list):
        return "[\n " + ",\n ".join(map(dumps, value)) + "\n]"
    return "{\n " + ",\n ".join(f"{dumps(k)}: {dumps(v)}" for k, v in value.items()) + "\n}"
