"""Versioned JSON: parsed into typed records, and written whole or not at all.

A release reads every format up to its own. Fields may be added, with defaults: a release that does
not know them passes them over, and writes them back. Any other change needs a new `FORMAT` and a
conversion here. `FORMAT` numbers the files of tuning; the benchmarks' files carry a name and a
version of their own.
"""

import contextlib
import dataclasses
import errno
import functools
import json
import math
import os
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

FORMAT = 1
MAX_BYTES = 2**30
"""The largest file that is read. Parsed, a file takes many times its size in memory."""

_T = TypeVar("_T")
_hints = functools.cache(typing.get_type_hints)
_UNKNOWN = "_unknown_fields"  # the attribute of a record that keeps a later release's fields


class FormatError(ValueError):
    """A file cannot be understood. The message says why."""


class FieldError(FormatError):
    """The `value` at `where` is not what its annotation asks for."""

    def __init__(self, where: str, wanted: str, value: Any) -> None:
        super().__init__(f"{where} must be {wanted}, got {json.dumps(value)[:40]}")
        self.where, self.value = where, value


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise OSError(errno.EFBIG, "Larger than the limit of 1 GiB", str(path))
    return path.read_bytes()


def read_text(path: Path) -> str:
    """UTF-8, -16 or -32, with or without a mark. Raises `UnicodeDecodeError` for anything else."""
    data = read_bytes(path)
    return data.decode(json.detect_encoding(data))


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


def _fits_a_float(number: float) -> bool:
    return not 1e308 < abs(number) < math.inf


def build(
    kind: type[_T], value: Any, where: str, allows: Callable[[float], bool] = _fits_a_float
) -> _T:
    """`value`, as parsed from JSON, checked against an annotation and converted to it.

    Args:
        where: The value's place in the file, for messages.
        allows: A further test for every number.
    """
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    inner = functools.partial(build, allows=allows)

    def expect(holds: bool, wanted: str) -> None:
        if not holds:
            raise FieldError(where, wanted, value)

    built: Any = value
    if origin in (types.UnionType, typing.Union):  # of plain types, or of anything with None
        built = inner(type(value) if type(value) in args else args[0], value, where)
    elif origin is Literal:
        expect(value in args, f"one of {args}")
    elif origin in (list, tuple, Sequence):
        expect(isinstance(value, list), "a list")
        items = [inner(args[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
        built = tuple(items) if origin is tuple else items
    elif origin in (dict, Mapping):
        expect(isinstance(value, dict), "an object")
        built = {key: inner(args[1], item, f"{where}.{key}") for key, item in value.items()}
    elif dataclasses.is_dataclass(kind):
        expect(isinstance(value, dict), "an object")
        names = [field.name for field in dataclasses.fields(kind) if field.name in value]
        fields = {x: inner(_hints(kind)[x], value[x], f"{where}.{x}".lstrip(".")) for x in names}
        built = _construct(kind, fields, where)
        vars(built)[_UNKNOWN] = {name: x for name, x in value.items() if name not in fields}
    else:
        expect(type(value) is kind or (kind, type(value)) == (float, int), kind.__name__)
        expect(kind not in (int, float) or allows(value), "in range")
    return built


def _construct(kind: Any, fields: dict[str, Any], where: str) -> Any:
    # A field has no default if these two are the same: both are then MISSING.
    required = [x.name for x in dataclasses.fields(kind) if x.default is x.default_factory]
    missing = [name for name in required if name not in fields]
    if len(missing) == 1:
        raise FormatError(f"{where}.{missing[0]} is missing".lstrip("."))
    try:
        if missing:
            raise ValueError(f"missing {len(missing)} required fields: {', '.join(missing)}")
        return kind(**fields)
    except FormatError:
        raise
    except ValueError as error:
        raise FormatError(f"{where or 'the file'}: {error}") from None


def plain(value: Any) -> Any:
    """The inverse of `build`: ready for JSON, with the fields that this release does not know."""
    if dataclasses.is_dataclass(value):
        known = {x.name: plain(getattr(value, x.name)) for x in dataclasses.fields(value)}
        return known | vars(value).get(_UNKNOWN, {})
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [*map(plain, value)] if isinstance(value, list | tuple) else value


def listing(document: Mapping[str, Any]) -> str:
    """A document as text, with each item of a list on a line of its own."""
    parts = []
    for name, value in {"format": FORMAT, **plain(document)}.items():
        text = json.dumps(value)
        if isinstance(value, list):
            text = "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        parts.append(f"  {json.dumps(name)}: {text}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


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
    with replacing(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers, and a kill at any moment, find the old file or the new. One writer at a time."""
    path = path.resolve()  # a link stays a link
    if path.exists() and not path.is_file():  # renaming would replace even a device
        raise OSError(errno.EINVAL, "Not a file", str(path))
    if path.exists() and not path.stat().st_mode & 0o222:  # renaming would not notice
        raise PermissionError(errno.EACCES, "Read-only file", str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
