"""For each search space, a typical call that reaches it with any given sizes."""

import math

import torch

import tkernels
from tkernels.ops.scatter.configs import SLAB_BYTES

from .inputs import Inputs


def iou_rows(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.box_iou(make.boxes(rows), make.boxes(cols), out_dtype=make.dtype)


def iou_pairs(make: Inputs, pairs: int) -> object:
    boxes = make.boxes(pairs), make.boxes(pairs)
    return tkernels.box_iou(*boxes, aligned=True, out_dtype=make.dtype)


def iou_pairs_backward(make: Inputs, pairs: int) -> object:
    """The backward pass of a regression loss, whose targets need no gradient."""
    predicted, target = make.boxes(pairs).requires_grad_(), make.boxes(pairs)
    giou = tkernels.box_iou(predicted, target, mode="giou", aligned=True, out_dtype=make.dtype)
    return torch.autograd.grad(giou, predicted, make.values(pairs))


def box_bidding(make: Inputs, rows: int, cols: int) -> object:
    truths = make.boxes(*_problems(rows, cols))
    return tkernels.assign_boxes(truths, make.boxes(cols), force="bipartite")


def box_assign(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.assign_boxes(make.boxes(_images(rows * cols), rows), make.boxes(cols), 0.5, 0.4)


def task_aligned(make: Inputs, boxes: int, points: int) -> object:
    images, each = _problems(boxes, 40)
    gt, guesses = make.boxes(images, each), make.boxes(images, points)
    labels, scores = make.indices(boxes, 4).view(images, each), make.values(images, points, 4)
    return tkernels.assign_task_aligned(gt, labels, make.boxes(points)[:, 2:], guesses, scores)


def nms(make: Inputs, images: int, boxes: int) -> object:
    return tkernels.nms(make.boxes(images, boxes), make.values(images, boxes), 0.5)


def bidding(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.bipartite_match(make.values(*_problems(rows, cols), cols))


def assign(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.argmax_match(make.values(_images(rows * cols), rows, cols), 0.5, 0.4)


def augment(make: Inputs, problems: int, side: int) -> object:
    """Many queries for few objects, as in DETR. `side` is the block that holds them."""
    return tkernels.linear_assignment(make.values(problems, 3 * side // 4, side // 8))


def scatter_tile(kind: str, crowded: str, make: Inputs, rows: int, cols: int) -> object:
    in_one_slab = SLAB_BYTES // (8 * cols)  # or the call would be tuned as one of fewer columns
    usual = min(_slots(rows), in_one_slab)
    slots = {"sparse": 2 * rows, "hot": max(rows // 1000, 1)}.get(crowded, usual)
    index, src = make.indices(rows, slots), make.values(rows, cols)
    if kind == "max":
        return tkernels.scatter_max(src, index, 0, slots)
    if kind == "softmax":
        return tkernels.scatter_softmax(src, index, 0, slots, deterministic=False)
    if crowded:  # in place, a few rows into very many slots would be sorted instead
        return tkernels.scatter(src, index, 0, slots, deterministic=False)
    data = make.values(slots, cols)
    return tkernels.scatter_nd_(data, index.unsqueeze(1), src, "add", deterministic=False)


def scatter_backward(make: Inputs, rows: int, cols: int) -> object:
    src = make.values(rows, cols).requires_grad_()
    out = tkernels.scatter(src, make.indices(rows, _slots(rows)), 0, _slots(rows))
    return torch.autograd.grad(out, src, make.values(*out.shape))


def scatter_owner(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.segment_csr(make.values(rows, cols), make.offsets(rows, _slots(rows)))


def gather_owner(make: Inputs, rows: int, cols: int) -> object:
    """Forward over a sorted graph. The sort takes no configuration, so it is not timed."""
    nodes = _slots(rows)
    source, target = (make.indices(rows, nodes) for _ in range(2))
    x, weight = (
        make.values(nodes, cols),
        make.values(rows) if make.dtype.is_floating_point else None,
    )
    return tkernels.gather_scatter(x, source, tkernels.sort_index(target, nodes), weight=weight)


def flat(make: Inputs, elements: int) -> object:
    return tkernels.add(make.values(elements), make.values(elements))


def gathered(make: Inputs, elements: int) -> object:
    """Rows that are short or of odd length."""
    cols = next((n for n in range(3, math.isqrt(elements) + 1) if elements % n == 0), 2)
    return tkernels.add(make.values(elements // cols, cols), make.values(cols))


def by_rows(make: Inputs, rows: int, cols: int) -> object:
    """Rows of an odd length are tiled only if there are gaps between them."""
    padded = make.values(rows, cols + -cols % 16)
    return tkernels.add(padded[:, :cols], make.values(cols))


def transposed(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.add(make.values(rows, cols), make.values(cols, rows).T)


def _problems(rows: int, cols: int) -> tuple[int, int]:
    """`rows` in all, cut into equal problems that have no more rows than columns."""
    each = next(n for n in range(min(rows, cols), 0, -1) if rows % n == 0)
    return rows // each, each


def _images(work_each: int) -> int:
    """A training batch, unless one image is a lot of work already."""
    return 8 if work_each <= 2**24 else 1


def _slots(rows: int) -> int:
    return max(rows // 10, 1)
