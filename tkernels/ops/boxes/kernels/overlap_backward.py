"""Gradients of box overlap. They recompute from the boxes, and use no atomics."""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.derivatives import in_format, overlap_gradient
from tkernels.ops.boxes.kernels.measures import Box, Measure, load_boxes, load_whole_boxes
from tkernels.ops.boxes.kernels.rotated_derivatives import rotated_gradient
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


@triton.jit
def _gradient(
    a: Box, b: Box, grad: tl.tensor, measure: Measure, A_IS_FIRST: tl.constexpr
) -> tl.tuple:
    if measure.is_rotated:
        d = rotated_gradient(a, b, grad, measure, A_IS_FIRST)
    else:
        d = overlap_gradient(a, b, grad, measure, A_IS_FIRST)
    return d


@triton.jit
def _store(ptr: tl.tensor, box: tl.tensor, mask: tl.tensor, d: tl.tuple, measure: Measure) -> None:
    if measure.is_rotated:
        for i in tl.static_range(len(d)):
            tl.store(ptr + box * len(d) + i, convert(d[i], ptr.dtype.element_ty), mask)
    else:
        value = convert(in_format(d, measure), ptr.dtype.element_ty)
        tl.store(ptr + box[:, None] * 4 + tl.arange(0, 4), value, mask[:, None])


@triton.jit
def _added(totals: tl.tuple, d: tl.tuple, mask: tl.tensor) -> tl.tuple:
    added = ()
    for i in tl.static_range(len(totals)):
        added += (totals[i] + tl.where(mask, d[i].to(totals[i].dtype), 0.0),)  # type: ignore[assignment]
    return added


@triton.jit
def iou_pairs_backward_kernel(
    grad1_ptr: tl.tensor,
    grad2_ptr: tl.tensor,
    grad: Strided,
    boxes1: Strided,
    boxes2: Strided,
    measure: Measure,
    n_pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Every box is in exactly one pair. A gradient that is not wanted has no pointer."""
    pair = program_index(n_pairs) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < n_pairs
    a = load_whole_boxes(boxes1, 0, pair, inside, measure)
    b = load_whole_boxes(boxes2, 0, pair, inside, measure)
    upstream = convert(tl.load(address(grad, 0, pair, 0), inside, 0), measure.eps.dtype)
    if grad1_ptr is not None:
        _store(grad1_ptr, pair, inside, _gradient(a, b, upstream, measure, True), measure)
    if grad2_ptr is not None:
        _store(grad2_ptr, pair, inside, _gradient(b, a, upstream, measure, False), measure)


@triton.jit
def iou_sum_backward_kernel(
    sums_ptr: tl.tensor,
    grad: Strided,
    own: Strided,
    others: Strided,
    measure: Measure,
    n_own: tl.tensor,
    n_partners: tl.tensor,
    partners_each: tl.tensor,
    own_tiles: Divisor,
    OWN_IS_FIRST: tl.constexpr,
    NUMBERS: tl.constexpr,
    OWN: tl.constexpr,
    PARTNERS: tl.constexpr,
) -> None:
    """One argument's gradient: for each of its boxes, the sum over its partners in the other.

    `grad` and `others` have that box as their batch axis and the partner as their row. A box's
    partners may be split among programs, each of which writes its own [n_own, NUMBERS] of sums.
    """
    split, own_tile = divide(program_index(n_own), own_tiles)
    box = own_tile * OWN + tl.arange(0, OWN)
    a = load_boxes(own, 0, box[:, None], box[:, None] < n_own, measure)
    totals, sums = (), ()
    for _ in tl.static_range(NUMBERS):
        totals += (tl.zeros([OWN, PARTNERS], measure.eps.dtype),)  # type: ignore[assignment]
    start = split * partners_each
    for first in range(start, tl.minimum(start + partners_each, n_partners), PARTNERS):
        partner = first + tl.arange(0, PARTNERS)[None, :]
        inside = (box[:, None] < n_own) & (partner < n_partners)
        if len(others.batch) == 0:  # all boxes have the same partners
            b = load_boxes(others, 0, partner, partner < n_partners, measure)
        else:
            b = load_boxes(others, box[:, None], partner, inside, measure)
        upstream = tl.load(address(grad, box[:, None], partner, 0), inside, 0)
        d = _gradient(a, b, convert(upstream, measure.eps.dtype), measure, OWN_IS_FIRST)
        totals = _added(totals, d, inside)
    for i in tl.static_range(NUMBERS):
        sums += (tl.sum(totals[i], 1),)  # type: ignore[assignment, misc]
    _store(sums_ptr, split * n_own + box, box < n_own, sums, measure)
