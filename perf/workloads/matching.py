"""Greedy, argmax and optimal matching on stored scores."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import tkernels
from tkernels.inputs.boxes import random_boxes

from ..results import COMPILED
from ..rivals import excuses
from ..rivals import matching as rivals
from ..rivals.boxes import iou, stacked
from ..targets import Goal, Speedup
from ..workload import BOTH, GPU, Contender, Inputs, Workload
from . import scenes
from .scenes import RETINANET, SSD300, Detector

_workload = functools.partial(Workload, family="matching")

DETR_COSTS = Path(__file__).with_name("detr_costs.npz")
"""By `tools.detr_costs`: `[layers, targets of all images, queries]`, and the targets of each."""

_GREEDY_RIVALS = (
    Contender("torch in rounds", rivals.greedy_in_rounds),
    Contender("torch serially", rivals.greedy_serially),
)
GREEDY = Goal(
    "`bipartite_match`, SSD300, batch 32",
    (Speedup(20, tuple(rival.name for rival in _GREEDY_RIVALS), "wall"),),
)
OPTIMAL = Goal("`linear_assignment`, 48 x 300 x up to 40", (Speedup(5, ("SciPy",), "wall"),))
BATCHED = Goal(
    "`linear_assignment`, 208 problems of 300 x 100, 300 and 600",
    (Speedup(2, ("torch-linear-assignment",)),),
)


def workloads() -> Iterator[Workload]:
    yield from _greedies()
    yield from _argmaxes()
    yield from _optimals()
    yield from map(batched, (100, 300, 600))
    yield _tracking("none-lost", 0)
    yield _tracking("half-lost", 250).within(path=1.5 * 69_000)  # of the path with them masked


def _greedies() -> Iterator[Workload]:
    ssd300 = functools.partial(_overlaps, SSD300, scenes.counts(32))
    yield _greedy("ssd300", ssd300, goal=GREEDY, quick=GPU).within(issued=2.43e6)
    equal, fewer = (functools.partial(_square, torch.ones, side) for side in (1000, 300))
    yield _greedy("all-equal", equal, sample=fewer, quick=GPU)
    yield _workload(
        name="bipartite_match/map",
        inputs=_detections_against_truth,
        run=lambda iou, mask: tkernels.bipartite_match(iou, 0.5, order="rows", col_mask=mask)[0],
        rivals=(Contender("torch serially", functools.partial(rivals.rows_in_turn, at=0.5)),),
    )
    for side in (16, 64, 256, 1024, 4096):
        inputs = functools.partial(_square, torch.rand, side)
        yield _greedy("uniform", inputs, size=side, quick=BOTH if side <= 256 else ())


def _argmaxes() -> Iterator[Workload]:
    yield _argmax("retinanet", RETINANET, (40,), quick=BOTH)
    yield _argmax("ssd300", SSD300, scenes.counts(32), quick=GPU)
    for rows in (1, 8, 64, 512):
        sample = functools.partial(_overlaps, SSD300, (rows,)) if rows > 8 else None
        yield _argmax("retinanet-rows", RETINANET, (rows,), size=rows, sample=sample, quick=GPU)


def _overlaps(detector: Detector, lengths: tuple[int, ...]) -> Inputs:
    return iou(detector.ground_truth(lengths), detector.anchors()), scenes.mask(lengths)


def _detections_against_truth() -> Inputs:
    """For each of 32 images, 300 detections scattered around its objects."""
    lengths = scenes.counts(32)
    truth = RETINANET.ground_truth(lengths)
    found = truth[:, torch.randint(max(lengths), (300,))] + torch.randn(32, 300, 4) * 15
    return torch.stack([*map(iou, found, truth)]), scenes.mask(lengths)


def _square(fill: Callable[..., Tensor], side: int) -> Inputs:
    return fill(1, side, side), scenes.mask([side])


def _greedy(case: str, inputs: Callable[[], Inputs], **rest: Any) -> Workload:
    return _workload(
        name=f"bipartite_match/{case}",
        inputs=inputs,
        run=lambda score, mask: tkernels.bipartite_match(score, row_mask=mask).row_to_col,
        rivals=_GREEDY_RIVALS,
        **rest,
    )


def _argmax(case: str, detector: Detector, lengths: tuple[int, ...], **rest: Any) -> Workload:
    high, low, force = detector.rule

    def run(score: Tensor, mask: Tensor) -> Tensor:
        return tkernels.argmax_match(
            score, high, low, force=force, force_above=-math.inf, row_mask=mask
        ).indices

    def unpad(score: Tensor, mask: Tensor) -> Inputs:
        return tuple(image[:length] for image, length in zip(score, lengths, strict=True))

    def loop(*images: Tensor) -> list[Tensor]:
        return list(map(rivals.matcher(high, low, force), images))

    def excuse(actual: Tensor, expected: Tensor, score: Tensor, mask: Tensor) -> str | None:
        return excuses.of_matcher(actual, expected, unpad(score, mask), detector.rule, error=0)

    return _workload(
        name=f"argmax_match/{case}",
        inputs=functools.partial(_overlaps, detector, lengths),
        run=run,
        rivals=(
            Contender("torchvision", loop, "torchvision", unpad),
            Contender(COMPILED, lambda score, mask: rivals.argmax(score, mask, high, low, force)),
        ),
        observe=lambda rows, score, mask: stacked(rows, score.shape[-1]),
        excuse=excuse,
        ceiling="copy" if len(set(lengths)) == 1 else None,  # padding need not be read
        **rest,
    )


def _matching_and_total(col_to_row: Tensor, cost: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """What equal optima share: the columns matched, the number of rows used and the total cost."""
    matched, rows = col_to_row >= 0, col_to_row.clamp(min=0)
    uses = rows.new_zeros(cost.shape[:2]).scatter_add_(1, rows, matched.long())
    total = (cost.gather(1, rows[:, None])[:, 0].double() * matched).sum(1)
    return col_to_row.clamp(max=0), uses.count_nonzero(1), total


def _box_costs(problems: int, queries: int, objects: int) -> Tensor:
    """As in DETR: 5 times the L1 distance of two boxes, less twice their IoU and a class score."""
    guesses, truths = random_boxes(problems, queries), random_boxes(problems, objects)
    distance = (guesses[:, :, None] - truths[:, None]).abs().sum(-1)
    overlap = torch.stack([*map(iou, guesses, truths)])
    return 5 * distance - 2 * overlap - 0.1 * torch.rand_like(distance)


def _trained_costs(problems: int, queries: int, objects: int) -> Tensor:
    with np.load(DETR_COSTS) as stored:
        images = torch.from_numpy(stored["cost"]).float().split(stored["counts"].tolist(), 1)
    costs = [image[layer] for layer in range(len(images[0])) for image in images]
    return pad_sequence(costs, batch_first=True).mT.contiguous().to(torch.get_default_device())


def _optimal(
    case: str, rows: int, lengths: tuple[int, ...],
    costs: Callable[..., Tensor] = torch.rand, **rest: Any,
) -> Workload:  # fmt: skip
    return _workload(
        name=f"linear_assignment/{case}",
        inputs=lambda: (costs(len(lengths), rows, max(lengths)), scenes.mask(lengths), lengths),
        run=lambda cost, mask, _: tkernels.linear_assignment(cost, col_mask=mask).col_to_row,
        rivals=rivals.OPTIMAL,
        observe=_matching_and_total,
        limits={"launches": 2},
        **rest,
    )


def _optimals() -> Iterator[Workload]:
    """Few or large problems are where the host wins."""
    for problems in (1, 8, 48, 384):
        goal = OPTIMAL if problems == 48 else None
        lengths = scenes.counts(problems) if problems > 1 else (40,)
        quick = BOTH if problems <= 48 else GPU
        yield _optimal("detr-batch", 300, lengths, size=problems, goal=goal, quick=quick)
    yield _optimal("detr-boxes", 300, scenes.counts(8), _box_costs).within(path=4073)
    yield _optimal("crowd-boxes", 300, (250,), _box_costs).within(path=273e3)
    with np.load(DETR_COSTS) as stored:
        lengths = tuple(stored["counts"].tolist()) * len(stored["cost"])
    yield _optimal("detr-trained", 100, lengths, _trained_costs, quick=GPU)
    yield _optimal("aerial-boxes", 5000, (100,), _box_costs)
    for side in (16, 128, 1024):
        square = _optimal("one-square", side, (side,), size=side, quick=GPU)
        yield square.within(path=2.74e6) if side == 1024 else square


def batched(cols: int, rows: int = 300, problems: int = 208) -> Workload:
    """The sizes of torch-linear-assignment's own benchmark."""
    return _workload(
        name=f"linear_assignment/batch-{rows}x{cols}",
        inputs=lambda: (torch.rand(problems, rows, cols),),
        sample=lambda: (torch.rand(4, rows, cols),),
        run=lambda cost: tkernels.linear_assignment(cost).row_to_col,
        rivals=rivals.UNMASKED,
        observe=lambda row_to_col, cost: _matching_and_total(row_to_col, cost.mT),
        goal=BATCHED,
        limits={"launches": 1},
        quick=GPU if cols == 100 else (),
    )


def _tracks_against_detections(lost: int, tracks: int = 500) -> Inputs:
    """1 - IoU. The `lost` tracks have no detection, and as many new objects appear."""
    corners = torch.rand(tracks + lost, 2) * 2000
    boxes = torch.cat([corners, corners + 20 + 40 * torch.rand_like(corners)], 1)
    detections = boxes[lost:] + 3 * torch.randn(tracks, 4)
    return (1 - iou(scenes.shuffled(boxes[:tracks]), scenes.shuffled(detections))[None],)


def _tracking(case: str, lost: int, limit: float = 0.8) -> Workload:
    return _workload(
        name=f"linear_assignment/tracks-{case}",
        inputs=functools.partial(_tracks_against_detections, lost),
        run=lambda cost: tkernels.linear_assignment(cost, limit=limit).row_to_col,
        rivals=(
            Contender("SciPy", functools.partial(rivals.limited_on_host, limit=limit), "scipy"),
        ),
        limits={"launches": 1},
    )
