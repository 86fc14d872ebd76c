"""The terms of the losses. Each function gives its terms by name, with a value for each layer.

A term reads its parameters from the stock criterion, whose method it stands for.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import tkernels
from tkernels.compat._ragged import on_device
from tkernels.compat.transformers.layers import Pairs, check_boxes, widened

Count = float | Tensor  # the number of boxes, by which most terms are divided
Terms = dict[str, Tensor]
Term = Callable[[Any, Pairs, Count], Terms]

_BACKGROUND, _IGNORED = -1, -2  # as `focal_loss` takes them
_TEMPERATURE = 5  # of D-FINE's distillation


def boxes(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """The L1 distance and the GIoU loss."""
    predicted, wanted = pairs.boxes, pairs.target_boxes
    if not pairs.are_checked:
        check_boxes(predicted, wanted)
    giou = tkernels.box_iou(predicted, wanted, "cxcywh", mode="giou", aligned=True)
    return {
        "loss_bbox": (predicted - wanted).abs().sum((1, 2)) / num_boxes,
        "loss_giou": (1 - giou).sum(1) / num_boxes,
    }


def cross_entropy(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """DETR's: a weighted mean over all queries, with a last class for no object."""
    logits, classes = pairs.layers.logits, pairs.spread(pairs.target_labels, criterion.num_classes)
    weights = criterion.empty_weight.to(logits.dtype)
    loss = functional.cross_entropy(
        logits.flatten(0, 2), classes.flatten(), weights, reduction="none"
    )
    return {"loss_ce": loss.view_as(classes).sum(1) / weights[classes].sum(1)}


def _focal(criterion: Any, logits: Tensor, labels: Tensor, num_boxes: Count) -> Terms:
    alpha = criterion.focal_alpha if criterion.focal_alpha >= 0 else -1
    return {"loss_ce": tkernels.focal_loss(logits, labels, alpha=alpha) / num_boxes}


