"""Target assignment in torchvision's detectors, for the whole batch at once."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import alike, joined, padded_rows, rows_at, unpadded
from tkernels.compat.torchvision.geometry import Targets
from tkernels.compat.torchvision.matchers import Matcher, SSDMatcher
from tkernels.compat.torchvision.stock import TORCHVISION, Replacement, or_stock
from tkernels.runtime import dtypes

_LARGER_THAN_ANY_AREA = 1e8  # FCOS subtracts areas from this in float32, which decides its ties


def true_boxes(targets: Targets) -> list[Tensor]:
    return alike([target["boxes"] for target in targets], 4)


def has_a_label_a_box(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> bool:
    """Whether each image has exactly one label for each box.

    The stock code also takes a spare label, which some loaders give to an empty image.
    """
    return all(
        (y.shape == x.shape[:1] and y.dtype in dtypes.INDICES) or x.numel() == y.numel() == 0
        for x, y in zip(boxes, labels, strict=True)
    )


class Matching(Replacement):
    """For a part with a `proposal_matcher`, which stays as it is and is read for its rule."""

    _force_above: float  # set by `accelerate`

    @staticmethod
    def changed_setting(part: Any) -> str | None:
        from torchvision.models.detection import _utils

        matcher = part.proposal_matcher
        if type(matcher) in (Matcher, SSDMatcher):
            return None
        methods = "__call__", "set_low_quality_matches_"
        is_stock = (
            type(matcher) in (_utils.Matcher, _utils.SSDMatcher)
            and (matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS) == (-1, -2)
            and not (type(matcher) is _utils.SSDMatcher and matcher.allow_low_quality_matches)
            and not TORCHVISION.changed_object(matcher, methods)
            # `SSDMatcher.__call__` calls `Matcher.__call__`, so that must be unchanged too.
            and not TORCHVISION.changed_function(_utils.Matcher.__call__, "Matcher.__call__")
        )
        return None if is_stock else "proposal_matcher"

    def _assign(self, boxes: list[Tensor], anchors: list[Tensor]) -> Tensor:
        """Each anchor's box, as `[B, A]`, where A is the most anchors that an image has."""
        from torchvision.models.detection import _utils

        matcher = self.proposal_matcher
        if isinstance(matcher, Matcher):
            force, above = matcher.force, matcher.force_above
        elif isinstance(matcher, _utils.SSDMatcher):
            force, above = "best", self._force_above
        else:
            force = "ties" if matcher.allow_low_quality_matches else "none"
            above = self._force_above
        high, low = matcher.high_threshold, matcher.low_threshold
        found = tkernels.assign_boxes(boxes, anchors, high, low, force=force, force_above=above)
        return found.indices


def matched_rows(images: Sequence[Tensor], matched: Tensor) -> Tensor:
    """Where each anchor's box lies in `joined(images)`.

    An unmatched anchor gets its image's first box.
    """
    return rows_at(padded_rows(images), matched.clamp(min=0))


class RetinaNetAssignment(Matching):
    replaces = ("compute_loss",)

    @or_stock
    def compute_loss(self, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
        matched = self._assign(true_boxes(targets), anchors)
        each = unpadded(matched, [len(x) for x in anchors])
        return self.head.compute_loss(targets, head_outputs, anchors, each)


class RegionAssignment(Matching):
    replaces = ("assign_targets_to_anchors",)

    @staticmethod
    def changed_setting(part: Any) -> str | None:
        if TORCHVISION.changed_function(part.box_similarity, "box_iou"):
            return "box_similarity"
        return Matching.changed_setting(part)

    @or_stock
    def assign_targets_to_anchors(self, anchors: list[Tensor], targets: Targets) -> Any:
        boxes = true_boxes(targets)
        matched, counts = self._assign(boxes, anchors), [len(x) for x in anchors]
        labels = (matched + 1).clamp(max=1).float()  # 1 for an object, 0 for none, -1 to ignore
        matched_boxes = joined(boxes)[matched_rows(boxes, matched)]
        return unpadded(labels, counts), unpadded(matched_boxes, counts)


class RoIAssignment(Matching):
    replaces = ("assign_targets_to_proposals",)

    @or_stock
    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> Any:
        if not has_a_label_a_box(gt_boxes, gt_labels):
            return NotImplemented
        matched, gt_labels = self._assign(alike(gt_boxes, 4), proposals), alike(gt_labels)
        labels = joined(gt_labels)[matched_rows(gt_labels, matched)].long()
        labels, counts = torch.where(matched >= 0, labels, matched + 1), [len(x) for x in proposals]
        return unpadded(matched.clamp(min=0), counts), unpadded(labels, counts)


class FCOSAssignment(Replacement):
    """A point goes to the smallest box that holds it near its centre, and whose size suits it."""

    replaces = ("compute_loss",)

    @or_stock
    def compute_loss(
        self,
        targets: Targets,
        head_outputs: Any,
        anchors: list[Tensor],
        num_anchors_per_level: list[int],
    ) -> Any:
        if any(each is not anchors[0] for each in anchors):
            return NotImplemented
        images = true_boxes(targets)
        # Coordinates come first, so that reductions over them run along whole rows of anchors.
        low, high = torch.cat(images).T[..., None].chunk(2)
        first, last = anchors[0].T.contiguous()[:, None].chunk(2)
        points, sizes = (first + last) / 2, last[0] - first[0]
        shortest, longest = sizes * 4, sizes * 8
        shortest[:, : num_anchors_per_level[0]].zero_()
        longest[:, -num_anchors_per_level[-1] :].fill_(math.inf)

        off_centre = (points - (low + high) / 2).abs_().amax(0)
        nearest, farthest = torch.cat([points - low, high - points]).aminmax(dim=0)
        suits = (off_centre < self.center_sampling_radius * sizes) & (nearest > 0)
        suits &= (farthest > shortest) & (farthest < longest)
        sides = (high - low).to(dtypes.working_float(high.dtype))  # an area overflows float16
        score = suits * (_LARGER_THAN_ANY_AREA - torch.mul(*sides))
        offsets = [0, *itertools.accumulate(map(len, images))]
        matched = tkernels.argmax_match(score, 1e-5, row_offsets=offsets).indices
        return self.head.compute_loss(targets, head_outputs, anchors, list(matched))
