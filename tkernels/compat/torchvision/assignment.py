"""Target assignment in torchvision's detectors, for the whole batch at once."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import joined, padded_rows, rows_at, unpadded
from tkernels.compat.torchvision.geometry import Targets
from tkernels.compat.torchvision.matchers import Matcher
from tkernels.compat.torchvision.stock import Replacement, or_stock

_LARGER_THAN_ANY_AREA = 1e8  # FCOS subtracts areas from this in float32, which decides its ties


def assign(matcher: Matcher, boxes: Sequence[Tensor], anchors: list[Tensor]) -> Tensor:
    """`[B, A]`, where A is the most anchors that an image has."""
    return tkernels.assign_boxes(
        [each.reshape(-1, 4) for each in boxes],
        anchors,
        matcher.high_threshold,
        matcher.low_threshold,
        force=matcher.force,
        force_above=matcher.force_above,
    ).indices


def matched_rows(images: Sequence[Tensor], matched: Tensor) -> Tensor:
    """Where each anchor's box lies in `joined(images)`. One without any gets its image's first."""
    return rows_at(padded_rows(images), matched.clamp(min=0))


class RetinaNetAssignment(Replacement):
    replaces = ("compute_loss",)

    @or_stock
    def compute_loss(self, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
        matched = assign(self.proposal_matcher, [target["boxes"] for target in targets], anchors)
        each = unpadded(matched, [len(x) for x in anchors])
        return self.head.compute_loss(targets, head_outputs, anchors, each)


class RegionAssignment(Replacement):
    replaces = ("assign_targets_to_anchors",)

    @or_stock
    def assign_targets_to_anchors(self, anchors: list[Tensor], targets: Targets) -> Any:
        boxes = [target["boxes"].reshape(-1, 4) for target in targets]
        matched, counts = assign(self.proposal_matcher, boxes, anchors), [len(x) for x in anchors]
        labels = (matched + 1).clamp(max=1).float()  # 1 for an object, 0 for none, -1 to ignore
        true_boxes = joined(boxes)[matched_rows(boxes, matched)]
        return unpadded(labels, counts), unpadded(true_boxes, counts)


class RoIAssignment(Replacement):
    replaces = ("assign_targets_to_proposals",)

    @or_stock
    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> Any:
        matched = assign(self.proposal_matcher, gt_boxes, proposals)
        labels = joined(gt_labels)[matched_rows(gt_labels, matched)]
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
        images = [target["boxes"].reshape(-1, 4) for target in targets]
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
        score = suits * (_LARGER_THAN_ANY_AREA - torch.mul(*(high - low)))
        offsets = [0, *itertools.accumulate(map(len, images))]
        matched = tkernels.argmax_match(score, 1e-5, row_offsets=offsets).indices
        return self.head.compute_loss(targets, head_outputs, anchors, list(matched))
