"""The demo's input: images' boxes, from a COCO annotation file or made up."""

import collections
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tkernels.cli import CommandError
from tkernels.cli.demo.anchors import SIDE

MAX_FILE_BYTES = 2**30


@dataclass
class Scene:
    name: str
    boxes: Tensor  # [n, 4] corners, in an image resized to SIDE x SIDE
    classes: Tensor  # [n] places in `Scenes.class_names`


@dataclass
class Scenes:
    source: str
    available: int  # images, of which `images` are the first
    images: list[Scene]
    class_names: list[str]
    left_out: collections.Counter[str]  # boxes that SSD does not train on, by reason


def generate(count: int) -> Scenes:
    generator = torch.Generator().manual_seed(0)
    names = ["person", "car", "dog", "bicycle", "chair"]
    images = []
    for number in range(count):
        n = (3, 1, 7, 2, 0, 14, 5, 10)[number % 8]
        size = SIDE * 0.04 * 15 ** torch.rand(n, 1, generator=generator)
        size = size * (0.7 + 0.6 * torch.rand(n, 2, generator=generator))
        corner = torch.rand(n, 2, generator=generator) * (SIDE - size)
        classes = torch.randint(len(names), (n,), generator=generator)
        images.append(Scene(str(number), torch.cat([corner, corner + size], 1), classes))
    return Scenes("generated scenes", count, images, names, collections.Counter())


def read_coco(path: Path, count: int) -> Scenes:
    """The first `count` images. Crowd boxes and boxes without area are left out and counted."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 GiB")
        return _scenes(str(path), json.loads(path.read_bytes()), count)
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise CommandError(f"{path}: not JSON, or cut short: {error}") from error
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from error


def _records(document: dict[str, Any], key: str, *fields: str) -> list[tuple[str, dict[str, Any]]]:
    """Each entry of a top-level list, with its place in the file for messages."""
    entries = document.get(key, [])
    if not isinstance(entries, list):
        raise ValueError(f"'{key}' must be a list")
    for number, entry in enumerate(entries):
        for field in fields:
            if not isinstance(entry, dict) or entry.get(field) is None:
                raise ValueError(f"{key}[{number}] has no '{field}'")
    return [(f"{key}[{number}]", entry) for number, entry in enumerate(entries)]


def _id(value: Any) -> str:
    """Tools disagree on whether an id is 7, 7.0 or "7", even within a file."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _number(where: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{where} must be a finite number, got {value!r}")
    return number


def _is_crowd(where: str, flag: Any) -> bool:
    text = _id(flag or 0).lower()
    if text not in ("0", "1", "false", "true"):
        raise ValueError(f"{where}.iscrowd must be 0 or 1, got {flag!r}")
    return text in ("1", "true")


def _scenes(source: str, document: Any, count: int) -> Scenes:
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        hint = " (a list of detections?)" if isinstance(document, list) else ""
        raise ValueError(f"not a COCO annotation file{hint}: it needs 'images' and 'annotations'")
    images: dict[str, tuple[str, dict[str, Any]]] = {}
    for where, image in _records(document, "images", "id", "width", "height"):
        if images.setdefault(_id(image["id"]), (where, image))[0] != where:
            raise ValueError(f"{where} repeats the id {image['id']!r}")
    if not images:
        raise ValueError("the file lists no images")
    names = {
        _id(each["id"]): str(each.get("name") or f"category {_id(each['id'])}")
        for _, each in _records(document, "categories", "id")
    }

    found: dict[str, list[tuple[list[float], str]]] = {name: [] for name in list(images)[:count]}
    left_out: collections.Counter[str] = collections.Counter()
    for where, annotation in _records(document, "annotations", "image_id", "bbox", "category_id"):
        image_id, category, bbox = (
            _id(annotation["image_id"]),
            _id(annotation["category_id"]),
            annotation["bbox"],
        )
        if image_id not in images:
            raise ValueError(f"{where} is for image {image_id!r}, which 'images' does not list")
        if image_id not in found:
            continue
        if not isinstance(bbox, list) or len(bbox) != 4:
            raise ValueError(f"{where}.bbox must be [x, y, width, height], got {bbox!r}")
        x, y, width, height = (_number(f"{where}.bbox", value) for value in bbox)
        if _is_crowd(where, annotation.get("iscrowd")):
            left_out["crowd"] += 1
        elif width <= 0 or height <= 0:
            left_out["zero-size"] += 1
        else:
            names.setdefault(category, f"category {category}")
            found[image_id].append(([x, y, x + width, y + height], category))

    places = {category: place for place, category in enumerate(names)}
    scenes = []
    for image_id, objects in found.items():
        where, image = images[image_id]
        size = [_number(f"{where}.{side}", image[side]) for side in ("width", "height")]
        if min(size) <= 0:
            raise ValueError(f"{where} must have a positive width and height, got {size}")
        corners = (
            torch.tensor([box for box, _ in objects]).view(-1, 4) * SIDE / torch.tensor(size * 2)
        )
        classes = torch.tensor([places[category] for _, category in objects], dtype=torch.int64)
        scenes.append(Scene(image_id, corners, classes))
    return Scenes(source, len(images), scenes, list(names.values()), left_out)
