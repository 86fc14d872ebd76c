"""Suppression kernels.

    sort_key -> sort -> reorder -> (compare -> suppress) for each chunk [-> compare -> finish]

Comparing boxes is nearly all the work, and is spread over the whole GPU. It leaves one bit for each
pair within the chunk, so that the serial part, one program an image, does no geometry.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Box, as_corners, load_boxes, load_numbers, overlap
from tkernels.ops.boxes.kernels.sorted_boxes import (
    OUT,
    WORD,
    Output,
    SortedBoxes,
    index_of,
    load_labels,
    takes_part,
)
from tkernels.runtime.kernels import address, divide, maximum, minimum, program_index, step
from tkernels.runtime.layout import Divisor

NONE = tl.constexpr(2**31 - 1)


class Chunk(NamedTuple):
    """The part of the sorted boxes that one round decides."""

    start: Any
    size: Any  # a whole number of words
    bits: Any  # a Strided: [image, w, i] holds the boxes of word w that precede i and would drop it


class DropRule(NamedTuple):
    """A box drops a later one of its label if their overlap, by `measure`, exceeds `threshold`."""

    measure: Any
    threshold: Any
    must_touch: Any  # compiled in: whether only boxes that touch can exceed the threshold


@triton.jit
def _touch(corners: tl.tuple, box: Box) -> tl.tensor:
    """True for every pair whose IoU is above 0.

    The IoU starts with the same minima and maxima, so the test costs almost nothing extra.
    """
    x1, y1, x2, y2 = corners
    across = maximum(x1, box.x1) < minimum(x2, box.x2)
    return across & (maximum(y1, box.y1) < minimum(y2, box.y2))


@triton.jit
def _load(
    ordered: SortedBoxes, image: tl.tensor, position: tl.tensor, mask: tl.tensor, rule: DropRule
) -> Box:
    boxes = ordered.rotated if rule.measure.is_rotated else ordered.corners
    return load_boxes(boxes, image, position, mask, rule.measure)


@triton.jit
def _mark_dropped(
    ordered: SortedBoxes,
    image: tl.tensor,
    at: tl.tensor,
    box: Box,
    label: tl.tensor,
    rule: DropRule,
    marks: tl.tensor,
    mark: tl.tensor,
) -> tl.tensor:
    """`marks`, with `mark` added for each box that the one at position `at` would drop."""
    corners = load_numbers(ordered.corners, image, at, None, box.area.dtype, 4)
    near = _touch(corners, box) if rule.must_touch else tl.full(marks.shape, True, tl.int1)
    if ordered.labels is not None:
        near &= load_labels(ordered.labels, image, at, None) == label
    if tl.max(near.to(tl.int32)) > 0:
        if rule.measure.is_rotated:
            rival = _load(ordered, image, at, None, rule)
        else:
            rival = as_corners(corners, rule.measure)
        drops = near & (overlap(box, rival, rule.measure) > rule.threshold)
        marks = tl.where(drops, marks | mark, marks)
    return marks


@triton.jit
def _conflicts(
    ordered: SortedBoxes,
    image: tl.tensor,
    position: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    rule: DropRule,
) -> tl.tensor:
    """For each position a word, whose bit k says that the box at `first + k` would drop it."""
    inside = position < ordered.length
    label, low, high = load_labels(ordered.labels, image, position, inside), first, end
    if ordered.labels is not None:  # only rivals within this tile's range of labels
        rivals, own = first + tl.arange(0, WORD), label.to(tl.int32)
        theirs = load_labels(ordered.labels, image, rivals, rivals < end).to(tl.int32)
        within = (rivals < end) & (theirs >= tl.min(own)) & (theirs <= tl.max(own))
        low, high = tl.min(tl.where(within, rivals, end)), tl.max(tl.where(within, rivals + 1, 0))
    word = tl.zeros(position.shape, tl.int32)
    if low < high:
        box = _load(ordered, image, position, inside, rule)
        bit = 1 << (low - first).to(tl.int32)
        for at in range(low, high):
            word = _mark_dropped(ordered, image, at, box, label, rule, word, bit)
            bit <<= 1
    return word


@triton.jit
def compare_kernel(
    ordered: SortedBoxes,
    out: Output,
    chunk: Chunk,
    rule: DropRule,
    own_words: tl.tensor,
    tiles: Divisor,
    words: Divisor,
    COLS: tl.constexpr,
) -> None:
    """COLS boxes of the chunk against one word of rivals: the chunk's own, then those kept."""
    rest, tile = divide(program_index(ordered.n_boxes), tiles)
    image, word = divide(rest, words)
    count = tl.load(out.counts_ptr + image).to(image.dtype)
    own = word < own_words
    first = tl.where(own, chunk.start + word * WORD, (word - own_words) * WORD)
    last_position = chunk.start + (tile + 1) * COLS - 1  # a box drops only those after it
    end = tl.minimum(first + WORD, tl.where(own, tl.minimum(last_position, ordered.n_boxes), count))
    if (first >= end) | (count >= out.max_out):
        return
    if takes_part(ordered, image, chunk.start + tile * COLS):
        lane = tile * COLS + tl.arange(0, COLS)
        position = chunk.start + lane
        bits = _conflicts(ordered, image, position, first, end, rule)
        if own:
            ahead = tl.minimum(tl.maximum(position - first, 0), WORD).to(tl.int32)
            bits = tl.where(ahead < WORD, bits & ~(-1 << (ahead % WORD)), bits)
            tl.store(address(chunk.bits, image, word, lane), bits, lane < chunk.size)
        else:  # programs that drop the same box store the same value
            rank_ptr = ordered.rank_ptr + image * ordered.length + position
            tl.store(rank_ptr, OUT, (bits != 0) & (lane < chunk.size))


