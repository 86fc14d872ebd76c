"""Suppression kernels.

    sort_key -> torch's sort -> reorder -> (compare -> suppress) for each chunk of sorted boxes

Comparing boxes is nearly all the work, and is spread over the whole GPU. It leaves one bit for each
pair within the chunk, so that the serial part, one program an image, does no geometry.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Measure, load_boxes
from tkernels.ops.boxes.kernels.sorted_boxes import (
    WORD,
    Output,
    SortedBoxes,
    conflicts,
    load_labels,
)
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


class Chunk(NamedTuple):
    """The part of the sorted boxes that one round decides."""

    start: Any
    size: Any  # a whole number of words
    bits: Any  # a Strided: [image, w, i] holds the boxes of word w that precede i and would drop it


@triton.jit
def sort_key_kernel(
    key_ptr: tl.tensor, scores: Strided, mask: Strided, n_boxes: Divisor, total: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Keys that sort upwards. All zeros and all NaNs get one sign, since a radix sort sees bits."""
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
def _takes_part(ordered: SortedBoxes, image: tl.tensor, position: tl.tensor) -> tl.tensor:
    inside = position < ordered.n_boxes
    key = tl.load(ordered.key_ptr + image * ordered.n_boxes + position, inside, 0.0).to(tl.float32)
    return inside & (key == key)


@triton.jit
def reorder_kernel(
    ordered: SortedBoxes, out: Output, boxes: Strided, labels: Strided, measure: Measure,
    tiles: Divisor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the sorted boxes, as corners in the dtype to compute in, and empties the results."""
    image, tile = divide(program_index(ordered.n_boxes), tiles)
    position = tile * BLOCK + tl.arange(0, BLOCK)
    real, inside = _takes_part(ordered, image, position), position < ordered.length
    index = tl.load(ordered.index_ptr + image * ordered.n_boxes + position, real, 0).to(image.dtype)
    box = load_boxes(boxes, image, index, real, measure)
    for coordinate in tl.static_range(4):
        tl.store(address(ordered.corners, image, position, coordinate), box[coordinate], inside)
    if labels is not None:
        label = load_labels(labels, image, index, real)
        tl.store(address(ordered.labels, image, 0, position), label, inside)
    tl.store(ordered.dropped_ptr + image * ordered.length + position, ~real, inside)
    tl.store(out.indices_ptr + image * out.max_out + position, -1, position < out.max_out)
    tl.store(out.counts_ptr + image, 0, tile == 0)


@triton.jit
def compare_kernel(
    ordered: SortedBoxes, out: Output, chunk: Chunk, measure: Measure, threshold: tl.tensor,
    tiles: Divisor, words: Divisor, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """COLS boxes of the chunk against one word of rivals: the chunk's own, then those kept."""
    rest, tile = divide(program_index(ordered.n_boxes), tiles)
    image, word = divide(rest, words)
    lane = tile * COLS + tl.arange(0, COLS)
    count = tl.load(out.counts_ptr + image).to(image.dtype)
    own = word * WORD < chunk.size
    first = word * WORD + tl.where(own, chunk.start, -chunk.size)
    end = tl.minimum(first + WORD, tl.where(own, ordered.n_boxes, count))
    # Boxes drop only those after them, and the boxes that take no part come last.
    wanted = (first < end) & (count < out.max_out) & (~own | (word * WORD < (tile + 1) * COLS))
    if wanted & _takes_part(ordered, image, chunk.start + tile * COLS):
        position = chunk.start + lane
        bits = conflicts(ordered, image, position, first, end, ~own, measure, threshold)
        if own:
            ahead = tl.minimum(tl.maximum(position - first, 0), WORD).to(tl.int32)
            bits = tl.where(ahead < WORD, bits & ~(-1 << (ahead % WORD)), bits)
            tl.store(address(chunk.bits, image, word, lane), bits, lane < chunk.size)
        else:  # programs that drop the same box store the same value
            dropped_ptr = ordered.dropped_ptr + image * ordered.length + position
            tl.store(dropped_ptr, 1, (bits != 0) & (lane < chunk.size))


@triton.jit
def _suppress_word(running: tl.tensor, dropped_by: tl.tensor) -> tl.tensor:
    """Which of one word's `running` boxes are kept. Each warp works this out for itself.

    Keep what no kept box drops, until that is stable. Pass k decides bit k for good, so there are
    at most 33, and seldom over three.
    """
    bit = running & (1 << tl.arange(0, WORD))
    kept, before = running, tl.zeros_like(running)
    while kept != before:
        kept, before = tl.sum(tl.where((dropped_by & kept) == 0, bit, 0)), kept
    return kept


@triton.jit
def _load_word(
    ordered: SortedBoxes,
    chunk: Chunk,
    image: tl.tensor,
    first: tl.tensor,
    lane: tl.tensor,
    end: tl.tensor,
) -> tl.tuple:
    """For the word from `first`: its bits in the chunk, its bits in itself, and its indices."""
    own = first + tl.arange(0, WORD)
    position = chunk.start + own
    return (
        tl.load(address(chunk.bits, image, first // WORD, lane), (lane >= first) & (lane < end), 0),
        tl.load(address(chunk.bits, image, first // WORD, own), own < end, 0),
        tl.load(ordered.index_ptr + image * ordered.n_boxes + position, position < ordered.n_boxes),
    )


@triton.jit
def _append(
    ordered: SortedBoxes, out: Output, image: tl.tensor, count: tl.tensor,
    first: tl.tensor, index: tl.tensor, kept: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Adds the `kept` boxes of the word at position `first` to the results, and counts them in."""
    bit = tl.arange(0, WORD)
    taken = (kept >> bit) & 1
    place = count + tl.cumsum(taken, 0) - 1
    fits = (taken != 0) & (place < out.max_out)
    tl.store(out.indices_ptr + image * out.max_out + place, index, fits)
    tl.store(ordered.kept_ptr + image * ordered.length + place, first + bit, fits)
    return count + tl.sum(fits.to(tl.int32))


@triton.jit
def suppress_kernel(ordered: SortedBoxes, out: Output, chunk: Chunk, CHUNK: tl.constexpr) -> None:
    """Applies the serial rule to the chunk, a word at a time, until it ends or enough are kept."""
    image = program_index(ordered.n_boxes)
    count = tl.load(out.counts_ptr + image).to(image.dtype)
    if count >= out.max_out:
        return
    lane = tl.arange(0, CHUNK)
    dropped_ptr = ordered.dropped_ptr + image * ordered.length + chunk.start
    alive = tl.load(dropped_ptr + lane, lane < chunk.size, 1) == 0
    word, words = tl.zeros([], tl.int32), tl.max(tl.where(alive, lane // WORD + 1, 0))

    upcoming = _load_word(ordered, chunk, image, 0, lane, words * WORD)
    while (word < words) & (count < out.max_out):
        bits, own_bits, index = upcoming  # the next word's are on their way while this is decided
        upcoming = _load_word(ordered, chunk, image, (word + 1) * WORD, lane, words * WORD)
        running = tl.sum(tl.where(alive & (lane // WORD == word), 1 << (lane % WORD), 0))
        kept = _suppress_word(running, own_bits)
        alive &= (bits & kept) == 0
        count = _append(ordered, out, image, count, chunk.start + word * WORD, index, kept)
        word += 1
    tl.debug_barrier()  # every warp has read the old count
    tl.store(out.counts_ptr + image, count)
