"""Non-maximum suppression in plain torch: the CPU path and the definition.

A *group* is one label in one image. All boxes go into one queue, group after group and best first
within each, so that neither many images nor many labels mean many small operations.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tkernels.ops.boxes.checks import NMS_EPS
from tkernels.ops.boxes.reference import box_iou

_TILE = 192  # boxes decided at a time
_SLAB = 1024  # kept boxes that a tile meets at a time; their overlaps then stay in cache

Overlapping = Callable[[Tensor, Tensor], Tensor]


def nms(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    mask: Tensor | None,
    iou_threshold: float,
    max_out: int | None,
    fmt: str,
    mode: str,
) -> tuple[Tensor, Tensor]:
    def overlapping(a: Tensor, b: Tensor) -> Tensor:
        iou = box_iou(a, b, None, NMS_EPS, fmt, mode, "pairwise", None)
        return iou > torch.tensor(iou_threshold, dtype=torch.float64).to(iou.dtype)

    valid = ~scores.isnan() if mask is None else ~scores.isnan() & mask
    labels = torch.tensor(0) if labels is None else labels
    *batch, n = shape = torch.broadcast_shapes(boxes.shape[:-1], valid.shape, labels.shape)
    images, limit = math.prod(batch), n if max_out is None else max_out
    scores, valid, labels = (x.expand(shape).reshape(images, n) for x in (scores, valid, labels))

    boxes = boxes.expand(*shape, -1).reshape(images, n, boxes.shape[-1])
    order = scores.masked_fill(~valid, -math.inf).argsort(dim=1, descending=True, stable=True)
    valid = valid.gather(1, order)
    for leading in _growing(2 * limit + _TILE, n):  # a box is decided by better ones alone
        at = order[:, :leading]
        kept = _kept(boxes, at, labels.gather(1, at), valid[:, :leading], limit, overlapping)
        if not ((kept.sum(1) < limit) & valid[:, leading:].any(1)).any():
            break

    position = kept.cumsum(1) - 1
    kept &= position < limit
    indices = torch.full((images, limit), -1)
    indices[kept.nonzero()[:, 0], position[kept]] = at[kept]
    return indices.view(*batch, limit), kept.sum(1).view(batch)


def _growing(start: int, end: int) -> Iterator[int]:
    while 4 * start < end:
        yield start
        start *= 4
    yield end


def _kept(
    boxes: Tensor,
    order: Tensor,
    labels: Tensor,
    valid: Tensor,
    limit: int,
    overlapping: Overlapping,
) -> Tensor:
    """Whether each box is kept. The result is in order of rank, as `labels` and `valid` are."""
    labels, rank = labels.sort(dim=1, stable=True)
    opens_group = torch.ones_like(valid)
    opens_group[:, 1:] = labels[:, 1:] != labels[:, :-1]
    image, place = valid.gather(1, rank).nonzero(as_tuple=True)
    rank, group = rank[image, place], image * order.shape[1] + opens_group.cumsum(1)[image, place]
    kept = torch.zeros_like(valid)
    kept[image, rank] = _sweep(boxes[image, order[image, rank]], group, limit, overlapping)
    return kept


def _sweep(queue: Tensor, group: Tensor, limit: int, overlapping: Overlapping) -> Tensor:
    """Which boxes the serial rule keeps. It may skip the rest of a group that has kept `limit`."""
    kept = torch.zeros(len(queue), dtype=torch.bool)
    start = 0
    while start < len(queue):
        first, end = (
            int(torch.searchsorted(group, group[start], side=side)) for side in ("left", "right")
        )
        earlier = kept[first:start].nonzero()[:, 0] + first
        if len(earlier) >= limit:
            start = end
            continue
        tile = torch.arange(start, min(start + _TILE, len(queue)))
        for slab in earlier.split(_SLAB) if len(earlier) else ():
            tile = tile[~overlapping(queue[tile], queue[slab]).any(1) | (tile >= end)]
        together = group[tile, None] == group[tile]
        kept[tile] = _suppress((overlapping(queue[tile], queue[tile]) & together).tril(-1))
        start += _TILE
    return kept


def _suppress(dropped_by: Tensor) -> Tensor:
    """Keep what no kept box drops, until that is stable. Pass k decides the k-th box for good."""
    kept, before = ~dropped_by.any(1), torch.ones(len(dropped_by), dtype=torch.bool)
    while not torch.equal(kept, before):
        kept, before = ~(dropped_by & kept).any(1), kept
    return kept
