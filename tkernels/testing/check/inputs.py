"""Random CPU inputs that grow with `n`. They are coarse, so ties abound and sums are exact."""

import torch
from torch import Tensor

from tkernels.inputs.boxes import random_boxes

Inputs = tuple[Tensor, ...]


def values(dtype: torch.dtype, *shape: int) -> Tensor:
    """Quarters from 1/4 to 4, or integers from 1 to 16."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    counts = torch.randint(1, 17, shape)
    return (counts / 4 if dtype.is_floating_point else counts).to(dtype)


def signed(dtype: torch.dtype, *shape: int) -> Tensor:
    x = values(dtype, *shape)
    return x.where(torch.rand(shape) < 0.5, -x) if dtype.is_signed else x


def factors(dtype: torch.dtype, *shape: int) -> Tensor:
    """Ones of either sign, and a few twos and zeros: no product of them overflows."""
    x = signed(dtype, *shape).sign()
    x.view(-1)[:8:2], x.view(-1)[1:2] = 2, 0
    return x


def boxes(dtype: torch.dtype, *shape: int) -> Tensor:
    """Corners of boxes with positive area, of which about half overlap."""
    return (random_boxes(*shape, sides=(0.05, 0.55)) * 120).round().to(dtype)


def rotated(dtype: torch.dtype, *shape: int) -> Tensor:
    """Rotated boxes, as centres, sides and angles."""
    low, high = boxes(torch.float32, *shape).chunk(2, -1)
    return torch.cat([(low + high) / 2, high - low, torch.randn(*shape, 1) * 60], -1).to(dtype)


def quadrilaterals(dtype: torch.dtype, *shape: int) -> Tensor:
    """Convex quadrilaterals: one corner lies on each side of an upright box."""
    x1, y1, x2, y2 = boxes(torch.float32, *shape).unbind(-1)
    a, b, c, d = 0.1 + 0.8 * torch.rand(4, *shape)
    corners = x1.lerp(x2, a), y1, x2, y1.lerp(y2, b), x1.lerp(x2, c), y2, x1, y1.lerp(y2, d)
    return torch.stack(corners, -1).to(dtype)


def mask(*shape: int) -> Tensor:
    return torch.rand(shape) < 0.9


def slots(n: int, count: int) -> Tensor:
    """`n` indices below `count`, half of them to one slot."""
    return torch.randint(count, (n,)).masked_fill(torch.rand(n) < 0.5, count // 2)


def offsets(n: int, count: int) -> Tensor:
    """Cuts `n` rows into `count` runs."""
    cuts = torch.randint(n + 1, (count - 1,)).sort().values
    return torch.cat([torch.tensor([0]), cuts, torch.tensor([n])])


def costs(dtype: torch.dtype, *shape: int) -> Tensor:
    """Matrices with one optimal assignment, since among several devices may choose differently.

    Each cost is its row's rank times its column's, so all rows compete for the same columns.
    """
    *batch, rows, cols = shape
    row, col = (torch.rand(*batch, size).argsort(-1) + 1 for size in (rows, cols))
    return (row[..., :, None] * col[..., None, :]).to(dtype)
