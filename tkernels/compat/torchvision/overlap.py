"""The IoU functions of `torchvision.ops`, finite where those give NaN for empty boxes."""

from torch import Tensor

import tkernels
from tkernels.ops.boxes.checks import Format


def box_iou(boxes1: Tensor, boxes2: Tensor, fmt: Format = "xyxy") -> Tensor:
    return tkernels.box_iou(boxes1, boxes2, fmt)


def generalized_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    return tkernels.box_iou(boxes1, boxes2, mode="giou")


def distance_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    return tkernels.box_iou(boxes1, boxes2, mode="diou", eps=eps)


def complete_box_iou(boxes1: Tensor, boxes2: Tensor, eps: float = 1e-7) -> Tensor:
    return tkernels.box_iou(boxes1, boxes2, mode="ciou", eps=eps)


def generalized_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    return tkernels.box_iou_loss(boxes1, boxes2, mode="giou", reduction=reduction, eps=eps)


def distance_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    return tkernels.box_iou_loss(boxes1, boxes2, mode="diou", reduction=reduction, eps=eps)


def complete_box_iou_loss(
    boxes1: Tensor, boxes2: Tensor, reduction: str = "none", eps: float = 1e-7
) -> Tensor:
    return tkernels.box_iou_loss(boxes1, boxes2, mode="ciou", reduction=reduction, eps=eps)
