"""SSD300's 8,732 default boxes (Liu et al. 2016, with the scales used for COCO)."""

import math

import torch
from torch import Tensor

SIDE = 300

_SCALES = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05)
# For each feature map: cells along a side, pixels between them, and aspect ratios besides 1.
_LEVELS = (
    (38, 8, (2,)),
    (19, 16, (2, 3)),
    (10, 32, (2, 3)),
    (5, 64, (2, 3)),
    (3, 100, (2,)),
    (1, 300, (2,)),
)


def default_boxes() -> Tensor:
    """Corners in pixels, in the order of the network's outputs."""
    levels = []
    for level, (cells, step, ratios) in enumerate(_LEVELS):
        scale, between = _SCALES[level], math.sqrt(_SCALES[level] * _SCALES[level + 1])
        sizes = [(scale, scale), (between, between)]
        for ratio in ratios:
            long, short = scale * math.sqrt(ratio), scale / math.sqrt(ratio)
            sizes += [(long, short), (short, long)]
        half = torch.tensor(sizes).clamp(max=1) * SIDE / 2
        line = (torch.arange(cells) + 0.5) * step
        centres = torch.cartesian_prod(line, line).view(-1, 1, 2).flip(-1)
        levels.append(torch.cat([centres - half, centres + half], -1).view(-1, 4))
    return torch.cat(levels)