def focal(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """Deformable DETR's."""
    logits, classes = pairs.layers.logits, pairs.spread(pairs.target_labels, criterion.num_classes)
    classes.masked_fill_(classes == logits.shape[-1], _BACKGROUND)
    return _focal(criterion, logits.flatten(1, 2), classes, num_boxes)


def token_focal(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """Grounding DINO's. A class may have several tokens, so each logit is scored on its own."""
    layers = pairs.layers
    logits, label_maps = layers.logits.flatten(1, 2), layers.shared("label_maps")
    # transformers looks for an image's maps at an offset of their own number, not of all before.
    offsets = np.repeat([0, *map(len, label_maps[1:])], layers.counts)
    classes = pairs.target_labels + on_device(offsets, logits)[pairs.rows]
    of_pairs = torch.cat(label_maps).int()[classes] - 1  # class 0 at its tokens, else background
    labels = of_pairs.new_full(logits.shape, _BACKGROUND)
    labels.scatter_(1, pairs.places[..., None].expand_as(of_pairs), of_pairs)
    is_padding = ~layers.shared("text_mask")
    labels.view_as(layers.logits).masked_fill_(is_padding, _IGNORED)
    return _focal(criterion, logits.flatten(1)[..., None], labels.flatten(1), num_boxes)


def _weighted_entropy(logits: Tensor, scores: Tensor, weights: Tensor, num_boxes: Count) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, scores, reduction="none")
    return (entropy * weights).sum((1, 2)) / num_boxes


def varifocal(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """RT-DETR's (arXiv 2008.13367): a pair's class aims at the pair's IoU, and weighs as much."""
    logits, n_classes = pairs.layers.logits.flatten(1, 2), criterion.num_classes
    classes = pairs.spread(pairs.target_labels, n_classes)[..., None]
    one_hot = classes.new_zeros(*logits.shape[:2], n_classes + 1, dtype=torch.bool)
    is_own = one_hot.scatter_(2, classes, True)[..., :-1]
    scores = pairs.spread(pairs.iou, 0)[..., None] * is_own
    damping = logits.detach().sigmoid().pow_(criterion.gamma).mul_(criterion.alpha)
    return {"loss_vfl": _weighted_entropy(logits, scores, scores.where(is_own, damping), num_boxes)}


def iou_aware(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """RF-DETR's (arXiv 2304.07527): a pair's class aims at a blend of its score and its IoU."""
    logits, alpha = pairs.layers.logits.flatten(1, 2), criterion.focal_alpha
    layer = torch.arange(len(logits), device=logits.device)[:, None]
    own, chance = (layer, pairs.places, pairs.target_labels), logits.sigmoid()
    quality = (chance.detach()[own] ** alpha * pairs.iou ** (1 - alpha)).clamp_(min=0.01)
    scores = torch.zeros_like(logits).index_put_(own, quality)
    weights = chance.square().where(scores == 0, 1)
    return {"loss_ce": _weighted_entropy(logits, scores, weights, num_boxes)}


def _cardinality(pairs: Pairs, is_object: Tensor) -> Terms:
    counts = on_device(pairs.layers.counts, is_object, torch.float32)
    return {"cardinality_error": (is_object.sum(2) - counts).abs_().mean(1)}


def softmax_cardinality(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """The error in the number of objects. It is only logged."""
    logits = pairs.layers.logits.detach()
    return _cardinality(pairs, logits.argmax(-1) != logits.shape[-1] - 1)


def sigmoid_cardinality(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    return _cardinality(pairs, pairs.layers.logits.detach().amax(-1).sigmoid_() > 0.5)


def _bin_offsets(criterion: Any, like: Tensor) -> Tensor:
    """What each of D-FINE's bins adds to a side. They lie closest together around 0."""
    bound = criterion.up.detach().to(like.dtype).abs() * abs(criterion.reg_scale)
    powers = torch.linspace(0, 1, criterion.max_num_bins // 2, dtype=like.dtype, device=like.device)
    upper = torch.cat([(bound + 1) ** powers - 1, 2 * bound])
    return torch.cat([-upper[1:].flip(0), upper])


def _fine_grained(criterion: Any, pairs: Pairs, sides: Tensor) -> Tensor:
    """For each side of each pair, the cross entropy of the two bins around the target's side."""
    centre, size = pairs.picked(pairs.layers.stacked("ref_points").detach()).chunk(2, -1)
    target_centre, target_size = pairs.target_boxes.detach().chunk(2, -1)
    shift, scale = target_centre - centre, abs(criterion.reg_scale)
    reach = torch.stack([-shift, shift], 2).add_(target_size[:, :, None], alpha=0.5)
    wanted = (reach / (size[:, :, None] / scale + 1e-16) - scale / 2).flatten(2)[..., None]

    offsets = _bin_offsets(criterion, wanted)
    below = torch.bucketize(wanted, offsets[1:-1], right=True)
    share_above = ((wanted - offsets[below]) / offsets.diff()[below]).clamp_(0, 1)
    log_chance = pairs.picked(sides).unflatten(-1, (4, len(offsets))).log_softmax(-1)
    low, high = log_chance.gather(-1, below), log_chance.gather(-1, below + 1)
    return -(low + share_above * (high - low))[..., 0]


def _distillation(pairs: Pairs, sides: Tensor) -> Tensor:
    """The divergence of each query's bins from the last layer's, matched and unmatched apart."""
    teacher = widened(pairs.layers.shared("teacher_corners").detach())
    log_own, log_taught = (
        (each.unflatten(-1, (4, -1)) / _TEMPERATURE).log_softmax(-1) for each in (sides, teacher)
    )
    divergence = (log_taught.exp() * (log_taught - log_own)).sum((-2, -1)).flatten(1)
    confidence = widened(pairs.layers.shared("teacher_logits").detach()).amax(-1).sigmoid_()
    weights = confidence.flatten().expand_as(divergence).scatter(1, pairs.places, pairs.iou)

    is_matched = pairs.spread(torch.ones_like(pairs.iou), 0)
    kinds = torch.stack([is_matched, 1 - is_matched])
    roots = kinds.sum(2).sqrt_()  # the mean of each kind weighs as the root of its number
    sums = (kinds * (weights * divergence)).sum(2)
    return (sums / roots.clamp(min=1)).sum(0) / roots.sum(0) * (_TEMPERATURE**2 / 4)


def localisation(criterion: Any, pairs: Pairs, num_boxes: Count) -> Terms:
    """D-FINE's (arXiv 2410.13842), for the layers that predict a distribution for each side."""
    if "pred_corners" not in pairs.layers.each[0]:
        return {}
    sides = pairs.layers.stacked("pred_corners")
    by_side = _fine_grained(criterion, pairs, sides) * pairs.iou[..., None]
    return {"loss_fgl": by_side.sum((1, 2)) / num_boxes, "loss_ddf": _distillation(pairs, sides)}
