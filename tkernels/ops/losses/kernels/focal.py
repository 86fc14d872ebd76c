"""The focal loss and its gradient, by the formulas of `reference.py`.

An image's logits are streamed as one flat run, so that loads are wide whatever the number of
classes. Each logit finds its anchor's label, which is all that it needs of a one-hot target.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.losses import reference
from tkernels.runtime.kernels import address, convert, divide, exact_divide, maximum, program_index
from tkernels.runtime.layout import Strided

IGNORED = tl.constexpr(reference.IGNORED)
BAD_LABEL = tl.constexpr("focal_loss: labels must be classes of logits, -1 or -2")


class LogitBatch(NamedTuple):
    logits: Any  # a Strided, whose batch is the images and whose columns are an image's logits
    labels: Any  # a Strided
    size: Any  # logits in an image
    classes: Any  # a Divisor
    tiles: Any  # a Divisor: the tiles in an image


class Weighting(NamedTuple):
    is_squared: Any  # gamma is 2
    own_weight: Any
    other_weight: Any
    gamma: Any


class Terms(NamedTuple):
    label: Any
    is_own: Any
    error: Any  # sigmoid(z)
    rest: Any  # 1 - error
    damping: Any  # error^gamma
    softplus: Any


@triton.jit
def _terms(batch: LogitBatch, weighting: Weighting, image: tl.tensor, at: tl.tensor) -> Terms:
    """The factors of the loss of each logit `at`. Lanes beyond the image get the label IGNORED."""
    anchor, its_class = divide(at, batch.classes)
    label = tl.load(address(batch.labels, image, 0, anchor), at < batch.size, IGNORED)
    logit = tl.load(address(batch.logits, image, 0, at), at < batch.size, 0)
    logit, is_own = convert(logit, weighting.gamma.dtype), label == its_class
    z = tl.where(is_own, -logit, logit)
    small = libdevice.exp(-tl.abs(z))
    larger = exact_divide(tl.full(z.shape, 1, z.dtype), 1 + small)  # of sigmoid(z) and sigmoid(-z)
    error, rest = tl.where(z < 0, small * larger, larger), tl.where(z < 0, larger, small * larger)
    damping = error * error if weighting.is_squared else libdevice.pow(error, weighting.gamma)
    return Terms(label, is_own, error, rest, damping, maximum(z, 0.0) + libdevice.log1p(small))


@triton.jit
def focal_loss_kernel(
    sums_ptr: tl.tensor, batch: LogitBatch, weighting: Weighting, BLOCK: tl.constexpr
) -> None:
    """The sum over one tile."""
    program = program_index(batch.size)
    image, tile = divide(program, batch.tiles)
    terms = _terms(batch, weighting, image, tile * BLOCK + tl.arange(0, BLOCK))
    is_bad = (terms.label < IGNORED) | (terms.label >= batch.classes.value)
    tl.device_assert(~is_bad, BAD_LABEL)
    weight = tl.where(terms.is_own, weighting.own_weight, weighting.other_weight)
    loss = tl.where(terms.label == IGNORED, 0.0, terms.damping * terms.softplus * weight)
    tl.store(sums_ptr + program, tl.sum(loss))


@triton.jit
def focal_loss_backward_kernel(
    out_ptr: tl.tensor, grad: Strided, batch: LogitBatch, weighting: Weighting, BLOCK: tl.constexpr
) -> None:
    image, tile = divide(program_index(batch.size), batch.tiles)
    at = tile * BLOCK + tl.arange(0, BLOCK)
    terms = _terms(batch, weighting, image, at)
    scale = convert(tl.load(address(grad, image, 0, 0)), weighting.gamma.dtype)
    weight = tl.where(terms.is_own, -weighting.own_weight * scale, weighting.other_weight * scale)
    slope = terms.damping * (terms.error + weighting.gamma * terms.rest * terms.softplus)
    slope = tl.where(terms.label == IGNORED, 0.0, slope * weight)
    out_ptr += image * batch.size
    tl.store(out_ptr + at, convert(slope, out_ptr.dtype.element_ty), at < batch.size)