@triton.jit
def _suppress_word(running: tl.tensor, dropped_by: tl.tensor) -> tl.tensor:
    """The serial rule within 32 boxes. Returns a word with a bit for each box that is kept.

    `running` has each box's own bit, or 0 if it is already out, and `dropped_by` the bits of the
    boxes that would drop it. Each warp works the result out alone.

    Keep what no kept box drops, until that is stable. Pass k decides bit k for good, so there are
    at most 33 passes, and seldom over three.
    """
    kept, before = tl.sum(running), tl.zeros([], tl.int32)
    while kept != before:
        kept, before = tl.sum(tl.where((dropped_by & kept) == 0, running, 0)), kept
    return kept


@triton.jit
def _load_word(row: tl.tensor, first: tl.tensor, lane: tl.tensor, end: tl.tensor) -> tl.tuple:
    """Which of the 32 boxes from `first` would drop each box of the chunk, and each of the 32."""
    first = tl.multiple_of(first, WORD)
    bits = tl.load(row + lane, (lane >= first) & (lane < end), 0)
    return bits, tl.load(row + first + tl.arange(0, WORD), first < end, 0)


@triton.jit
def _move_up(
    ordered: SortedBoxes, image: tl.tensor, position: tl.tensor, count: tl.tensor, kept: tl.tensor
) -> None:
    """Puts the `kept` boxes behind the `count` kept before, as rivals for later chunks."""
    place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
    for i in tl.static_range(4 + ordered.n_rotated + (ordered.labels is not None)):
        if i < 4:
            ptr = address(ordered.corners, image, 0, i)
        elif i < 4 + ordered.n_rotated:
            ptr = address(ordered.rotated, image, 0, i - 4)
        else:
            ptr = address(ordered.labels, image, 0, 0)
        value = tl.load(ptr + position, kept)
        tl.debug_barrier()  # a box's new place may be another thread's old one
        tl.store(ptr + place, value, kept)


