"""Whole steps of detectors outside their networks, and the operators that only those use."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.inputs.boxes import random_boxes

from .. import headless
from ..results import COMPILED
from ..rivals import dense_heads
from ..targets import Goal, Leaner, Speedup
from ..workload import BOTH, GPU, Contender, Inputs, Workload, and_compiled
from . import scenes

_workload = functools.partial(Workload, family="detection")

STEP = Goal("A detector's step outside its network, batch 8", (Speedup(10, ("stock",), "wall"),))
TASK_ALIGNED = Goal(
    "`assign_task_aligned`, YOLO at 640, batch 8",
    (Speedup(8, ("torch",), "wall"), Leaner(10, "torch")),
)

_SHAPES = ((4, 3), (3, 4), (3, 2), (1, 1), (2, 3), (16, 9), (4, 3), (5, 4))  # width to height

# For training and then inference: the most launches, which is a quarter of the stock model's
# operators or for R-CNN's training a half, and the most syncs.
_LIMITS = {
    ("retinanet", 640): ((294, 0), (462, 1)),
    ("fcos", 640): ((209, 0), (352, 1)),
    ("ssdlite", 320): ((190, 0), (2478, 1)),
    ("faster-rcnn", 640): ((689, 45), (173, 2)),
}


def workloads() -> Iterator[Workload]:
    for (name, side), both in _LIMITS.items():
        steps = training(name, side), inference(name, side)
        for step, (launches, syncs) in zip(steps, both, strict=True):
            yield step.within(launches=launches, syncs=syncs)
    yield task_aligned("yolo", 640, scenes.counts(8), goal=TASK_ALIGNED, quick=BOTH)
    yield task_aligned("crowd", 640, (300,) * 4)
    for dtype in (torch.float32, torch.bfloat16):
        yield focal_loss(76_725, dtype)


def _images(side: int, count: int) -> list[Tensor]:
    """Of several shapes, and a little smaller than the model wants."""
    sides = [[side * 7 * n // (8 * max(shape)) for n in shape] for shape in _SHAPES[:count]]
    return [torch.rand(3, height, width) for width, height in sides]


def _step(name: str, phase: str, run: Any, **rest: Any) -> Workload:
    return _workload(
        name=f"{name}/{phase}",
        run=functools.partial(run, True),
        rivals=(Contender("stock", functools.partial(run, False), "torchvision"),),
        sums=True,
        breaks_ties=True,
        goal=STEP,
        form=phase,
        is_step=True,
        capturable=False,
        quick=GPU if name in ("ssdlite", "fcos") else (),
        **rest,
    )


def training(name: str, side: int, lengths: tuple[int, ...] = scenes.counts(8)) -> Workload:
    """From the transform to the gradients of the predictions."""

    def inputs() -> Inputs:
        images = _images(side, len(lengths))
        targets = [
            {
                "boxes": random_boxes(n, sides=(0.05, 0.6)) * torch.tensor(x.shape[:0:-1] * 2),
                "labels": torch.randint(1, headless.CLASSES, (n,)),
            }
            for x, n in zip(images, lengths, strict=True)
        ]
        return *headless.predictions(name, side, len(images)), images, targets, torch.ones(())

    def run(is_accelerated: bool, *inputs: Any) -> Tensor:
        losses = headless.step(name, side, is_accelerated, inputs[:-2], *inputs[-2:])
        return torch.stack([*losses.values()]).sum()

    with torch.device("meta"):
        differentiated = len(headless.predictions(name, side, 1))
    return _step(name, "training", run, inputs=inputs, backward=differentiated)


def _in_any_order(detections: list[dict[str, Tensor]], *inputs: Any) -> list[Tensor]:
    """Scores that differ in their last bit may swap places between devices."""
    return [each[name].sort(0).values for each in detections for name in sorted(each)]


def inference(name: str, side: int, count: int = 8) -> Workload:
    def inputs() -> Inputs:
        return headless.predictions(name, side, count), _images(side, count)

    def run(is_accelerated: bool, outputs: list[Tensor], images: list[Tensor]) -> Any:
        return headless.step(name, side, is_accelerated, outputs, images, None)

    return _step(name, "inference", run, inputs=inputs, observe=_in_any_order)


def task_aligned(case: str, side: int, lengths: tuple[int, ...], **rest: Any) -> Workload:
    def inputs() -> Inputs:
        cells = [
            torch.tensor(
                [
                    ((x + 0.5) * n, (y + 0.5) * n, n)
                    for y in range(side // n)
                    for x in range(side // n)
                ]
            )
            for n in (8, 16, 32)
        ]
        points, strides = (x.contiguous() for x in torch.cat(cells).split(2, 1))
        real, shape = scenes.mask(lengths), (len(lengths), len(points))
        gt = random_boxes(*real.shape, sides=(0.01, 0.6 if len(real[0]) < 100 else 0.1)) * side
        reach = (0.5 + torch.rand(*shape, 4) * 8) * strides
        boxes = torch.cat([points - reach[..., :2], points + reach[..., 2:]], -1)
        return gt, torch.randint(80, real.shape), points, boxes, torch.rand(*shape, 80), real

    return _workload(
        name=f"assign_task_aligned/{case}",
        inputs=inputs,
        run=lambda *x: tuple(tkernels.assign_task_aligned(*x[:-1], min_side=16, gt_mask=x[-1])),
        rivals=(
            Contender("torch", functools.partial(dense_heads.task_aligned, selects=True)),
            Contender(COMPILED, functools.partial(dense_heads.task_aligned, selects=False)),
        ),
        sums=True,  # a sixth power magnifies roundings
        limits={"launches": 4, "scratch_bytes": 8 * len(lengths) * max(lengths)},
        **rest,
    )


def focal_loss(anchors: int, dtype: torch.dtype) -> Workload:
    def inputs() -> Inputs:
        labels = torch.randint(91, (8, anchors)).where(torch.rand(8, anchors) < 0.002, -1)
        return (torch.randn(8, anchors, 91) - 4.6).to(dtype), labels, torch.ones(8)

    return _workload(
        name="focal_loss/retinanet-backward",
        dtype=dtype,
        inputs=inputs,
        run=tkernels.focal_loss,
        rivals=and_compiled(Contender("torchvision", dense_heads.focal_loss, "torchvision")),
        backward=1,
        sums=True,
        limits={"launches": 3},
    )
