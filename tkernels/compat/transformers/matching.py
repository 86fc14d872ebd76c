"""The Hungarian matching of several layers, in one `linear_assignment` on padded targets."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

import tkernels
from tkernels.compat._ragged import joined, on_device, padded_rows
from tkernels.compat.transformers.layers import Indices, Layers, Pairs, check_boxes

ClassCost = Callable[[Any, Layers, Tensor], Tensor]
"""From the matcher, the layers and the `[B, T]` rows of the padded targets: `[L, B, T, Q]`."""

_WORST = 1e30  # above any real cost, and far enough from infinity for the solver to add it up


def _of_labels(scores: Tensor, layers: Layers, rows: Tensor) -> Tensor:
    """From `[L, B, Q, C]`, each query's score for each target's class."""
    n_layers, _, n_queries, _ = scores.shape
    labels = layers.target_labels[rows]
    return scores.mT.gather(2, labels[..., None].expand(n_layers, -1, -1, n_queries))


def _focal(logits: Tensor, alpha: float = 0.25, gamma: float = 2.0) -> Tensor:
    """What the focal loss gains when a logit's class turns from absent to present."""
    chance = logits.sigmoid()
    miss = 1 - chance
    as_absent = (miss + 1e-8).log_().mul_(chance**gamma).mul_(1 - alpha)
    return as_absent.addcmul_(miss.pow_(gamma), chance.add_(1e-8).log_(), value=-alpha)


def softmax_cost(matcher: Any, layers: Layers, rows: Tensor) -> Tensor:
    return -_of_labels(layers.logits.detach().softmax(-1), layers, rows)


def focal_cost(matcher: Any, layers: Layers, rows: Tensor) -> Tensor:
    return _focal(_of_labels(layers.logits.detach(), layers, rows))


def configured_cost(matcher: Any, layers: Layers, rows: Tensor) -> Tensor:
    """RT-DETR's matcher has a choice of the two."""
    if not matcher.use_focal_loss:
        return softmax_cost(matcher, layers, rows)
    return _focal(_of_labels(layers.logits.detach(), layers, rows), matcher.alpha, matcher.gamma)


def token_cost(matcher: Any, layers: Layers, rows: Tensor) -> Tensor:
    """A logit stands for a token of the prompt. A class costs the mean over its tokens."""
    logits = layers.logits.detach()
    images = zip(layers.shared("label_maps"), layers.by_image(layers.target_labels), strict=True)
    tokens = joined([label_map[classes] for label_map, classes in images])[rows].to(logits.dtype)
    device = logits.device.type
    may_autocast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if may_autocast else contextlib.nullcontext():
        return (tokens / tokens.sum(-1, keepdim=True)) @ _focal(logits).mT


def costs(matcher: Any, class_cost: ClassCost, layers: Layers) -> tuple[Tensor, Tensor]:
    """`[L, B, T, Q]`, and which of the `[B, T]` padded targets are real."""
    rows = padded_rows(layers.by_image(layers.target_boxes))
    queries, targets = layers.boxes.detach(), layers.target_boxes.detach()[rows]
    distance = (targets[:, :, None] - queries[:, :, None]).abs_().sum(-1)
    cost = distance.mul_(matcher.bbox_cost)
    cost.add_(class_cost(matcher, layers, rows), alpha=matcher.class_cost)
    cost.sub_(tkernels.box_iou(targets, queries, "cxcywh", mode="giou"), alpha=matcher.giou_cost)
    # NaN would forbid a pair. As the worst cost it still leaves the number of pairs known.
    return cost.nan_to_num_(_WORST, _WORST, _WORST), rows >= 0


def match(
    matcher: Any, class_cost: ClassCost, layers: Layers, groups: int, on_host: bool
) -> tuple[Pairs, list[Indices]]:
    """The pairs, and the same in the form and order in which `matcher` gives them for each layer.

    Args:
        groups: The queries fall into this many equal groups, and each is matched with all targets.
        on_host: Whether to copy the second form to the host, where the stock matcher leaves it.
    """
    check_boxes(layers.boxes, layers.target_boxes)
    cost, is_real = costs(matcher, class_cost, layers)
    n_queries = cost.shape[-1]
    size, spare = divmod(n_queries, groups)
    by_group = cost[..., : groups * size].unflatten(-1, (groups, size)).transpose(2, 3)
    target_of = tkernels.linear_assignment(by_group, row_mask=is_real[:, None]).col_to_row
    if spare:
        target_of = pad(target_of.flatten(2), (0, spare), value=-1)

    counts = groups * np.minimum(layers.counts, size)  # of each image's pairs
    target_of = target_of.flatten(1)
    places = (target_of < 0).argsort(stable=True)[:, : counts.sum()]
    targets = target_of.gather(1, places)
    first_rows = on_device(np.repeat(layers.first_rows, counts), targets)

    index, lengths = torch.stack([places % n_queries, targets], 1), counts.tolist()
    indices = [
        list(zip(queries.split(lengths), their_targets.split(lengths), strict=True))
        for queries, their_targets in (index.cpu() if on_host else index)
    ]
    return Pairs(layers, places, targets + first_rows, are_checked=True), indices
