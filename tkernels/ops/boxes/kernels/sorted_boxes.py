"""The scratch that the suppression kernels share, and the kernels that fill it.

An image's boxes are sorted by score and cut into *chunks*. A box's *rank* is its place by score,
and its *position* its place in the scratch. They differ because each chunk is grouped by label,
still best first within a label, so that most tiles of pairs hold no two boxes of one class.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Measure, load_boxes, load_numbers
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided

WORD = tl.constexpr(32)
"""The boxes in one word, which has a bit for each."""

OUT = tl.constexpr(-1)
"""In place of the rank of a box that takes no part, or was dropped by one of an earlier chunk."""

GROUPS = tl.constexpr(2**16)
"""Labels are grouped modulo this, and compared whole."""


class SortedBoxes(NamedTuple):
    """The scratch. Once a chunk is decided, its kept boxes move up behind those kept before."""

    corners: Any  # a Strided, [images, positions, 4], with each coordinate contiguous
    rotated: Any  # likewise, the numbers of rotated boxes, whose `corners` are bounds; or None
    labels: Any  # a Strided, [images, 1, positions], or None
    rank_ptr: Any  # [images, length] by position: the rank, or OUT once dropped; later scratch
    key_ptr: Any  # [images, n_boxes] by rank: the sort keys, NaN for boxes that take no part
    index_ptr: Any  # [images, n_boxes] by rank: where each box came from
    n_boxes: Any
    length: Any  # n_boxes, rounded up to whole words
    n_rotated: Any  # compiled in: the numbers of a box in `rotated`, or 0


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
def takes_part(ordered: SortedBoxes, image: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """Whether the box of this rank is unmasked and has a score that is not NaN.

    The other boxes sort last in their chunk, grouped or not, so a position may be given for `rank`.
    """
    inside = rank < ordered.n_boxes
    key = tl.load(ordered.key_ptr + image * ordered.n_boxes + rank, inside, 0.0).to(tl.float32)
    return inside & (key == key)


@triton.jit
def index_of(ordered: SortedBoxes, image: tl.tensor, rank: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(ordered.index_ptr + image * ordered.n_boxes + rank, mask, 0).to(image.dtype)


@triton.jit
def sort_key_kernel(
    key_ptr: tl.tensor,
    scores: Strided,
    mask: Strided,
    n_boxes: Divisor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Negated scores, to sort in ascending order.

    All zeros and all NaNs get one sign, since a radix sort sees bits.
    """
    at = program_index(total) * BLOCK + tl.arange(0, BLOCK)
    image, index = divide(at, n_boxes)
    real = at < total
    if mask is not None:
        real &= tl.load(address(mask, image, 0, index), real, False)
    score = tl.load(address(scores, image, 0, index), real, 0.0)
    score = convert(score, tl.float64 if score.dtype == tl.float64 else tl.float32)
    key = tl.where(real & (score == score), 0.0 - score, float("nan"))
    tl.store(key_ptr + at, convert(key, key_ptr.dtype.element_ty), at < total)


@triton.jit
def reorder_kernel(
    ordered: SortedBoxes,
    out: Output,
    boxes: Strided,
    labels: Strided,
    measure: Measure,
    grouped_end: tl.tensor,
    chunks: Divisor,
    CHUNK: tl.constexpr,
) -> None:
    """Fills one chunk, with corners in the dtype to compute in, and empties the results."""
    image, chunk = divide(program_index(ordered.n_boxes), chunks)
    start, lane = chunk * CHUNK, tl.arange(0, CHUNK)
    position = start + lane
    rank, real = position, takes_part(ordered, image, position)
    if labels is not None:
        if start < grouped_end:
            label = load_labels(labels, image, index_of(ordered, image, rank, real), real)
            group = tl.where(real, label.to(tl.int32) & (GROUPS - 1), GROUPS)
            rank = start + (tl.sort(group * CHUNK + lane) & (CHUNK - 1))

    index, inside = index_of(ordered, image, rank, real), position < ordered.length
    box = load_boxes(boxes, image, index, real, measure)
    for coordinate in tl.static_range(4):
        tl.store(address(ordered.corners, image, position, coordinate), box[coordinate], inside)
    if measure.is_rotated:
        numbers = load_numbers(boxes, image, index, real, box.area.dtype, ordered.n_rotated)
        for i in tl.static_range(len(numbers)):
            tl.store(address(ordered.rotated, image, position, i), numbers[i], inside)
    if labels is not None:
        label = load_labels(labels, image, index, real)
        tl.store(address(ordered.labels, image, 0, position), label, inside)
    tl.store(
        ordered.rank_ptr + image * ordered.length + position, tl.where(real, rank, OUT), inside
    )
    tl.store(out.indices_ptr + image * out.max_out + position, -1, position < out.max_out)
    tl.store(out.counts_ptr + image, 0, chunk == 0)
