"""From a batch of predictions to each image's detections, with no loop over the images.

A candidate below the threshold is masked rather than removed. The host waits once, to learn how
many detections each image has, and for rotated boxes once before that.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import on_device, rows_at, unpadded
from tkernels.compat.ultralytics.criterion import with_positive_sides
from tkernels.compat.ultralytics.stock import has_kernels
from tkernels.ops.boxes.checks import MAX_NMS_BOXES

MOST_PAIRS = 2**26
"""Of boxes whose overlaps are held at one time."""


class Options(NamedTuple):
    """The parameters of Ultralytics' `non_max_suppression` after the predictions."""

    conf_thres: float
    iou_thres: float
    classes: Any  # those to keep, or None for all
    agnostic: bool  # boxes of different classes drop each other too
    multi_label: bool  # each class of an anchor is a candidate, and not only its best
    max_det: int
    nc: int  # the number of classes, or 0 if nothing follows them
    max_time_img: float  # not used: we never give up
    max_nms: int  # the most candidates of an image
    max_wh: int  # not used: we compare classes, and do not move them apart
    rotated: bool
    end2end: bool  # the predictions are detections already
    return_idxs: bool  # also return each detection's anchor


class _Kept(NamedTuple):
    """Padded, with a count for each image."""

    detections: Tensor  # box, score, class, and what else the head predicts
    anchors: Tensor
    counts: Tensor


_signature = functools.cache(inspect.signature)


def non_max_suppression(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of `stock`, with its defaults, and gives its results."""
    bound = _signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    predictions, options = given.pop("prediction"), Options(**given)
    first = predictions[0] if isinstance(predictions, list | tuple) else predictions
    is_valid = 0 <= options.conf_thres <= 1 and 0 <= options.iou_thres <= 1
    is_usual = 0 < options.max_det and 0 < options.max_nms <= MAX_NMS_BOXES and first.numel()
    if not (has_kernels(first) and is_valid and is_usual):
        return stock(predictions, **given | {"max_time_img": math.inf})
    is_ranked = options.end2end or first.shape[-1] == 6
    kept = (_confident if is_ranked else _suppressed)(first, options)
    counts = kept.counts.tolist()
    detections = unpadded(kept.detections, counts)
    return (detections, unpadded(kept.anchors, counts)) if options.return_idxs else detections


def _of_wanted_classes(scores: Tensor, labels: Tensor, options: Options) -> Tensor:
    """The scores, with 0 for the other classes. That passes no threshold."""
    if options.classes is None:
        return scores
    return scores.where((labels[..., None] == on_device(options.classes, scores)).any(-1), 0)


def _first_true(mask: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The places of the first `most` in each row, padded, and how many there are at all."""
    order = mask.view(torch.uint8).argsort(dim=1, descending=True, stable=True)
    return order[:, :most], mask.sum(1)


def _confident(rows: Tensor, options: Options) -> _Kept:
    scores = _of_wanted_classes(rows[..., 4], rows[..., 5], options)
    places, counts = _first_true(scores > options.conf_thres, options.max_det)
    return _Kept(rows_at(rows, places).float(), places, counts)


def _candidates(scores: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor | None]:
    """The best scores of `[B, A, classes]`, with their classes and, unless all take part, anchors.

    They stay in the order of the anchors, which decides between equal scores.
    """
    n_classes = scores.shape[2]
    if options.multi_label and n_classes > 1:
        scores = _of_wanted_classes(scores, torch.arange(n_classes, device=scores.device), options)
        scores, labels = scores.flatten(1), None
    else:
        scores, labels = scores.max(2)
        scores = _of_wanted_classes(scores, labels, options)
        if scores.shape[1] <= options.max_nms:
            return scores, labels, None
    best = scores.topk(min(options.max_nms, scores.shape[1]), sorted=False).indices.sort().values
    if labels is None:
        return rows_at(scores, best), best % n_classes, best // n_classes
    return rows_at(scores, best), rows_at(labels, best), best


def _suppressed(predictions: Tensor, options: Options) -> _Kept:
    """`predictions` is `[B, numbers, A]`: centre, sides, class scores, and then anything else."""
    rows = predictions.mT
    end = 4 + options.nc if options.nc else rows.shape[2]
    scores, labels, anchors = _candidates(rows[..., 4:end], options)
    boxes, groups = rows[..., :4], None if options.agnostic else labels

    def of_candidates(x: Tensor) -> Tensor:
        return x if anchors is None else rows_at(x, anchors)

    if options.rotated:
        turned = of_candidates(with_positive_sides(torch.cat([boxes, rows[..., -1:]], 2)))
        places, counts = _unbeaten(turned, scores, groups, options)
    else:
        centres, sides = boxes.chunk(2, 2)
        boxes = torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], 2)
        places, counts = tkernels.nms(
            of_candidates(boxes),
            scores,
            options.iou_thres,
            labels=groups,
            mask=scores > options.conf_thres,
            max_out=min(options.max_det, scores.shape[1]),
        )
        places = places.clamp(min=0)
    own = places if anchors is None else rows_at(anchors, places)
    ranking = rows_at(scores, places)[..., None], rows_at(labels, places)[..., None].float()
    rest = [rows_at(rows[..., end:], own)] if end < rows.shape[2] else []
    return _Kept(torch.cat([rows_at(boxes, own), *ranking, *rest], 2), own, counts)


def _unbeaten(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, options: Options
) -> tuple[Tensor, Tensor]:
    """Fast NMS (arXiv 1904.02689) by ProbIoU: a box that is dropped still drops worse ones."""
    passed = scores > options.conf_thres
    longest = int(passed.sum(1).max())
    order = scores.where(passed, 0).argsort(dim=1, descending=True, stable=True)[:, :longest]
    boxes, is_kept = rows_at(boxes, order), rows_at(passed, order)
    labels = None if labels is None else rows_at(labels, order)
    width = math.ceil(MOST_PAIRS / (order.numel() or 1))
    for start in range(0, longest, width):
        better, these = slice(start + width), slice(start, start + width)
        overlap = tkernels.box_iou(boxes[:, better], boxes[:, these], "cxcywha", mode="probiou")
        drops = overlap > options.iou_thres
        if labels is not None:
            drops &= labels[:, better, None] == labels[:, None, these]
        is_kept[:, these] &= ~drops.triu_(1 - start).any(1)
    places, counts = _first_true(is_kept, options.max_det)
    return rows_at(order, places), counts
