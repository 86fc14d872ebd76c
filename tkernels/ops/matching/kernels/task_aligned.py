"""Task-aligned assignment (TOOD, arXiv 2108.07755), in which boxes pick points.

    pick -> resolve -> cut, if there is a second top-k -> normalise

A box's *candidates* are the points inside it. Few pairs are, so the overlap and the metric are
computed only for tiles that hold one, and nothing is stored for a pair. A pick is one atomic add to
its point's *tally*, which lives in `indices` until it is resolved:

    bit  63 .. 32    31 .. 0
          picks      the sum of the boxes that made them, which for one pick is its box
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.boxes.kernels.measures import Box, load_boxes, load_whole_boxes, overlap
from tkernels.ops.boxes.kernels.rectangles import Rotated
from tkernels.ops.matching import task_aligned_reference
from tkernels.ops.matching.kernels.problems import (
    NONE,
    UNMATCHED,
    Problems,
    beats,
    first_best,
    real_rows,
)
from tkernels.runtime.kernels import address, convert, divide, exact_divide, maximum, program_index
from tkernels.runtime.layout import Divisor

PICK = tl.constexpr(2**32)
EPS = tl.constexpr(task_aligned_reference.EPS)
BAD_LABEL = tl.constexpr("assign_task_aligned: gt_labels must be classes of pred_scores")


class Scene(NamedTuple):
    """The operator's tensors, each a Strided. In `Problems`, rows are boxes and columns points."""

    gt: Any
    labels: Any
    points: Any
    pred_boxes: Any
    pred_scores: Any
    n_classes: Any


class MetricRule(NamedTuple):
    alpha: Any
    beta: Any
    min_side: Any
    measure: Any  # CIoU, or ProbIoU for rotated boxes


class Peaks(NamedTuple):
    """For each box of the batch, the highest overlap and metric among its own points."""

    overlap_ptr: Any
    metric_ptr: Any


class Cuts(NamedTuple):
    """For each box of the batch, the last point that its second top-k keeps, and that metric."""

    metric_ptr: Any
    point_ptr: Any


