"""From predictions to proposals and detections, for the whole batch at once.

A box below a threshold is masked rather than removed, so shapes do not depend on values until the
very end. There the host waits once, to learn how many boxes each image keeps.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import on_device, padded_rows, rows_at, stacked, unpadded
from tkernels.compat._replacing import takes_cpu_path
from tkernels.compat.torchvision.geometry import Sizes, Targets, clipped
from tkernels.compat.torchvision.stock import Replacement, or_stock
from tkernels.ops.boxes.checks import MAX_NMS_BOXES

Levels = list[Tensor]  # for each level of the pyramid, `[B, anchors, ...]`

_SMALLEST_DETECTION = 1e-2  # the shortest side that R-CNN's box head keeps


def _suppressed(
    boxes: Tensor, scores: Tensor, labels: Tensor, mask: Tensor, threshold: float, most: int | None
) -> list[list[Tensor]]:
    """The boxes, scores and labels that each image keeps, best first, up to `[:most]`."""
    cap = None if most is None or not 0 <= most <= scores.shape[1] else most
    kept, counts = tkernels.nms(boxes, scores, threshold, labels=labels, mask=mask, max_out=cap)
    kept = kept.clamp(min=0)
    chosen = [rows_at(x, kept) for x in (boxes, scores, labels.expand_as(scores))]
    lengths = [len(range(count)[:most]) for count in counts.tolist()]
    return [unpadded(x, lengths) for x in chosen]


def _detections(model: Any, boxes: Tensor, scores: Tensor, labels: Tensor) -> Targets:
    limits = model.nms_thresh, model.detections_per_img
    kept = _suppressed(boxes, scores, labels, scores > model.score_thresh, *limits)
    return [{"boxes": b, "scores": s, "labels": c} for b, s, c in zip(*kept, strict=True)]


def _is_large(boxes: Tensor, min_size: float) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= min_size


def _best_of_level(
    logits: Tensor, count: int, scoring: Callable[..., Tensor], *extra: Tensor
) -> Any:
    """The `count` best (anchor, class) pairs: their scores, anchors and classes.

    A score rises with its logit, so they lie among the `count` anchors with the best classes. That
    takes one pass over the logits, where a `topk` of them all takes several.
    """
    _, n_anchors, n_classes = logits.shape
    best = scoring(logits.amax(2, keepdim=True), *extra).squeeze(2)
    anchors = best.topk(min(count, n_anchors), sorted=False).indices
    scores = scoring(*(rows_at(x, anchors) for x in (logits, *extra))).flatten(1)
    scores, pairs = scores.topk(min(count, scores.shape[1]))
    return scores, rows_at(anchors, pairs // n_classes), pairs


class _Pyramid(Replacement):
    replaces = ("postprocess_detections",)
    _scored_by: tuple[str, ...]

    @or_stock
    def postprocess_detections(
        self, head_outputs: dict[str, Levels], anchors: list[Levels], image_shapes: Sizes
    ) -> Targets:
        logits = head_outputs["cls_logits"]
        if sum(min(x[0].numel(), self.topk_candidates) for x in logits) > MAX_NMS_BOXES:
            return NotImplemented
        found, first = [], 0
        for level, *extra in zip(*(head_outputs[name] for name in self._scored_by), strict=True):
            scores, at, pairs = _best_of_level(level, self.topk_candidates, self._scores, *extra)
            found.append((scores, at + first, pairs))
            first += level.shape[1]
        scores, at, pairs = (torch.cat(each, 1) for each in zip(*found, strict=True))
        codes = rows_at(torch.cat(head_outputs["bbox_regression"], 1), at)
        origins = rows_at(torch.cat([*itertools.chain(*anchors)]).view(len(at), -1, 4), at)
        boxes = self._decode(codes.flatten(0, 1), origins.flatten(0, 1)).view_as(codes)
        return _detections(self, clipped(boxes, image_shapes), scores, pairs % logits[0].shape[2])


class RetinaNetDetections(_Pyramid):
    _scored_by = ("cls_logits",)

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _decode(self, codes: Tensor, anchors: Tensor) -> Tensor:
        return self.box_coder.decode_single(codes, anchors)


class FCOSDetections(_Pyramid):
    _scored_by = ("cls_logits", "bbox_ctrness")

    def _scores(self, logits: Tensor, centreness: Tensor) -> Tensor:
        return (logits.sigmoid() * centreness.sigmoid()).sqrt()

    def _decode(self, codes: Tensor, anchors: Tensor) -> Tensor:
        return self.box_coder.decode(codes, anchors)


class SSDDetections(Replacement):
    replaces = ("postprocess_detections",)

    @or_stock
    def postprocess_detections(
        self, head_outputs: dict[str, Tensor], image_anchors: list[Tensor], image_shapes: Sizes
    ) -> Targets:
        codes, logits = head_outputs["bbox_regression"], head_outputs["cls_logits"]
        n_classes, count = logits.shape[2], min(self.topk_candidates, logits.shape[1])
        if (n_classes - 1) * count > MAX_NMS_BOXES:
            return NotImplemented
        boxes = self.box_coder.decode_single(
            codes.flatten(0, 1), stacked(image_anchors).flatten(0, 1)
        )
        scores, at = logits.softmax(-1).mT[:, 1:].topk(count)  # class 0 is the background
        boxes = rows_at(clipped(boxes.view_as(codes), image_shapes), at.flatten(1))
        labels = torch.arange(1, n_classes, device=at.device)[:, None].expand(-1, count).flatten()
        return _detections(self, boxes, scores.flatten(1), labels)


class Proposals(Replacement):
    replaces = ("filter_proposals",)

    @or_stock
    def filter_proposals(
        self,
        proposals: Tensor,
        objectness: Tensor,
        image_shapes: Sizes,
        num_anchors_per_level: list[int],
    ) -> tuple[list[Tensor], list[Tensor]]:
        if takes_cpu_path(proposals):  # where most boxes are kept, torchvision's NMS is faster
            return NotImplemented
        logits = objectness.detach().reshape(len(proposals), -1)
        at = self._get_top_n_idx(logits, num_anchors_per_level)
        if at.shape[1] > MAX_NMS_BOXES:
            return NotImplemented
        ends = on_device([*itertools.accumulate(num_anchors_per_level)], at)
        levels = torch.bucketize(at, ends, right=True)
        boxes, scores = clipped(rows_at(proposals, at), image_shapes), rows_at(logits, at).sigmoid()
        mask = _is_large(boxes, self.min_size) & (scores >= self.score_thresh)
        kept = _suppressed(boxes, scores, levels, mask, self.nms_thresh, self.post_nms_top_n())
        return kept[0], kept[1]


class RoIDetections(Replacement):
    replaces = ("postprocess_detections",)

    @or_stock
    def postprocess_detections(
        self,
        class_logits: Tensor,
        box_regression: Tensor,
        proposals: list[Tensor],
        image_shapes: Sizes,
    ) -> tuple[list[Tensor], ...]:
        n_classes, longest = class_logits.shape[1], max(map(len, proposals))
        if not 0 < (n_classes - 1) * longest <= MAX_NMS_BOXES:
            return NotImplemented
        rows = padded_rows(proposals)
        scores = class_logits.softmax(-1)[:, 1:][rows]  # class 0 is the background
        boxes = self.box_coder.decode(box_regression, proposals)[:, 1:][rows]
        boxes = clipped(boxes.flatten(1, 2), image_shapes)
        mask = ((scores > self.score_thresh) & (rows >= 0)[..., None]).flatten(1)
        mask &= _is_large(boxes, _SMALLEST_DETECTION)
        labels = torch.arange(1, n_classes, device=rows.device).repeat(longest)
        limits = self.nms_thresh, self.detections_per_img
        return tuple(_suppressed(boxes, scores.flatten(1), labels, mask, *limits))
