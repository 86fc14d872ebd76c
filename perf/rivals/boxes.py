"""torchvision's box operators, and assignment as one batched expression for `torch.compile`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..results import COMPILED
from ..workload import Contender, Inputs
from . import matching


def torchvision(function: str, **options: Any) -> Contender:
    def run(*inputs: Tensor) -> Tensor:
        from torchvision import ops

        return getattr(ops, function)(*inputs, **options)

    return Contender("torchvision", run, needs="torchvision")


def _area(x: Tensor) -> Tensor:
    return (x[..., 2] - x[..., 0]) * (x[..., 3] - x[..., 1])


def _shared(a: Tensor, b: Tensor) -> Tensor:
    a = a.unsqueeze(-2)
    width, height = (
        (a[..., i + 2].minimum(b[:, i + 2]) - a[..., i].maximum(b[:, i])).clamp(min=0)
        for i in (0, 1)
    )
    return width * height


def iou(a: Tensor, b: Tensor) -> Tensor:
    """`[..., N, 4]` with `[M, 4]`, by torchvision's arithmetic."""
    shared = _shared(a, b)
    return shared / (_area(a).unsqueeze(-1) + _area(b) - shared)


IOF = Contender("torch", lambda a, b: _shared(a, b) / _area(a).unsqueeze(-1))


def assignment_from_lists(high: float, low: float, force: str) -> Contender:
    """The loop in torchvision's models. The anchors are one tensor, or one for each image."""

    def loop(images: list[Tensor], anchors: Tensor | list[Tensor]) -> list[Tensor]:
        from torchvision.ops import box_iou

        matcher = matching.matcher(high, low, force)
        each = [anchors] * len(images) if isinstance(anchors, Tensor) else anchors
        return [matcher(box_iou(*pair)) for pair in zip(images, each, strict=True)]

    return Contender("torchvision", loop, needs="torchvision")


def unpad(gt: Tensor, anchors: Tensor, mask: Tensor, counts: Sequence[int]) -> Inputs:
    return [boxes[:count] for boxes, count in zip(gt, counts, strict=True)], anchors


def assignment(high: float, low: float, force: str) -> tuple[Contender, ...]:
    """The loop's matcher breaks the graph at every image, so the batched form is compiled."""

    def batched(gt: Tensor, anchors: Tensor, mask: Tensor, counts: Sequence[int]) -> Tensor:
        return matching.argmax(iou(gt, anchors), mask, high, low, force)

    if force == "bipartite":  # torchvision has no such matcher
        return (Contender("torch", batched),)
    loop = replace(assignment_from_lists(high, low, force), prepare=unpad)
    return loop, Contender(COMPILED, batched)


def nms(threshold: float) -> Contender:
    """`batched_nms` loops over the classes above 1,000 boxes on a CPU, and 25,000 on a GPU."""

    def loop(boxes: Tensor, scores: Tensor, labels: Tensor) -> list[Tensor]:
        from torchvision.ops import batched_nms

        return [batched_nms(*image, threshold) for image in zip(boxes, scores, labels, strict=True)]

    return Contender("torchvision", loop, needs="torchvision")


def stacked(rows: Tensor | Sequence[Tensor], length: int) -> Tensor:
    """A loop's results as one tensor, padded with -1."""
    pad = torch.nn.functional.pad
    return torch.stack([pad(row, (0, length - len(row)), value=-1) for row in rows])
