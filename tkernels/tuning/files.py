"""Versioned JSON: parsed into typed records, and written whole or not at all.

A release reads every format up to its own. Fields may be added, with defaults, and unknown ones
are passed over; any other change needs a new `FORMAT` and a conversion here.
"""

import contextlib
import dataclasses
import errno
import functools
import json
import os
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

FORMAT = 1

_T = TypeVar("_T")
_hints = functools.cache(typing.get_type_hints)


class FormatError(ValueError):
    """A file cannot be understood. The message says why."""


def parse(text: str | bytes) -> dict[str, Any]:
    """One JSON object of a known format. Bytes may be UTF-8, -16 or -32, with or without a mark."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise FormatError(f'expected an object with a "format" number, written like {FORMAT}')
    if version > FORMAT:
        raise FormatError(f"format {version} needs a newer tkernels; this one reads up to {FORMAT}")
    return document


def build(kind: type[_T], value: Any, where: str) -> _T:
    """`value`, as parsed from JSON, checked against an annotation and converted to it."""
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    built: Any = value
    if origin is types.UnionType:  # of plain types only
        _expect(type(value) in args, where, str(kind), value)
    elif origin in (list, tuple, Sequence):
        _expect(isinstance(value, list), where, "a list", value)
        items = [build(args[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
        built = tuple(items) if origin is tuple else items
    elif origin is Mapping:
        _expect(isinstance(value, dict), where, "an object", value)
        built = {key: build(args[1], item, f"{where}.{key}") for key, item in value.items()}
    elif dataclasses.is_dataclass(kind):
        _expect(isinstance(value, dict), where, "an object", value)
        fields = {}
        for field in dataclasses.fields(kind):
            name = field.name
            if name in value:
                fields[name] = build(_hints(kind)[name], value[name], f"{where}.{name}")
            elif field.default is field.default_factory:  # both MISSING
                raise FormatError(f"{where}.{name} is missing")
        built = kind(**fields)
    else:
        _expect(
            type(value) is kind or (kind, type(value)) == (float, int), where, kind.__name__, value
        )
    return built


def _expect(holds: bool, where: str, wanted: str, value: Any) -> None:
    if not holds:
        raise FormatError(f"{where} must be {wanted}, got {json.dumps(value)[:40]}")


def listing(name: str, items: Sequence[Any]) -> str:
    """A document that holds one list, an item to a line."""
    lines = ",\n".join(f"    {json.dumps(item)}" for item in items)
    return f'{{\n  "format": {FORMAT},\n  "{name}": [\n{lines}\n  ]\n}}\n'


@contextlib.contextmanager
def locked(path: Path, seconds: float = 30) -> Iterator[None]:
    """Keep other writers from `path`, or raise `TimeoutError`. A kill releases the lock."""
    import filelock

    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock")).acquire(timeout=seconds)
    except filelock.Timeout:
        raise TimeoutError(errno.ETIMEDOUT, "Another process is writing it", str(path)) from None
    except NotImplementedError:
        raise OSError(errno.ENOLCK, "The file system has no locks", str(path)) from None
    with lock:
        yield


def replace(path: Path, text: str) -> None:
    """Readers, and a kill at any moment, find the old file or the new. One writer at a time."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.stat().st_mode & 0o222:  # renaming would not notice
        raise PermissionError(errno.EACCES, "Read-only file", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
