"""Rotated boxes, at the sizes of aerial images as DOTA's are cropped."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tkernels

from .. import excerpts
from ..rivals import boxes as upright
from ..rivals import rotated as rivals
from ..targets import Goal, Speedup
from ..workload import BOTH, GPU, Contender, Inputs, Workload, and_compiled

_workload = functools.partial(Workload, family="boxes", form="rotated")
_FMT, _SIDE = "cxcywhr", 1024

MATRIX = Goal(
    "Rotated `box_iou`, 500 x 200,000", (Speedup(3, ("torchvision",)), Speedup(10, ("torch",)))
)
NMS = Goal("Rotated `nms`, 30,000 boxes", (Speedup(10, ("torch",), "wall"),))


def workloads() -> Iterator[Workload]:
    yield matrix("dota", 500, 200_000, goal=MATRIX, quick=GPU)
    yield matrix("proposals", 50, 2000, quick=BOTH)
    yield assignment(500, 200_000)
    yield loss(2000)
    yield suppression(30_000, goal=NMS, quick=GPU)


def objects(count: int) -> Tensor:
    """Mostly vehicles and ships of 10 to 40 pixels, and a few of up to 200."""
    length = 10 * 20 ** torch.rand(count, 1) ** 2
    sides = length * torch.cat([torch.ones(count, 1), 0.2 + 0.8 * torch.rand(count, 1)], 1)
    return torch.cat([torch.rand(count, 2) * _SIDE, sides, torch.rand(count, 1) * 180 - 90], 1)


def anchors(count: int) -> Tensor:
    """The first so many of RetinaNet's: upright, nine to a cell, level after level."""
    levels = []
    for stride in (8, 16, 32, 64, 128, 16):  # and one more, to make up any number
        steps = (torch.arange(_SIDE // stride) + 0.5) * stride
        y, x, ratio, octave = torch.cartesian_prod(steps, steps, *torch.arange(3.0).repeat(2, 1)).T
        side, stretch = 4 * stride * 2 ** (octave / 3), 2 ** (ratio / 2 - 0.5)
        levels.append(torch.stack([x, y, side / stretch, side * stretch, 0 * x], 1))
    return torch.cat(levels)[:count].clone()


def _guesses(boxes: Tensor) -> Tensor:
    noise, sides = torch.randn_like(boxes).clamp(-2, 2), boxes[:, 2:4]
    moved = boxes[:, :2] + 0.1 * noise[:, :2] * sides.amin(1, keepdim=True)
    return torch.cat([moved, sides * (1 + 0.1 * noise[:, 2:4]), boxes[:, 4:] + 5 * noise[:, 4:]], 1)


def _scene(n_objects: int, n_anchors: int) -> Inputs:
    return objects(n_objects), anchors(n_anchors)


def matrix(case: str, rows: int, cols: int, **rest: Any) -> Workload:
    return _workload(
        name=f"box_iou/rotated-{case}",
        inputs=functools.partial(_scene, rows, cols),
        sample=functools.partial(_scene, min(rows, 32), min(cols, 20_000)),
        run=functools.partial(tkernels.box_iou, fmt=_FMT),
        rivals=(rivals.MATRIX, rivals.TORCHVISION),
        excerpt=excerpts.of_rows,
        sums=True,
        ceiling="fill",
        limits={"launches": 1, "scratch_bytes": 0, "store_bits": 128},
        **rest,
    )


def assignment(rows: int, cols: int) -> Workload:
    """Judged by the best overlaps: an object inside several anchors ties but for rounding."""
    return _workload(
        name="assign_boxes/rotated-dota",
        inputs=functools.partial(_scene, rows, cols),
        sample=functools.partial(_scene, rows, min(cols, 20_000)),
        run=lambda gt, anchors: tkernels.assign_boxes(gt, anchors, 0.5, 0.4, fmt=_FMT).scores,
        rivals=(Contender("torch", lambda *pair: rivals.MATRIX.run(*pair).max(0).values),),
        sums=True,
        limits={"launches": 1, "scratch_bytes": 8 * cols},  # the indices, which are not returned
    )


def loss(count: int) -> Workload:
    def inputs() -> Inputs:
        return _guesses(target := objects(count)), target, torch.ones(count)

    return _workload(
        name="box_iou_loss/rotated-backward",
        inputs=inputs,
        run=functools.partial(tkernels.box_iou_loss, fmt=_FMT, mode="iou", eps=0),
        rivals=and_compiled(Contender("torch", lambda *pair: 1 - rivals.aligned(*pair))),
        backward=1,
        sums=True,
        limits={"launches": 2},
    )


def suppression(count: int, **rest: Any) -> Workload:
    def inputs(count: int) -> Inputs:
        """Twenty candidates an object."""
        boxes = _guesses(objects(count // 20).repeat_interleave(20, 0))
        return boxes, torch.rand(count).argsort() / count

    return _workload(
        name="nms/rotated-dota",
        inputs=functools.partial(inputs, count),
        sample=functools.partial(inputs, min(count, 5000)),
        run=lambda boxes, scores: tkernels.nms(boxes, scores, 0.1, fmt=_FMT).indices[None],
        rivals=(Contender("torch", lambda boxes, scores: [rivals.nms(boxes, scores, 0.1)]),),
        observe=lambda rows, boxes, _: upright.stacked(rows, len(boxes)),
        limits={"scratch_bytes": 100 * 30_000},
        **rest,
    )
