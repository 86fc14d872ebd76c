"""Overlap matrices, box losses, target assignment and NMS."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.inputs.boxes import random_boxes

from .. import excerpts
from ..results import COMPILED
from ..rivals import boxes as rivals
from ..rivals import excuses
from ..targets import Goal, Share, Speedup
from ..workload import BOTH, GPU, Inputs, Workload, and_compiled
from . import scenes
from .scenes import RETINANET, ROI_HEADS, RPN, SSD300, Detector

_workload = functools.partial(Workload, family="boxes")
_TORCHVISION = ("torchvision",)

MATRIX = Goal(
    "`box_iou`, 4,096 x 8,732 and 8,401",
    (Share(0.9), Speedup(10, _TORCHVISION), Speedup(1.2, (COMPILED,))),
)
RETINANET_ASSIGNMENT = Goal(
    "`assign_boxes`, RetinaNet, batch 8, padded",
    (Speedup(50, _TORCHVISION), Speedup(5, (COMPILED,))),
)
LISTS_ASSIGNMENT = Goal(
    "`assign_boxes`, RetinaNet, batch 8, from lists", (Speedup(20, _TORCHVISION, "wall"),)
)
SSD_ASSIGNMENT = Goal("`assign_boxes`, SSD300, batch 32, padded", (Speedup(50, _TORCHVISION),))
LOSS = Goal("GIoU loss with backward, 2,000 pairs", (Speedup(8, _TORCHVISION, "wall"),))
NMS = Goal("`nms`, 16 x 5,000 boxes, 80 classes", (Speedup(5, _TORCHVISION, "wall"),))

_ONE_LAUNCH = {"launches": 1, "scratch_bytes": 0}
_IOU_LIMITS = {**_ONE_LAUNCH, "store_bits": 128, "instructions": 36}
_PREFIXES = {"iou": "", "giou": "generalized_", "diou": "distance_", "ciou": "complete_"}


def workloads() -> Iterator[Workload]:
    yield from _matrices()
    yield from _gradients()
    yield from _assignments()
    yield from _suppressions()


def _random(rows: int, cols: int, **options: Any) -> Inputs:
    return random_boxes(rows, **options) * 800, random_boxes(cols, **options) * 800


def _against_anchors(detector: Detector, count: int) -> Inputs:
    return detector.ground_truth([count])[0], detector.anchors()


def matrix(case: str, inputs: Callable[[], Inputs], mode: str = "iou", **rest: Any) -> Workload:
    rival = rivals.IOF if mode == "iof" else rivals.torchvision(f"{_PREFIXES[mode]}box_iou")
    return _workload(
        name=f"box_iou/{case}",
        inputs=inputs,
        run=functools.partial(tkernels.box_iou, mode=mode),
        rivals=and_compiled(rival),
        **{"ceiling": "fill", "limits": _ONE_LAUNCH, "excerpt": excerpts.of_rows, **rest},
    )


def _matrices() -> Iterator[Workload]:
    for cols in (8732, 8401):
        for overlaps, sides in (("sparse", (0.03, 0.3)), ("dense", (0.51, 0.9))):
            inputs = functools.partial(_random, 4096, cols, sides=sides)
            yield matrix(f"{overlaps}-{cols}", inputs, goal=MATRIX, limits=_IOU_LIMITS, quick=GPU)
    retinanet = functools.partial(_against_anchors, RETINANET, 40)
    yield matrix("retinanet", retinanet, limits=_IOU_LIMITS, quick=BOTH)
    for mode in ("iof", "giou", "diou", "ciou"):
        yield matrix(f"retinanet-{mode}", retinanet, mode)
    yield matrix("tall", functools.partial(_random, 200_000, 7))
    yield matrix("small-batches", lambda: (random_boxes(4096, 20), random_boxes(4096, 30)))
    for rows in (4, 16, 64, 512, 4096, 16384):
        inputs = functools.partial(_against_anchors, SSD300, rows)
        yield matrix("ssd300-rows", inputs, size=rows, quick=BOTH if rows <= 512 else GPU)


def _pairs(count: int) -> Inputs:
    target = random_boxes(count) * 800
    return target + torch.randn(count, 4).clamp(-2, 2) * 5, target, torch.ones(())


def _loss(mode: str, count: int, **rest: Any) -> Workload:
    rival = rivals.torchvision(f"{_PREFIXES[mode]}box_iou_loss", reduction="sum")
    return _workload(
        name=f"box_iou_loss/{mode}-backward",
        size=count,
        inputs=functools.partial(_pairs, count),
        run=functools.partial(tkernels.box_iou_loss, mode=mode, reduction="sum"),
        rivals=and_compiled(rival),
        backward=1,
        sums=True,
        limits={"launches": 3},  # one each way, and the sum
        **rest,
    )


def _gradients() -> Iterator[Workload]:
    yield _loss("giou", 2000, goal=LOSS, quick=BOTH)
    for count in (82, 50_000, 2_000_000):
        yield _loss("giou", count, quick=GPU)
    yield _loss("ciou", 1600)
    rows, cols = 1024, 8732
    for case, mode in (("backward", "iou"), ("backward-giou", "giou")):
        yield matrix(
            case,
            lambda: (*_random(rows, cols), torch.randn(rows, cols)),
            mode,
            backward=2,
            sample=lambda: (*_random(64, cols), torch.randn(64, cols)),
            sums=True,
            excerpt=lambda *_: None,  # each gradient of `b` is a sum over all the rows
            ceiling="copy",
            limits={"scratch_bytes": rows * cols - 1},  # no matrix, even of bytes
        )


def _excuse(
    detector: Detector, actual: Tensor, expected: Tensor, gt: list[Tensor], anchors: Tensor
) -> str | None:
    scores = (rivals.iou(boxes, anchors) for boxes in gt)
    return excuses.of_matcher(actual, expected, scores, detector.rule, excuses.ROUNDING)


def assignment(
    case: str, detector: Detector, lengths: tuple[int, ...], gt: Callable[[], Tensor] | None = None
) -> Workload:
    high, low, force = detector.rule

    def inputs() -> Inputs:
        boxes = detector.ground_truth(lengths) if gt is None else gt()
        return boxes, detector.anchors(), scenes.mask(lengths), lengths

    def run(gt: Tensor, anchors: Tensor, mask: Tensor, lengths: object) -> Tensor:
        return tkernels.assign_boxes(
            gt, anchors, high, low, force=force, force_above=-math.inf, gt_mask=mask
        ).indices

    return _workload(
        name=f"assign_boxes/{case}",
        inputs=inputs,
        run=run,
        rivals=rivals.assignment(*detector.rule),
        observe=lambda rows, gt, anchors, *_: rivals.stacked(rows, len(anchors)),
        excuse=lambda actual, expected, *padded: _excuse(
            detector, actual, expected, *rivals.unpad(*padded)
        ),
        limits={"launches": 5 if force == "bipartite" else 3},
        form="padded",
    )


def _from_lists(case: str, detector: Detector, images: int, own_anchors: bool) -> Workload:
    """A tensor of boxes for each image, and of anchors too if `own_anchors`, as in torchvision.

    The figures include what lists cost, however many images there are: a `cat` and the mask's copy
    from the host, and a stack for the anchors.
    """
    lengths = scenes.counts(images)
    high, low, force = detector.rule

    def inputs() -> Inputs:
        padded, anchors = detector.ground_truth(lengths), detector.anchors()
        gt = [boxes[:length].clone() for boxes, length in zip(padded, lengths, strict=True)]
        return gt, [anchors.clone() for _ in gt] if own_anchors else anchors

    def run(gt: list[Tensor], anchors: Tensor | list[Tensor]) -> Tensor:
        rule: dict[str, Any] = {"force": force, "force_above": -math.inf}
        return tkernels.assign_boxes(gt, anchors, high, low, **rule).indices

    def excuse(actual: Tensor, expected: Tensor, gt: list[Tensor], anchors: Any) -> str | None:
        return _excuse(detector, actual, expected, gt, anchors[0] if own_anchors else anchors)

    return _workload(
        name=f"assign_boxes/{case}-lists",
        inputs=inputs,
        run=run,
        rivals=(rivals.assignment_from_lists(*detector.rule),),
        observe=lambda rows, *_: torch.stack(list(rows)),
        excuse=excuse,
        limits={"launches": 11 if own_anchors else 10},
        form="lists of boxes and anchors" if own_anchors else "a list of boxes",
        capturable=False,
    )


def _assignments() -> Iterator[Workload]:
    retinanet = assignment("retinanet", RETINANET, scenes.counts(8))
    retinanet = retinanet.within(issued=7.45e6, sectors_read=1.875e6)
    yield replace(retinanet, goal=RETINANET_ASSIGNMENT, quick=GPU)
    lists = _from_lists("retinanet", RETINANET, 8, own_anchors=True)
    yield replace(lists, goal=LISTS_ASSIGNMENT, quick=GPU)
    ssd300 = assignment("ssd300", SSD300, scenes.counts(32)).within(issued=3.42e6)
    yield replace(ssd300, goal=SSD_ASSIGNMENT, quick=BOTH)
    yield assignment("rpn", RPN, scenes.counts(8))
    yield assignment("roi-heads", ROI_HEADS, scenes.counts(8))
    paddle = SSD300._replace(rule=(0.5, 0.5, "bipartite"))
    yield assignment("ssd300-bipartite", paddle, scenes.counts(32))
    for images in (8, 64):
        yield replace(_from_lists("ssd300", SSD300, images, own_anchors=False), size=images)
    shuffled = RETINANET._replace(anchors=lambda: scenes.shuffled(RETINANET.anchors()))
    yield assignment("retinanet-shuffled", shuffled, scenes.counts(8)).within(issued=37.1e6)
    crowd = _among_random_anchors(500_000).within(scratch_bytes=32e6, issued=19.0e6)
    yield replace(crowd, sample=_among_random_anchors(4096).inputs, judged_by_cpu_path=True)
    for count in (1, 8, 64, 512):
        one_image = assignment("retinanet-boxes", RETINANET, (count,))
        yield replace(one_image, size=count, quick=GPU, judged_by_cpu_path=count > 64)


def _among_random_anchors(count: int) -> Workload:
    detector = RETINANET._replace(anchors=lambda: RETINANET.pixels(random_boxes(count)))
    return assignment("crowd", detector, (2000,))


def _detections(images: int, count: int) -> Inputs:
    """Ten candidates an object. Whole pixels survive torchvision's offset for each class."""
    objects = random_boxes(images, count // 10).repeat_interleave(10, 1) * 800
    labels = torch.randint(80, (images, count // 10)).repeat_interleave(10, 1)
    scores = torch.rand(images, count).argsort(1) / count  # no ties
    return (objects + 10 + torch.rand_like(objects) * 20).round(), scores, labels


def _around_objects(objects: int, count: int, classes: int) -> Inputs:
    """A detector's best guesses at a few objects. Three in ten take a class at random."""
    source = torch.randint(objects, (1, count))
    boxes = RETINANET.ground_truth([objects])[0, source]
    sides = (boxes[..., 2:] - boxes[..., :2]).repeat(1, 1, 2)
    guessed = torch.rand(1, count) < 0.3
    labels = torch.randint(classes, (1, count)).where(guessed, source % min(classes, 5))
    scores = torch.rand(1, count).argsort(1) / count
    return (boxes + sides * 0.2 * (torch.rand_like(boxes) - 0.5)).round(), scores, labels


def _nms(
    case: str, inputs: Callable[[], Inputs], max_out: int | None = None, **rest: Any
) -> Workload:
    def run(boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        return tkernels.nms(boxes, scores, 0.5, labels=labels, max_out=max_out).indices

    return _workload(
        name=f"nms/{case}",
        inputs=inputs,
        run=run,
        rivals=(rivals.nms(0.5),),
        observe=lambda rows, boxes, *_: rivals.stacked(rows, boxes.shape[1])[:, :max_out],
        **rest,
    )


def _suppressions() -> Iterator[Workload]:
    batch, two = (functools.partial(_detections, images, 5000) for images in (16, 2))
    yield _nms("retinanet", batch, sample=two, goal=NMS, quick=GPU)
    for count in (100, 1000, 5000, 20_000, 100_000):
        quick = BOTH if count <= 5000 else ()
        sample = functools.partial(_detections, 1, 20_000) if count > 20_000 else None
        inputs = functools.partial(_detections, 1, count)
        yield _nms("one-image", inputs, size=count, sample=sample, quick=quick)
    many_classes = _nms("80-classes", functools.partial(_around_objects, 40, 5000, 80))
    yield many_classes.within(issued=2.55e6, path=19_000)
    yield _nms("one-class", functools.partial(_around_objects, 400, 5000, 1)).within(issued=8.27e6)
    yield _nms("few-kept", functools.partial(_detections, 1, 100_000), 300).within(launches=16)
    yield _nms("few-objects", functools.partial(_around_objects, 40, 100_000, 1), 300)
