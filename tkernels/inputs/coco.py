"""The parts of a COCO file. A `ValueError` says what is wrong, and at which place in the file."""

import json
import math
from pathlib import Path
from typing import Any

from tkernels.tuning.files import read_bytes


def load(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON, or cut short: {error}") from None


def records(document: dict[str, Any], key: str, *fields: str) -> list[tuple[str, dict[str, Any]]]:
    """Each entry of a top-level list, after its place in the file. All must have `fields`."""
    entries = document.get(key, [])
    if not isinstance(entries, list):
        raise ValueError(f"'{key}' must be a list")
    for place, entry in enumerate(entries):
        for field in fields:
            if not isinstance(entry, dict) or entry.get(field) is None:
                raise ValueError(f"{key}[{place}] has no '{field}'")
    return [(f"{key}[{place}]", entry) for place, entry in enumerate(entries)]


def identifier(value: Any) -> str:
    """Tools disagree on whether an id is 7, 7.0 or "7", even within a file."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def number(where: str, value: Any) -> float:
    try:
        converted = float(value)
    except (TypeError, ValueError, OverflowError):
        converted = math.nan
    if not math.isfinite(converted):
        raise ValueError(f"{where} must be a finite number, got {value!r}")
    return converted


def corners(where: str, bbox: Any) -> list[float] | None:
    """Of the box [x, y, width, height], or None if it has no area. Some tools write that as []."""
    if bbox == []:
        return None
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"{where}.bbox must be [x, y, width, height], got {bbox!r}")
    x, y, width, height = (number(f"{where}.bbox", value) for value in bbox)
    return [x, y, x + width, y + height] if width > 0 and height > 0 else None
