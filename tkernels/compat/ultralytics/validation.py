"""Which detections are true positives, for all images and all IoU thresholds at once."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import padded_rows
from tkernels.compat._switching import own_class
from tkernels.compat.ultralytics import suppression
from tkernels.compat.ultralytics.criterion import with_positive_sides
from tkernels.compat.ultralytics.stock import ULTRALYTICS, has_kernels
from tkernels.runtime.host import send

Image = dict[str, Any]  # its detections or its objects: "bboxes" and "cls", among other things

Layer: Any = object
"""Unlike a `Mixin`, it goes between two of an object's own classes, so layers share no base."""


def _padded(images: Sequence[Image]) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, the classes and the rows that they came from, which are -1 in the padding."""
    rows = padded_rows([each["cls"] for each in images])
    boxes, classes = (torch.cat([each[name] for each in images]) for name in ("bboxes", "cls"))
    return boxes[rows], classes[rows], rows


def true_positives(
    detections: Sequence[Image], objects: Sequence[Image], thresholds: Tensor, is_one_class: bool
) -> list[np.ndarray]:
    """For each image, `[detections, thresholds]`. Detections come best first. This waits once.

    At each threshold, each detection in turn takes the free object of its class that it overlaps
    most. Padded detections come last, so they take nothing from the others.
    """
    counts = [len(each["cls"]) for each in detections]
    if not any(counts) or not any(len(each["cls"]) for each in objects):
        return [np.zeros((count, len(thresholds)), bool) for count in counts]
    (boxes, classes, _), (true_boxes, true_classes, rows) = _padded(detections), _padded(objects)
    if boxes.shape[-1] == 4:
        overlap = tkernels.box_iou(boxes, true_boxes)
    else:
        overlap = tkernels.box_iou(
            with_positive_sides(boxes), true_boxes, "cxcywha", mode="probiou"
        )
    may_match = (0 if is_one_class else classes[:, :, None]) == true_classes[:, None]
    overlap = overlap.where(may_match & (rows >= 0)[:, None], 0)[:, None]

    least = send(thresholds, boxes.device)[:, None, None]
    at_a_time = math.ceil(suppression.MOST_PAIRS / (overlap[0].numel() * len(thresholds)))
    taken = [
        tkernels.bipartite_match(x.where(x >= least, math.nan), 0, order="rows").row_to_col
        for x in overlap.split(at_a_time)
    ]
    is_matched = torch.cat(taken).mT.cpu().numpy() >= 0
    return [image[:count] for image, count in zip(is_matched, counts, strict=True)]


def _identity(detections: Image, objects: Image) -> tuple[int, ...]:
    return tuple(id(each[name]) for each in (detections, objects) for name in ("bboxes", "cls"))


class Matching(Layer):
    """Matches the boxes of a whole batch, before Ultralytics' loop asks for those of each image."""

    replaces = (
        "update_metrics",
        "_prepare_batch",
        "_prepare_pred",
        "_process_batch",
        "match_predictions",
    )
    _objects: Sequence[Image] = ()  # these two are set while that loop runs
    _matches: dict[tuple[int, ...], np.ndarray] | None = None

    @staticmethod
    def customised(part: Any) -> str | None:
        """The validators for masks and keypoints call the methods of their base, so all count."""
        classes = [x for x in own_class("accelerate", part).__mro__ if hasattr(x, "_process_batch")]
        for name in Matching.replaces:
            if name in vars(part) or not all(ULTRALYTICS.own_method(x, name) for x in classes):
                return name
        # Only this one calls functions whose work is done here: those for the overlaps.
        changed = (ULTRALYTICS.changed_method(each, ["_process_batch"]) for each in classes)
        return next(filter(None, changed), None)

    def update_metrics(self, preds: list[Image], batch: dict[str, Any]) -> None:
        if not preds or not has_kernels(preds[0]["bboxes"]) or Matching.customised(self):
            return super().update_metrics(preds, batch)
        prepare = super()._prepare_batch
        objects = [prepare(image, batch) for image in range(len(preds))]
        matches = true_positives(preds, objects, self.iouv, self.args.single_cls)
        self._objects = objects
        self._matches = dict(zip(map(_identity, preds, objects), matches, strict=True))
        try:
            return super().update_metrics(preds, batch)
        finally:
            del self._objects, self._matches

    def _prepare_batch(self, si: int, batch: dict[str, Any]) -> Image:
        return self._objects[si] if self._objects else super()._prepare_batch(si, batch)

    def _process_batch(self, preds: Image, batch: Image) -> dict[str, np.ndarray]:
        found = self._matches.get(_identity(preds, batch)) if self._matches else None
        return super()._process_batch(preds, batch) if found is None else {"tp": found}
