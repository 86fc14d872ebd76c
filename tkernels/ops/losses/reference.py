"""The focal loss in plain torch: the CPU path and the definition.

With z the logit, negated for an anchor's own class, the error is q = sigmoid(z), and the loss is
weight * q^gamma * softplus(z). Nothing is subtracted from 1, so small errors keep their digits.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from tkernels.runtime import dtypes

IGNORED = -2

_TILE = 2**16  # logits at a time, so that temporaries stay in cache
_LINEAR = 40  # above this, softplus(z) is z in float64


def weights(alpha: float) -> tuple[float, float]:
    """The weight of an anchor's own class, and that of the other classes."""
    return (1.0, 1.0) if alpha == -1 else (alpha, 1 - alpha)


def _margins(logits: Tensor, labels: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """z, and the weight with the sign of dz / dlogit. Both are 0 for an anchor that is left out.

    The own class is reached by its index: on the CPU a mask costs more than an exponential.
    """
    x, labels = logits.to(dtypes.working_float(logits.dtype)), labels[..., None].long()
    has_class, takes_part, (own, other) = labels >= 0, labels != IGNORED, weights(alpha)
    at = labels.clamp(min=0)[..., : x.shape[-1]]  # empty if there are no classes

    def with_own(others: Tensor, value: float) -> Tensor:
        return others.expand_as(x).scatter(-1, at, others.masked_fill(has_class, value))

    ones = takes_part.to(x.dtype)
    return x.where(takes_part, 0) * with_own(ones, -1), with_own(ones * other, -own)


def gradient(grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    z, weight = _margins(logits, labels, alpha)
    q = z.sigmoid()
    slope = q**gamma * (q + gamma * (-z).sigmoid() * softplus(z, threshold=_LINEAR))
    return (slope * (weight * grad[..., None, None])).to(logits.dtype)


def _tiles(logits: Tensor) -> Iterator[tuple[Any, Any]]:
    """Tiles of a few small images, or of part of a large one.

    Each comes as an index for its images and an index for its anchors.
    """
    *batch, n_anchors, n_classes = logits.shape
    height = math.ceil(_TILE / (n_classes or 1))
    if not batch:
        images: Any = [()]
    else:
        count = math.ceil(height / (n_anchors or 1))
        last = (slice(first, first + count) for first in range(0, batch[-1], count))
        images = itertools.product(*map(range, batch[:-1]), last)
    for image, first in itertools.product(images, range(0, n_anchors, height)):
        yield image, (*image, slice(first, first + height))


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> Tensor:
    n_classes = logits.shape[-1]
    if n_classes and len(bad := labels[(labels < IGNORED) | (labels >= n_classes)]):
        raise IndexError(f"focal_loss: labels must be from -2 to {n_classes - 1}, got {bad[0]}")
    total = logits.new_zeros(logits.shape[:-2], dtype=torch.float64)
    for image, at in _tiles(logits):
        z, weight = _margins(logits[at], labels[at], alpha)
        loss = z.sigmoid().pow_(gamma).mul_(softplus(z, threshold=_LINEAR)).mul_(weight.abs_())
        total[image] += loss.sum((-2, -1))
    return total.to(dtypes.working_float(logits.dtype))


def focal_loss_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float
) -> Tensor:
    out = logits.new_empty(logits.shape)
    for image, at in _tiles(logits):
        out[at] = gradient(grad[image], logits[at], labels[at], alpha, gamma)
    return out
