"""Detectors' anchors, as corners in pixels on torch's default device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

SSD_SIDE = 300

_SSD_SCALES = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)
# For each feature map: cells along a side, and pixels between them.
_SSD_LEVELS = ((38, 8), (19, 16), (10, 32), (5, 64), (3, 100), (1, 300))


def ssd300() -> Tensor:
    """The 8,732 default boxes (Liu et al. 2016, with COCO's scales), in the network's order."""
    levels = []
    for level, (cells, stride) in enumerate(_SSD_LEVELS):
        scale, between = _SSD_SCALES[level], math.sqrt(_SSD_SCALES[level] * _SSD_SCALES[level + 1])
        ratios = (2, 1 / 2, 3, 1 / 3) if cells in (19, 10, 5) else (2, 1 / 2)
        sizes = torch.tensor([(scale, scale), (between, between), *_sizes(scale, ratios)])
        levels.append(_grid(cells, cells, stride, sizes.clamp(max=1) * SSD_SIDE))
    return torch.cat(levels)


def pyramid(width: int, height: int, strides: Sequence[int], scales: Sequence[float]) -> Tensor:
    """A feature pyramid's: at each cell, three aspect ratios for each multiple of the stride."""
    levels = []
    for stride in strides:
        sizes = torch.tensor([x for scale in scales for x in _sizes(stride * scale, (0.5, 1, 2))])
        levels.append(_grid(math.ceil(height / stride), math.ceil(width / stride), stride, sizes))
    return torch.cat(levels).round()


def _sizes(side: float, ratios: Sequence[float]) -> list[tuple[float, float]]:
    """Widths and heights with the area of a square of that side."""
    return [(side * ratio**0.5, side / ratio**0.5) for ratio in ratios]


def _grid(rows: int, cols: int, stride: int, sizes: Tensor) -> Tensor:
    """A box of each of the [n, 2] `sizes` around the centre of every cell, row by row."""
    y, x = torch.meshgrid(torch.arange(rows), torch.arange(cols), indexing="ij")
    centres = (torch.stack([x, y], -1).reshape(-1, 1, 2) + 0.5) * stride
    return torch.cat([centres - sizes / 2, centres + sizes / 2], -1).flatten(0, 1)
