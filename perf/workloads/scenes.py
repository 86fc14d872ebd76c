"""Anchors and ground truth as detectors see them, on torch's default device. Boxes are xyxy."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.inputs import anchors
from tkernels.inputs.boxes import random_boxes

BOXES_PER_IMAGE = (1, 2, 3, 5, 7, 10, 14, 40)


def counts(images: int) -> tuple[int, ...]:
    return tuple(itertools.islice(itertools.cycle(BOXES_PER_IMAGE), images))


def mask(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def shuffled(x: Tensor) -> Tensor:
    return x[torch.randperm(len(x))]


class Detector(NamedTuple):
    """An image size, the anchors for it, and the `high`, `low` and `force` of its matcher."""

    width: int
    height: int
    anchors: Callable[[], Tensor]
    rule: tuple[float, float, str]

    def pixels(self, unit_boxes: Tensor) -> Tensor:
        return unit_boxes * torch.tensor([self.width, self.height] * 2)

    def ground_truth(self, lengths: Sequence[int]) -> Tensor:
        return self.pixels(random_boxes(len(lengths), max(lengths), sides=(0.05, 0.6)))


_pyramid = functools.partial(anchors.pyramid, 1344, 800)

SSD300 = Detector(300, 300, anchors.ssd300, (0.5, 0.5, "best"))  # 8,732 anchors
RETINANET = Detector(  # 201,600
    1344,
    800,
    lambda: _pyramid((8, 16, 32, 64, 128), (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3))),
    (0.5, 0.4, "ties"),
)
RPN = Detector(1344, 800, lambda: _pyramid((4, 8, 16, 32, 64), [8]), (0.7, 0.3, "ties"))  # 268,569
ROI_HEADS = Detector(1344, 800, lambda: RPN.pixels(random_boxes(2000)), (0.5, 0.5, "none"))


def power_law(rows: int, slots: int) -> Tensor:
    """Indices of which the k-th fullest slot receives in proportion to 1 / k."""
    return torch.randperm(slots)[(slots ** torch.rand(rows)).long() - 1]
