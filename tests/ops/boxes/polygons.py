"""Rotated boxes as exact polygons, and pairs of them that are hard to get right."""

import math

import numpy as np
import pytest
import torch

FIVE = ["cxcywhr", "xywhr", "cxcywha"]
FORMATS = [*FIVE, "xyxyxyxy"]


def _turned(points, angle):
    x, y = points.unbind(-1)
    return torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)


def corners(boxes, fmt):
    """`[..., 4, 2]` in float64."""
    boxes = boxes.double()
    if fmt == "xyxyxyxy":
        return boxes.unflatten(-1, (4, 2))
    unit = torch.tensor([[0, 0], [1, 0], [1, 1], [0, 1]]) - (0 if fmt == "xywhr" else 0.5)
    angle = boxes[..., 4:] if fmt == "cxcywha" else -boxes[..., 4:].deg2rad()
    return boxes[..., None, :2] + _turned(unit * boxes[..., None, 2:4].relu(), angle)


def in_format(boxes, fmt, dtype=torch.float32):
    """From float64 "cxcywha"."""
    points = corners(boxes, "cxcywha")
    if fmt == "xyxyxyxy":
        return points.flatten(-2).to(dtype)
    point = points[..., 0, :] if fmt == "xywhr" else boxes[..., :2]
    angle = boxes[..., 4:] if fmt == "cxcywha" else -boxes[..., 4:].rad2deg()
    return torch.cat([point, boxes[..., 2:4], angle], -1).to(dtype)


def clipped(a, b, fmt, mode="iou"):
    """By shapely, on a grid so fine that it only settles which edges coincide."""
    shapely = pytest.importorskip("shapely")
    a, b = torch.broadcast_tensors(corners(a, fmt), corners(b, fmt))
    a, b = (shapely.convex_hull(shapely.multipoints((x - a[..., :1, :]).numpy())) for x in (a, b))
    solid = (shapely.area(a) > 1e-9) & (shapely.area(b) > 1e-9)
    common = np.zeros(solid.shape)
    common[solid] = shapely.area(shapely.intersection(a[solid], b[solid], grid_size=1e-11))
    whole = shapely.area(a) + (shapely.area(b) - common if mode == "iou" else 0)
    return torch.from_numpy(common / np.where(solid, whole, 1))


def _uniform(low, high, *shape):
    return low + (high - low) * torch.rand(shape, dtype=torch.float64)


def scattered(*shape, extent=60):
    """Float64 "cxcywha"."""
    parts = _uniform(0, extent, *shape, 2), _uniform(4, 50, *shape, 2), _uniform(-7, 7, *shape, 1)
    return torch.cat(parts, -1)


def moved(boxes, along, across, turn=0.0, scale=1.0):
    """By so many of their own widths and heights."""
    steps = torch.stack(torch.broadcast_tensors(*map(torch.as_tensor, (along, across))), -1)
    centre = boxes[:, :2] + _turned(steps * boxes[:, 2:4], boxes[:, 4])
    return torch.cat([centre, boxes[:, 2:4] * scale, (boxes[:, 4] + turn)[:, None]], -1)


def _signs(n):
    return torch.randint(2, (n,)) * 2.0 - 1


def _quarter_turned(a):
    return moved(a, 0, 0, _signs(len(a)).double() * math.pi / 2)[:, [0, 1, 3, 2, 4]]


def _flattened(a):
    return (
        a
        * torch.tensor([[1, 1, 0, 1, 1], [1, 1, 1, 0, 1], [1, 1, 0, 0, 1]])[
            torch.arange(len(a)) % 3
        ]
    )


PARTNERS = {
    "random": lambda a: moved(a, *_uniform(-1, 1, 3, len(a)), _uniform(0.5, 2, len(a), 2)),
    "copy": lambda a: a,
    "quarter turn": _quarter_turned,
    "crossed": lambda a: moved(a, 0, 0, math.pi / 2),
    "half turn": lambda a: moved(a, 0, 0, math.pi),
    "shared edge": lambda a: moved(a, _uniform(-1, 1, len(a)), _signs(len(a))),
    "shared corner": lambda a: moved(a, _signs(len(a)), _signs(len(a))),
    "slid along": lambda a: moved(a, _uniform(-1, 1, len(a)), 0.0),
    "slid across": lambda a: moved(a, 0.0, _uniform(-1, 1, len(a)), math.pi),
    "1e-6 apart": lambda a: moved(a, 0, 0, _uniform(-2e-6, 2e-6, len(a))),
    "1e-6 apart and slid": lambda a: moved(a, _uniform(-1, 1, len(a)), 0.0, 1e-6),
    "1e-3 apart": lambda a: moved(a, *_uniform(-1, 1, 2, len(a)), _uniform(-2e-3, 2e-3, len(a))),
    "inside": lambda a: moved(a, *_uniform(-0.2, 0.2, 2, len(a)), 0.0, 0.5),
    "inside, at a corner": lambda a: moved(a, 0.25, 0.25, 0.0, 0.5),
    "around": lambda a: moved(a, 0, 0, _uniform(-3, 3, len(a)), 40.0),
    "zero side": _flattened,
}
KINDS = {
    "ordinary": lambda a: a,
    "upright": lambda a: torch.cat([a[:, :4].round(), a[:, 4:].round() * math.pi / 2], 1),
    "1 x 1000": lambda a: torch.cat(
        [a[:, :2], torch.tensor([1, 1000]).expand(len(a), 2), a[:, 4:]], 1
    ),
    "1000 x 1": lambda a: KINDS["1 x 1000"](a)[:, [0, 1, 3, 2, 4]],
    "small, at 1e4": lambda a: (
        a * torch.tensor([1, 1, 0.1, 0.1, 1]) + torch.tensor([1e4, 1e4, 0, 0, 0])
    ),
}


def hard_pairs(n, fmt, dtype=torch.float32):
    """`[kinds, partners, n, numbers]` twice."""
    first = torch.stack([kind(scattered(n)) for kind in KINDS.values()])
    second = torch.stack([torch.stack([make(a) for make in PARTNERS.values()]) for a in first])
    return in_format(first[:, None].expand_as(second), fmt, dtype), in_format(second, fmt, dtype)