@triton.jit
def _load_points(scene: Scene, rule: MetricRule, point: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The points' x and y. Where masked, x is NaN, which lies inside no box."""
    ptr = address(scene.points, 0, point[:, None], tl.arange(0, 2)[None, :])
    x, y = tl.split(convert(tl.load(ptr, mask[:, None], 0), rule.alpha.dtype))
    return tl.where(mask, x, float("nan")), y


@triton.jit
def _within(x: tl.tensor, low: tl.tensor, high: tl.tensor, min_side: tl.tensor) -> tl.tensor:
    centre, is_short = (low + high) * 0.5, high - low < min_side
    low = tl.where(is_short, centre - min_side * 0.5, low)
    high = tl.where(is_short, centre + min_side * 0.5, high)
    return (x > low) & (x < high)


@triton.jit
def _in_rotated(gt: Rotated, x: tl.tensor, y: tl.tensor, min_side: tl.tensor) -> tl.tensor:
    """Whether a point lies in a rotated box. Its edges count as inside."""
    box, least = gt.outline, min_side * 0.5
    dx, dy = x - box.x, y - box.y
    along = tl.abs(dx * box.cos + dy * box.sin) <= maximum(box.half_w, least)
    return along & (tl.abs(dy * box.cos - dx * box.sin) <= maximum(box.half_h, least))


@triton.jit
def _is_candidate(gt: Box, x: tl.tensor, y: tl.tensor, rule: MetricRule) -> tl.tensor:
    if rule.measure.is_rotated:
        inside = _in_rotated(gt, x, y, rule.min_side)
    else:
        inside = _within(x, gt.x1, gt.x2, rule.min_side) & _within(y, gt.y1, gt.y2, rule.min_side)
    return inside


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def _label(scene: Scene, image: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The class as an index, and whether it is one. Labels may be floats."""
    label = convert(tl.load(address(scene.labels, image, 0, row), mask, 0), tl.float64)
    is_class = (label >= 0) & (label < scene.n_classes) & (label == tl.floor(label))
    return tl.where(is_class, label, 0).to(image.dtype), is_class


@triton.jit
def _overlap(gt: Box, pred: Box, rule: MetricRule) -> tl.tensor:
    """The overlap, with 0 for a negative value or NaN."""
    return tl.maximum(overlap(gt, pred, rule.measure), 0.0)


@triton.jit
def _metric(
    scene: Scene,
    rule: MetricRule,
    image: tl.tensor,
    point: tl.tensor,
    label: tl.tensor,
    iou: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """`score**alpha * iou**beta`, or 0 where that is NaN or masked."""
    score = convert(tl.load(address(scene.pred_scores, image, point, label), mask, 0), iou.dtype)
    metric = libdevice.pow(score, rule.alpha) * libdevice.pow(iou, rule.beta)
    return tl.where(mask & (metric > 0), metric, 0.0)


@triton.jit
def _free_slots(count: tl.tensor, rule: MetricRule, SLOTS: tl.constexpr) -> tl.tuple:
    """The metrics and points of an empty top-`count`.

    Each slot starts with metric 0 and a negative point of its own. Slots beyond `count` get an
    infinite metric, so nothing ever replaces them.
    """
    slot = tl.arange(0, SLOTS)
    return tl.where(slot < count, 0.0, float("inf")).to(rule.alpha.dtype), -1 - slot


@triton.jit
def _last_of(kept: tl.tensor, kept_points: tl.tensor, worst: tl.tensor) -> tl.tensor:
    """The kept point that ranks last, given the worst metric."""
    return tl.max(tl.where(kept == worst, kept_points, -NONE))


@triton.jit
def _keep_best(
    kept: tl.tensor, kept_points: tl.tensor, metric: tl.tensor, point: tl.tensor
) -> tl.tuple:
    """Swaps a tile's best points for the worst kept. Among equals, those kept come earlier."""
    worst = tl.min(kept)
    best, best_point = first_best(metric, point, metric > worst)
    while best_point != NONE:
        leaves = kept_points == _last_of(kept, kept_points, worst)
        kept, kept_points = tl.where(leaves, best, kept), tl.where(leaves, best_point, kept_points)
        metric, worst = tl.where(point == best_point, 0.0, metric), tl.min(kept)
        best, best_point = first_best(metric, point, metric > worst)
    return kept, kept_points


@triton.jit
def pick_kernel(
    tally_ptr: tl.tensor,
    peaks: Peaks,
    scene: Scene,
    problems: Problems,
    rule: MetricRule,
    topk: tl.tensor,
    rows_each: Divisor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a box: it picks its `topk` best candidates, and clears its peaks."""
    flat_row = program_index(topk)
    tl.store(peaks.overlap_ptr + flat_row, 0.0)
    tl.store(peaks.metric_ptr + flat_row, 0.0)
    image, row = divide(flat_row, rows_each)
    is_real = real_rows(problems, image, row, problems.n_rows)
    label, is_class = _label(scene, image, row, is_real)
    tl.device_assert(is_class | ~is_real, BAD_LABEL)
    if not (is_real & is_class):
        return

    gt = load_boxes(scene.gt, image, row, None, rule.measure)
    kept, kept_points = _free_slots(topk, rule, SLOTS)
    for start in range(0, problems.n_cols, BLOCK):
        point = start + tl.arange(0, BLOCK)
        x, y = _load_points(scene, rule, point, point < problems.n_cols)
        inside = _is_candidate(gt, x, y, rule)
        if _any(inside):
            pred = load_whole_boxes(scene.pred_boxes, image, point, inside, rule.measure)
            metric = _metric(scene, rule, image, point, label, _overlap(gt, pred, rule), inside)
            kept, kept_points = _keep_best(kept, kept_points, metric, point)
    tallies = tally_ptr + image * problems.n_cols + kept_points
    tl.atomic_add(tallies, row.to(tl.int64) + PICK, kept_points >= 0, sem="relaxed")


@triton.jit
def _closest_box(
    scene: Scene,
    problems: Problems,
    rule: MetricRule,
    image: tl.tensor,
    point: tl.tensor,
    pred: Box,
    contested: tl.tensor,
) -> tl.tensor:
    """Of the boxes that have a point as a candidate, the first with the highest overlap."""
    x, y = _load_points(scene, rule, point, contested)
    best, best_row = tl.full(x.shape, -1.0, x.dtype), tl.zeros(x.shape, image.dtype)
    for row in range(problems.n_rows):
        if real_rows(problems, image, row, problems.n_rows):
            gt = load_boxes(scene.gt, image, row, None, rule.measure)
            inside = _is_candidate(gt, x, y, rule)
            if _any(inside):
                iou = _overlap(gt, pred, rule)
                better = inside & (iou > best)
                best, best_row = tl.where(better, iou, best), tl.where(better, row, best_row)
    return best_row


@triton.jit
def resolve_kernel(
    indices_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    peaks: Peaks,
    scene: Scene,
    problems: Problems,
    rule: MetricRule,
    tiles: Divisor,
    BLOCK: tl.constexpr,
) -> None:
    """Turns each point's tally into its box, notes its metric, and raises that box's peaks."""
    image, tile = divide(program_index(problems.n_cols), tiles)
    point = tile * BLOCK + tl.arange(0, BLOCK)
    at, exists = image * problems.n_cols + point, point < problems.n_cols
    tally = tl.load(indices_ptr + at, exists, 0)
    picked, contested = tally >= PICK, tally >= 2 * PICK
    row, metric = (tally & (PICK - 1)).to(image.dtype), tl.zeros([BLOCK], rule.alpha.dtype)
    if _any(picked):
        pred = load_whole_boxes(scene.pred_boxes, image, point, picked, rule.measure)
        if _any(contested):
            closest = _closest_box(scene, problems, rule, image, point, pred, contested)
            row = tl.where(contested, closest, row)
        iou = _overlap(load_whole_boxes(scene.gt, image, row, picked, rule.measure), pred, rule)
        label, _ = _label(scene, image, row, picked)
        metric = _metric(scene, rule, image, point, label, iou, picked)
        flat_row = image * problems.n_rows + row
        tl.atomic_max(peaks.overlap_ptr + flat_row, iou, picked, sem="relaxed")
        tl.atomic_max(peaks.metric_ptr + flat_row, metric, picked, sem="relaxed")
    tl.debug_barrier()  # other threads may have read the tallies that this one overwrites
    tl.store(indices_ptr + at, tl.where(picked, row, UNMATCHED), exists)
    tl.store(scores_ptr + at, metric, exists)


@triton.jit
def cut_kernel(
    cuts: Cuts,
    peaks: Peaks,
    indices_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    scene: Scene,
    problems: Problems,
    rule: MetricRule,
    topk2: tl.tensor,
    rows_each: Divisor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a box: it finds the `topk2` best of its own points, and their highest overlap.

    Every box reads all indices, so the points that miss the cut are dropped by the next kernel.
    """
    flat_row = program_index(topk2)
    image, row = divide(flat_row, rows_each)
    if not real_rows(problems, image, row, problems.n_rows):
        return

    kept, kept_points = _free_slots(topk2, rule, SLOTS)
    for start in range(0, problems.n_cols, BLOCK):
        point = start + tl.arange(0, BLOCK)
        at = image * problems.n_cols + point
        is_own = tl.load(indices_ptr + at, point < problems.n_cols, UNMATCHED) == row
        if _any(is_own):
            metric = tl.load(scores_ptr + at, is_own, 0)
            kept, kept_points = _keep_best(kept, kept_points, metric, point)
    worst, is_kept = tl.min(kept), kept_points >= 0
    tl.store(cuts.metric_ptr + flat_row, worst)
    tl.store(cuts.point_ptr + flat_row, _last_of(kept, kept_points, worst))
    gt = load_boxes(scene.gt, image, row, None, rule.measure)
    pred = load_boxes(scene.pred_boxes, image, kept_points.to(image.dtype), is_kept, rule.measure)
    highest = tl.max(tl.where(is_kept, _overlap(gt, pred, rule), 0.0))
    tl.store(peaks.overlap_ptr + flat_row, highest)


@triton.jit
def normalise_kernel(
    scores_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    peaks: Peaks,
    cuts: Cuts,
    n_rows: tl.tensor,
    n_points: Divisor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Scales each box's metrics so that the highest becomes its highest overlap.

    With `cuts`, which may be None, a point that ranks below its box's cut loses the box.
    """
    at = program_index(total) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(indices_ptr + at, at < total, UNMATCHED).to(total.dtype)
    image, point = divide(at, n_points)
    flat_row, assigned = image * n_rows + row, row >= 0
    metric = tl.load(scores_ptr + at, assigned, 1)
    if cuts is not None:
        last_metric = tl.load(cuts.metric_ptr + flat_row, assigned, 0)
        last_point = tl.load(cuts.point_ptr + flat_row, assigned, 0)
        dropped = assigned & beats(last_metric, last_point, metric, point)
        tl.store(indices_ptr + at, UNMATCHED, dropped)
        metric = tl.where(dropped, 0.0, metric)
    scaled = metric * tl.load(peaks.overlap_ptr + flat_row, assigned, 1)
    highest = tl.load(peaks.metric_ptr + flat_row, assigned, 1)
    eps = tl.full([], EPS, highest.dtype)
    tl.store(scores_ptr + at, exact_divide(scaled, highest + eps), assigned)
