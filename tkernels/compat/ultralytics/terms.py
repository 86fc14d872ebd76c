"""The class, box, distance and angle terms of a head, with one wait for all heads.

The assigner, the box loss, the decoder and the class loss are called as the loss holds them, so any
of them may be the user's. Masks and keypoints are added by Ultralytics, from what is returned here.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics import targets
from tkernels.compat.ultralytics.criterion import BoxLoss
from tkernels.compat.ultralytics.stock import changed_methods

_ASPECT_SPREAD = 3  # of the Gaussian, over the log of a box's aspect, that weighs its angle

Tensors = Mapping[str, Any]


class _Head(NamedTuple):
    anchors: targets.Anchors
    boxes: Tensor  # predicted, in cells
    true_boxes: Tensor  # each point's, in pixels
    rows: Tensor  # which of its image's boxes that is
    is_foreground: Tensor
    target_scores: Tensor
    total: Tensor  # of those scores, which divides every term
    terms: list[Any]  # box, class and distance, each times its gain


def _head(loss: Any, preds: Tensors, batch: Tensors, is_rotated: bool, **extra: Tensor) -> _Head:
    distances, logits = preds["boxes"].mT.contiguous(), preds["scores"].mT.contiguous()
    angles = [preds["angle"].mT.contiguous()] if is_rotated else []
    anchors = targets.anchors(preds["feats"], loss.stride, 4 + is_rotated)
    truth = targets.padded(batch, len(logits), anchors.image_scale)
    boxes = loss.bbox_decode(anchors.points, distances, *angles)

    guesses = logits.detach().sigmoid(), (boxes.detach() * anchors.cell_scale).float()
    _, true_boxes, scores, is_foreground, rows = loss.assigner(
        *guesses, anchors.pixels, *truth, **extra
    )
    total = scores.sum().clamp(min=1)
    by_class = loss.bce(logits, scores.to(logits.dtype))
    if loss.class_weights is not None:
        by_class = by_class * loss.class_weights
    wanted = true_boxes / anchors.cell_scale, scores, total, is_foreground
    overlap, spread = loss.bbox_loss(
        distances, boxes, anchors.points, *wanted, anchors.image_size, anchors.strides
    )
    gains = loss.hyp
    terms = [overlap * gains.box, by_class.sum() / total * gains.cls, spread * gains.dfl]
    return _Head(anchors, boxes, true_boxes, rows, is_foreground, scores, total, terms)


def _reported(loss: Any, terms: list[Any], like: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """As a vector, and by name for the log. A user's box loss may have given plain numbers."""
    scalars = [torch.as_tensor(x, dtype=torch.float32, device=like.device).view(()) for x in terms]
    vector = torch.stack(scalars)
    return vector, dict(zip(loss.loss_names, vector.detach(), strict=False))


def upright_terms(loss: Any, preds: Tensors, batch: Tensors, **extra: Tensor) -> tuple[Any, ...]:
    head = _head(loss, preds, batch, False, **extra)
    points, strides = head.anchors.points, head.anchors.strides
    assignment = head.is_foreground, head.rows, head.true_boxes, points, strides
    return assignment, *_reported(loss, head.terms, points)


def _angle_term(head: _Head) -> Tensor:
    """ProbIoU cannot tell how a square is turned, so this weighs most where the sides are equal."""
    width, height, angle = head.true_boxes[..., 2:].unbind(-1)
    aspect = (width / height).where(head.is_foreground, 1).log() / _ASPECT_SPREAD
    turn = (head.boxes[..., 4] - angle).where(head.is_foreground, 0)
    weight = head.target_scores.sum(-1) * (-aspect.square()).exp()
    return ((2 * turn).sin().square() * weight).sum() / head.total


def rotated_terms(loss: Any, preds: Tensors, batch: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
    head = _head(loss, preds, batch, True)
    vector, by_name = _reported(loss, [*head.terms, _angle_term(head) * loss.hyp.angle], head.boxes)
    return vector * len(head.boxes), by_name


class UprightTerms(Mixin):
    replaces = ("get_assigned_targets_and_loss", "preprocess")

    @staticmethod
    def customised(part: Any) -> str | None:
        return changed_methods(part, "v8DetectionLoss", UprightTerms.replaces)

    def get_assigned_targets_and_loss(
        self, preds: Tensors, batch: Tensors, **assign_kwargs: Tensor
    ) -> tuple[Any, ...]:
        if batch["bboxes"].shape[1:] != (4,) or eagerly(UprightTerms.customised)(self):
            return super().get_assigned_targets_and_loss(preds, batch, **assign_kwargs)
        return eagerly(upright_terms)(self, preds, batch, **assign_kwargs)


class RotatedTerms(Mixin):
    replaces = ("loss", "preprocess", "calculate_angle_loss")

    @staticmethod
    def customised(part: Any) -> str | None:
        """Ultralytics spares a box loss the batches without foreground, and to do so would wait."""
        if "forward" in vars(part.bbox_loss) or BoxLoss.customised(part.bbox_loss):
            return "bbox_loss"
        return changed_methods(part, "v8OBBLoss", RotatedTerms.replaces)

    def loss(self, preds: Tensors, batch: Tensors) -> tuple[Tensor, dict[str, Tensor]]:
        if batch["bboxes"].shape[1:] != (5,) or eagerly(RotatedTerms.customised)(self):
            return super().loss(preds, batch)
        return eagerly(rotated_terms)(self, preds, batch)


def _with_shared_targets(call: Any, *args: Any, **kwargs: Any) -> Any:
    with targets.padded_once():
        return call(*args, **kwargs)


class TwoHeads(Mixin):
    """For the loss of an end-to-end model. Whatever that does, it still does."""

    replaces = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return eagerly(_with_shared_targets)(super().__call__, *args, **kwargs)
