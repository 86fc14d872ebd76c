"""Workloads on a user's own boxes and graphs."""

import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from perf import PerfError
from perf.workload import Workload
from perf.workloads import boxes, scatter
from perf.workloads.scenes import RETINANET, SSD300, Detector
from tkernels.inputs import coco
from tkernels.tuning.files import read_text

_T = TypeVar("_T")
_Box = tuple[str, list[float] | None]  # an image, and corners if the box has any area
_SEPARATORS = ("\t", ";", ",")


def _fields(line: str) -> list[str]:
    """Split on one separator only, so that a decimal comma is refused rather than misread."""
    separator = next((each for each in _SEPARATORS if each in line), None)
    fields = line.split(separator) if separator else line.split()
    return [field.strip().strip('"') for field in fields]


def _table(path: Path, form: str, parse: Callable[[list[str]], _T]) -> list[_T]:
    """Comments, empty rows and headings without a digit are skipped."""
    try:
        lines = read_text(path).splitlines()
    except UnicodeDecodeError as error:
        raise PerfError(f"{path} is not text in UTF-8 or UTF-16 (byte {error.start})") from None
    rows: list[_T] = []
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip().rstrip("".join(_SEPARATORS))
        if not any(_fields(text)) or not (rows or any(map(str.isdigit, text))):
            continue
        try:
            rows.append(parse(_fields(text)))
        except ValueError:
            raise PerfError(f"{path}, line {number}: expected {form}, got {line!r:.60}") from None
    return rows


def _mot_box(fields: list[str]) -> _Box:
    frame, _, x, y, width, height, *rest = fields
    if len(rest) > 4:  # commas may be both separators and decimal marks
        raise ValueError
    return str(float(frame)), coco.corners("", [x, y, width, height])


def _coco_boxes(path: Path) -> list[_Box]:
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
    if path.suffix.lower() == ".json":
        found = _coco_boxes(path)
    else:
        found = _table(path, "frame, id, x, y, width, height and up to 4 more fields", _mot_box)
    images = collections.defaultdict(list)
    for image, box in found:
        if box is not None:
            images[image].append(box)
    if not images:
        raise PerfError(f"{path} holds no boxes")
    return [torch.tensor(image) for image in images.values()]


def read_graph(path: Path) -> tuple[Tensor, int]:
    """Each edge's first node, renumbered from 0, and the number of nodes."""

    def edge(fields: list[str]) -> tuple[int, int]:
        first, second = map(int, fields)
        if max(abs(first), abs(second)) >= 2**63:
            raise ValueError
        return first, second

    if not (edges := _table(path, "two integer node ids", edge)):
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
