"""Gradients of box overlap. They recompute from the boxes, and use no atomics."""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.derivatives import in_format, overlap_gradient
from tkernels.ops.boxes.kernels.measures import Measure, load_boxes, load_whole_boxes
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


@triton.jit
def _store(
    ptr: tl.tensor, box: tl.tensor, mask: tl.tensor, d_corners: tl.tuple, measure: Measure
) -> None:
    value = convert(in_format(d_corners, measure), ptr.dtype.element_ty)
    tl.store(ptr + box[:, None] * 4 + tl.arange(0, 4), value, mask[:, None])


@triton.jit
def iou_pairs_backward_kernel(
    grad1_ptr: tl.tensor, grad2_ptr: tl.tensor, grad: Strided, boxes1: Strided, boxes2: Strided,
    measure: Measure, n_pairs: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Every box is in exactly one pair. A gradient that is not wanted has no pointer."""
    pair = program_index(n_pairs) * BLOCK + tl.arange(0, BLOCK)
    inside = pair < n_pairs
    a = load_whole_boxes(boxes1, 0, pair, inside, measure)
    b = load_whole_boxes(boxes2, 0, pair, inside, measure)
    upstream = convert(tl.load(address(grad, 0, pair, 0), inside, 0), measure.eps.dtype)
    if grad1_ptr is not None:
        _store(grad1_ptr, pair, inside, overlap_gradient(a, b, upstream, measure, True), measure)
    if grad2_ptr is not None:
        _store(grad2_ptr, pair, inside, overlap_gradient(b, a, upstream, measure, False), measure)


@triton.jit
def iou_sum_backward_kernel(
    sums_ptr: tl.tensor, grad: Strided, own: Strided, others: Strided, measure: Measure,
    n_own: tl.tensor, n_partners: tl.tensor, partners_each: tl.tensor, own_tiles: Divisor,
    OWN_IS_FIRST: tl.constexpr, OWN: tl.constexpr, PARTNERS: tl.constexpr,
) -> None:  # fmt: skip
    """One argument's gradient: for each of its boxes, the sum over its partners in the other.

    `grad` and `others` have that box as their batch axis and the partner as their row. A box's
    partners may be split among programs, each of which writes its own [n_own, 4] of sums.
    """
    split, own_tile = divide(program_index(n_own), own_tiles)
    box = own_tile * OWN + tl.arange(0, OWN)
    a = load_boxes(own, 0, box[:, None], box[:, None] < n_own, measure)
    d_x1 = tl.zeros([OWN, PARTNERS], measure.eps.dtype)
    d_y1, d_x2, d_y2 = d_x1, d_x1, d_x1
    start = split * partners_each
    for first in range(start, tl.minimum(start + partners_each, n_partners), PARTNERS):
        partner = first + tl.arange(0, PARTNERS)[None, :]
        inside = (box[:, None] < n_own) & (partner < n_partners)
        if len(others.batch) == 0:  # all boxes have the same partners
            b = load_boxes(others, 0, partner, partner < n_partners, measure)
        else:
            b = load_boxes(others, box[:, None], partner, inside, measure)
        upstream = tl.load(address(grad, box[:, None], partner, 0), inside, 0)
        d = overlap_gradient(a, b, convert(upstream, measure.eps.dtype), measure, OWN_IS_FIRST)
        d_x1, d_y1 = d_x1 + tl.where(inside, d[0], 0.0), d_y1 + tl.where(inside, d[1], 0.0)
        d_x2, d_y2 = d_x2 + tl.where(inside, d[2], 0.0), d_y2 + tl.where(inside, d[3], 0.0)
    sums = (tl.sum(d_x1, 1), tl.sum(d_y1, 1), tl.sum(d_x2, 1), tl.sum(d_y2, 1))
    _store(sums_ptr, split * n_own + box, box < n_own, sums, measure)
