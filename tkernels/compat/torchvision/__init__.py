"""torchvision's box operators and matchers, and `accelerate` for its detection models."""

from tkernels.compat.torchvision.matchers import Matcher, SSDMatcher
from tkernels.compat.torchvision.models import accelerate, restore
from tkernels.compat.torchvision.overlap import (
    box_iou,
    complete_box_iou,
    complete_box_iou_loss,
    distance_box_iou,
    distance_box_iou_loss,
    generalized_box_iou,
    generalized_box_iou_loss,
)
from tkernels.compat.torchvision.suppression import batched_nms, nms

__all__ = [
    "Matcher",
    "SSDMatcher",
    "accelerate",
    "batched_nms",
    "box_iou",
    "complete_box_iou",
    "complete_box_iou_loss",
    "distance_box_iou",
    "distance_box_iou_loss",
    "generalized_box_iou",
    "generalized_box_iou_loss",
    "nms",
    "restore",
]
