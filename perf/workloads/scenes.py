"""Anchors and ground truth as detectors see them, on torch's default device. Boxes are xyxy."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BOXES_PER_IMAGE = (1, 2, 3, 5, 7, 10, 14, 40)


def counts(images: int) -> tuple[int, ...]:
    return tuple(itertools.islice(itertools.cycle(BOXES_PER_IMAGE), images))


def mask(lengths: Sequence[int]) -> Tensor:
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def boxes(*shape: int, sides: tuple[float, float] = (0.03, 0.3)) -> Tensor:
    """In the unit square. By default nine pairs in ten are apart; with sides over 0.5, none."""
    size = torch.empty(*shape, 2).uniform_(*sides)
    corner = torch.rand(*shape, 2) * (1 - size)
    return torch.cat([corner, corner + size], -1)


def _grid(rows: int, cols: int, stride: float, sizes: list[tuple[float, float]]) -> Tensor:
    y, x = torch.meshgrid(torch.arange(rows), torch.arange(cols), indexing="ij")
    centres = (torch.stack([x, y], -1).reshape(-1, 1, 2) + 0.5) * stride
    half = torch.tensor(sizes) / 2
    return torch.cat([centres - half, centres + half], -1).flatten(0, 1)


def _shapes(side: float, ratios: Sequence[float]) -> list[tuple[float, float]]:
    return [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]


def _pyramid(strides: Sequence[int], scales: Sequence[float]) -> Tensor:
    levels = []
    for stride in strides:
        sizes = [size for scale in scales for size in _shapes(stride * scale, (0.5, 1, 2))]
        levels.append(_grid(math.ceil(800 / stride), math.ceil(1344 / stride), stride, sizes))
    return torch.cat(levels).round()


def _ssd300() -> Tensor:
    sides = itertools.pairwise((21, 45, 99, 153, 207, 261, 315))
    levels = []
    for cells, (side, next_side) in zip((38, 19, 10, 5, 3, 1), sides, strict=True):
        ratios = (1, 2, 1 / 2, 3, 1 / 3) if cells in (19, 10, 5) else (1, 2, 1 / 2)
        sizes = _shapes(side, ratios) + _shapes((side * next_side) ** 0.5, [1])
        levels.append(_grid(cells, cells, 300 / cells, sizes))
    return torch.cat(levels)


class Detector(NamedTuple):
    """An image size, the anchors for it, and the `high`, `low` and `force` of its matcher."""

    width: int
    height: int
    anchors: Callable[[], Tensor]
    rule: tuple[float, float, str]

    def pixels(self, unit_boxes: Tensor) -> Tensor:
        return unit_boxes * torch.tensor([self.width, self.height] * 2)

    def ground_truth(self, lengths: Sequence[int]) -> Tensor:
        return self.pixels(boxes(len(lengths), max(lengths), sides=(0.05, 0.6)))


SSD300 = Detector(300, 300, _ssd300, (0.5, 0.5, "best"))  # 8,732 anchors
RETINANET = Detector(  # 201,600
    1344,
    800,
    lambda: _pyramid((8, 16, 32, 64, 128), (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3))),
    (0.5, 0.4, "ties"),
)
RPN = Detector(1344, 800, lambda: _pyramid((4, 8, 16, 32, 64), [8]), (0.7, 0.3, "ties"))  # 268,569
ROI_HEADS = Detector(1344, 800, lambda: RPN.pixels(boxes(2000)), (0.5, 0.5, "none"))
