"""The demo's input: images' boxes, from a COCO annotation file or made up."""

import collections
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tkernels.cli import CommandError
from tkernels.inputs import coco
from tkernels.inputs.anchors import SSD_SIDE
from tkernels.inputs.boxes import random_boxes

MAX_FILE_BYTES = 2**30


@dataclass
class Scene:
    name: str
    boxes: Tensor  # [n, 4] corners, in an image resized to SSD_SIDE x SSD_SIDE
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
        boxes = random_boxes(n, sides=(0.04, 0.5), generator=generator) * SSD_SIDE
        classes = torch.randint(len(names), (n,), generator=generator)
        images.append(Scene(str(number), boxes, classes))
    return Scenes("generated scenes", count, images, names, collections.Counter())


def read_coco(path: Path, count: int) -> Scenes:
    """The first `count` images. Crowd boxes and boxes without area are left out and counted."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("the file is larger than 1 GiB")
        return _scenes(str(path), coco.load(path), count)
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise CommandError(f"{path}: {error}") from error


def _is_crowd(where: str, flag: Any) -> bool:
    text = coco.identifier(flag or 0).lower()
    if text not in ("0", "1", "false", "true"):
        raise ValueError(f"{where}.iscrowd must be 0 or 1, got {flag!r}")
    return text in ("1", "true")


def _scenes(source: str, document: Any, count: int) -> Scenes:
    if not isinstance(document, dict) or not {"images", "annotations"} <= document.keys():
        hint = " (a list of detections?)" if isinstance(document, list) else ""
        raise ValueError(f"not a COCO annotation file{hint}: it needs 'images' and 'annotations'")
    images: dict[str, tuple[str, dict[str, Any]]] = {}
    for where, image in coco.records(document, "images", "id", "width", "height"):
        if images.setdefault(coco.identifier(image["id"]), (where, image))[0] != where:
            raise ValueError(f"{where} repeats the id {image['id']!r}")
    if not images:
        raise ValueError("the file lists no images")
    names = {}
    for _, each in coco.records(document, "categories", "id"):
        category = coco.identifier(each["id"])
        names[category] = str(each.get("name") or f"category {category}")

    found: dict[str, list[tuple[list[float], str]]] = {name: [] for name in list(images)[:count]}
    left_out: collections.Counter[str] = collections.Counter()
    annotations = coco.records(document, "annotations", "image_id", "bbox", "category_id")
    for where, annotation in annotations:
        image_id = coco.identifier(annotation["image_id"])
        if image_id not in images:
            raise ValueError(f"{where} is for image {image_id!r}, which 'images' does not list")
        if image_id not in found:
            continue
        box = coco.corners(where, annotation["bbox"])
        if _is_crowd(where, annotation.get("iscrowd")):
            left_out["crowd"] += 1
        elif box is None:
            left_out["zero-size"] += 1
        else:
            category = coco.identifier(annotation["category_id"])
            names.setdefault(category, f"category {category}")
            found[image_id].append((box, category))

    places = {category: place for place, category in enumerate(names)}
    scenes = []
    for image_id, objects in found.items():
        where, image = images[image_id]
        size = [coco.number(f"{where}.{side}", image[side]) for side in ("width", "height")]
        if min(size) <= 0:
            raise ValueError(f"{where} must have a positive width and height, got {size}")
        corners = torch.tensor([box for box, _ in objects]).view(-1, 4)
        classes = torch.tensor([places[category] for _, category in objects], dtype=torch.int64)
        scenes.append(Scene(image_id, corners * SSD_SIDE / torch.tensor(size * 2), classes))
    return Scenes(source, len(images), scenes, list(names.values()), left_out)
