"""The scratch that the suppression kernels share: each image's boxes, best first."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Box, Measure, load_boxes, overlap
from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided

WORD = tl.constexpr(32)
"""Boxes to a word of bits."""


class SortedBoxes(NamedTuple):
    corners: Any  # a Strided, [images, positions, 4], with each coordinate contiguous
    labels: Any  # a Strided, [images, 1, positions], or None
    key_ptr: Any  # [images, n_boxes]: the sorted keys, NaN for boxes that take no part
    index_ptr: Any  # [images, n_boxes]: where each box came from
    dropped_ptr: Any  # [images, length]: nonzero if out of the running before its own round
    kept_ptr: Any  # [images, length]: the positions kept so far, packed together
    n_boxes: Any
    length: Any  # n_boxes, rounded up to whole words


class Output(NamedTuple):
    indices_ptr: Any
    counts_ptr: Any
    max_out: Any


@triton.jit
def load_labels(
    labels: Strided, image: tl.tensor, position: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    label = 0
    if labels is not None:
        other: tl.constexpr = None if mask is None else 0
        label = tl.load(address(labels, image, 0, position), mask, other)
    return label


@triton.jit
def _touch(a: Box, b: Box) -> tl.tensor:
    """True for every pair whose IoU is above 0, in a fifth of the instructions."""
    return (a.x1 < b.x2) & (b.x1 < a.x2) & (a.y1 < b.y2) & (b.y1 < a.y2)


@triton.jit
def conflicts(
    ordered: SortedBoxes, image: tl.tensor, position: tl.tensor, first: tl.tensor, end: tl.tensor,
    among_kept: tl.tensor, measure: Measure, threshold: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """For each position a word, whose bit k says that rival `first + k` would drop it.

    Rivals are counted along the sorted boxes, or `among_kept`.
    """
    inside = position < ordered.length
    box = load_boxes(ordered.corners, image, position, inside, measure)
    label = load_labels(ordered.labels, image, position, inside)
    word, bit = tl.zeros(position.shape, tl.int32), tl.full([], 1, tl.int32)
    for k in range(first, end):
        at = tl.where(
            among_kept, tl.load(ordered.kept_ptr + image * ordered.length + k, among_kept), k
        )
        rival = load_boxes(ordered.corners, image, at, None, measure)
        near = _touch(rival, box) | (threshold < 0)
        if ordered.labels is not None:
            near &= load_labels(ordered.labels, image, at, None) == label
        if tl.max(near.to(tl.int32)) > 0:
            word = tl.where(near & (overlap(rival, box, measure) > threshold), word | bit, word)
        bit <<= 1
    return word