@triton.jit
def _append(
    ordered: SortedBoxes,
    out: Output,
    chunk: Chunk,
    image: tl.tensor,
    count: tl.tensor,
    rank: tl.tensor,
    kept: tl.tensor,
) -> None:
    """Adds a chunk's `kept` boxes to the results."""
    lane = tl.arange(0, kept.shape[0])
    position, total = chunk.start + lane, count + tl.sum(kept.to(tl.int32))
    if (total < out.max_out) & (chunk.start + chunk.size < ordered.length):
        _move_up(ordered, image, position, count, kept)
    if ordered.labels is not None:  # back into the order of ranks, by way of their scratch
        flags, inside = ordered.rank_ptr + image * ordered.length, lane < chunk.size
        tl.store(flags + position, 0, inside)
        tl.debug_barrier()
        tl.store(flags + rank, 1, kept)
        tl.debug_barrier()
        kept = tl.load(flags + position, inside, 0) != 0
    place = count + tl.cumsum(kept.to(tl.int32), 0) - 1
    kept &= place < out.max_out
    index = index_of(ordered, image, position, kept)
    tl.store(out.indices_ptr + image * out.max_out + place, index, kept)
    tl.store(out.counts_ptr + image, tl.minimum(total, out.max_out))


@triton.jit
def suppress_kernel(ordered: SortedBoxes, out: Output, chunk: Chunk, CHUNK: tl.constexpr) -> None:
    """Applies the serial rule to the chunk, a word at a time."""
    image = program_index(ordered.n_boxes)
    count = tl.load(out.counts_ptr + image).to(image.dtype)
    if count >= out.max_out:
        return
    lane = tl.arange(0, CHUNK)
    rank_ptr = ordered.rank_ptr + image * ordered.length + chunk.start
    rank = tl.load(rank_ptr + lane, lane < chunk.size, OUT)
    alive = tl.where(rank != OUT, 1 << (lane % WORD), 0)  # each box's bit in its word
    end = (tl.max(tl.where(alive != 0, lane, -1)) + WORD) // WORD * WORD

    row, first = address(chunk.bits, image, 0, 0), tl.zeros([], tl.int32)
    upcoming = _load_word(row, first, lane, end)
    while first < end:
        running = tl.gather(alive, first + tl.arange(0, WORD), 0)
        bits, own_bits = upcoming  # the next word loads while this one is decided
        row, first = step(row, chunk.bits.rows, 1), first + WORD
        upcoming = _load_word(row, first, lane, end)
        alive = tl.where((bits & _suppress_word(running, own_bits)) == 0, alive, 0)
    tl.debug_barrier()  # every warp has read the old count and the ranks
    _append(ordered, out, chunk, image, count, rank, alive != 0)


@triton.jit
def finish_kernel(
    ordered: SortedBoxes, out: Output, start: tl.tensor, rule: DropRule, BLOCK: tl.constexpr
) -> None:
    """The serial rule itself, for the boxes from `start` on that none kept so far drops.

    These boxes are not grouped by label, so a position is a rank. The positions of those that are
    kept here overwrite the first ranks in the scratch, which is safe: `max_out` is below `start`.
    """
    image = program_index(ordered.n_boxes)
    count = tl.load(out.counts_ptr + image).to(image.dtype)
    settled, ranks = count, ordered.rank_ptr + image * ordered.length
    while (start < ordered.n_boxes) & (count < out.max_out):
        position = start + tl.arange(0, BLOCK)
        inside = position < ordered.length
        dropped = (tl.load(ranks + position, inside, OUT) == OUT).to(tl.int32)
        if tl.min(dropped) == 0:
            box = _load(ordered, image, position, inside, rule)
            label = load_labels(ordered.labels, image, position, inside)
            tl.debug_barrier()  # one thread has listed the boxes kept from earlier blocks
            for k in range(settled, count):
                rival = tl.load(ranks + k)
                dropped = _mark_dropped(ordered, image, rival, box, label, rule, dropped, 1)
            best = tl.min(tl.where(dropped == 0, position, NONE))
            while (best != NONE) & (count < out.max_out):
                index = index_of(ordered, image, best, True)
                tl.store(out.indices_ptr + image * out.max_out + count, index)
                tl.store(ranks + count, best)
                dropped = _mark_dropped(ordered, image, best, box, label, rule, dropped, 1)
                best = tl.min(tl.where((dropped == 0) & (position > best), position, NONE))
                count += 1
        start += BLOCK
    tl.debug_barrier()  # every warp has read the old count
    tl.store(out.counts_ptr + image, count)
