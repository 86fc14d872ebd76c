"""Workloads on a user's own boxes and graphs."""

import collections
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from tkernels.inputs import coco

from .. import PerfError
from ..workload import Workload
from . import boxes, scatter, tables
from .scenes import RETINANET, SSD300, Detector


def _coco_boxes(path: Path) -> list[tables.Box]:
    try:
        document = coco.load(path)
        if not isinstance(document, dict):  # a detector's results are a bare list
            document = {"annotations": document}
        return [
            (coco.identifier(each["image_id"]), coco.corners(where, each["bbox"]))
            for where, each in coco.records(document, "annotations", "image_id", "bbox")
        ]
    except ValueError as error:
        raise PerfError(
            f"{path} must hold COCO annotations or results, each with an image_id and a bbox of "
            f"four finite numbers: {error}"
        ) from None


def read_boxes(path: Path) -> list[Tensor]:
    """Each image's boxes of positive area, as xyxy, from COCO JSON or MOT text."""
    found = _coco_boxes(path) if path.suffix.lower() == ".json" else tables.boxes(path)
    images = collections.defaultdict(list)
    for image, box in found:
        if box is not None:
            images[image].append(box)
    if not images:
        raise PerfError(f"{path} holds no boxes")
    return [torch.tensor(image) for image in images.values()]


def read_graph(path: Path) -> tuple[Tensor, int]:
    """Each edge's receiving node, renumbered from 0, and the number of nodes."""
    if not (edges := tables.edges(path)):
        raise PerfError(f"{path} holds no edges")
    nodes, renumbered = torch.tensor(edges).unique(return_inverse=True)
    return renumbered[:, 0].contiguous(), len(nodes)


def _placed(values: Tensor) -> Callable[[], Tensor]:
    return lambda: values.to(torch.get_default_device())


def on_boxes(path: Path) -> Iterator[Workload]:
    """The first images of the file, scaled together to each detector's input."""
    images = read_boxes(path)
    extent = torch.cat(images).amax(0)[2:].repeat(2)

    def assignment(name: str, detector: Detector, batch: int) -> Workload:
        padded = torch.nn.utils.rnn.pad_sequence(images[:batch], batch_first=True)
        lengths, gt = tuple(map(len, images[:batch])), detector.pixels(padded / extent)
        return boxes.assignment(f"{name}-{path.stem}", detector, lengths, _placed(gt))

    everything = _placed(torch.cat(images)[:4096])
    yield boxes.matrix(f"file-{path.stem}", lambda: (everything(), everything().clone()))
    yield assignment("ssd300", SSD300, 32)
    yield assignment("retinanet", RETINANET, 8)


def on_graph(path: Path) -> Iterator[Workload]:
    index, nodes = read_graph(path)
    case = f"file-{path.stem}"
    yield scatter.summed(case, _placed(index), nodes, 64, torch.float32)
    yield scatter.reduced("max", case, _placed(index), nodes, 64)
    yield scatter.reduced("softmax", case, _placed(index), nodes, 8)
