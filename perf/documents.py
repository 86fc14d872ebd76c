"""Reading and writing files: text, JSON, and dataclasses as versioned JSON."""

import dataclasses
import functools
import json
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from perf import PerfError

_T = TypeVar("_T")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a mark
    except UnicodeDecodeError as error:
        raise PerfError(f"{path} is not text in UTF-8 or UTF-16 (byte {error.start})") from None


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, so that a kill leaves it whole."""
    if path.exists() and not path.is_file():
        raise PerfError(f"{path} is not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise PerfError(f"{path} is truncated or is not JSON: {error}") from None


def load(path: Path, kind: type[_T]) -> _T:
    """A dataclass with a FORMAT and a VERSION. Fields added later must have defaults."""
    name, newest = kind.FORMAT, kind.VERSION  # type: ignore[attr-defined]
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != name:
        raise PerfError(f"{path} is not a file of {name}")
    if document.get("version") not in range(1, newest + 1):
        raise PerfError(
            f"{path} has format version {document.get('version')!r}, "
            f"and this release reads up to {newest}"
        )
    try:
        return _build(kind, document, "")
    except ValueError as error:
        raise PerfError(f"{path} is damaged: {error}") from None


def save(path: Path, value: Any) -> None:
    document = {"format": value.FORMAT, "version": value.VERSION, **dataclasses.asdict(value)}
    fields = ",\n".join(f'"{name}": {_in_lines(part)}' for name, part in document.items())
    write_text(path, f"{{\n{fields}\n}}\n")


def _in_lines(value: Any) -> str:
    """JSON with one line for each item, so that a diff shows which workloads changed."""
    dumps = functools.partial(json.dumps, allow_nan=False)
    if not value or not isinstance(value, list | dict):
        return dumps(value)
    if isinstance(value, list):
        return "[\n " + ",\n ".join(map(dumps, value)) + "\n]"
    return "{\n " + ",\n ".join(f"{dumps(k)}: {dumps(v)}" for k, v in value.items()) + "\n}"


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as `kind`, or a ValueError that says where it is not. No number is negative."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):  # X | None
        return None if value is None else _build(parts[0], value, where)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        fields = {
            field.name: _build(field.type, value[field.name], f"{where}.{field.name}")
            for field in dataclasses.fields(kind)
            if field.name in value
        }
        try:
            return kind(**fields)
        except (TypeError, ValueError) as error:
            reason = str(error).rpartition("__init__() ")[2].replace("positional argument", "field")
            raise ValueError(f"{where.lstrip('.') or 'the file'}: {reason}") from None
    if origin is list and isinstance(value, list):
        return [_build(parts[0], item, f"{where}[{i}]") for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {key: _build(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is Literal and value in parts:
        return value
    if kind in (str, bool) and type(value) is kind:
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value < 1e30:
        return value
    raise ValueError(f"{where.lstrip('.')} cannot be {value!r:.40}")
