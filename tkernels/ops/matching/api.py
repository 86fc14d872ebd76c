"""Greedy, optimal (Hungarian) and argmax matching, and the assignment of boxes to anchors.

Scores are `[..., R, C]` of any float dtype, and no gradient flows. Ties go to the lowest index.
Thresholds are rounded to float32 (float64 for float64 scores) and compared exactly, and NaN never
matches. These arguments are common to those that take scores:

row_mask, col_mask: bool `[..., R]` and `[..., C]`, True for the entries that are real.
row_offsets: B + 1 integers from 0 to R, a list or a tensor, that cut `[R, C]` into B problems.
    Results by column are then `[B, C]`, with rows counted from the start of their problem.
    `row_mask` is `[R]`, and `col_mask` is `[C]` or `[B, C]`.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from torch import Tensor

from tkernels.ops.boxes.checks import Format, box_format
from tkernels.ops.matching import (
    checks,
    hungarian_reference,
    lists,
    reference,
    task_aligned_reference,
)
from tkernels.ops.matching.checks import Offsets
from tkernels.runtime.checks import real, threshold
from tkernels.runtime.layout import new
from tkernels.runtime.operator import Operator, exportable


def _launches() -> ModuleType:
    from tkernels.ops.matching import launch  # which imports Triton

    return launch


def _size_functions() -> ModuleType:
    from tkernels.ops.matching import dense

    return dense


_PROBLEMS = "Tensor score, Tensor? row_offsets, Tensor? row_mask, Tensor? col_mask"
_BIPARTITE_MATCH = Operator(
    f"bipartite_match({_PROBLEMS}, Scalar min_score, str order='score')"
    " -> (Tensor, Tensor, Tensor)",
    check=checks.bipartite_match,
    prepare=checks.host_offsets,
    reference=reference.bipartite_match,
    launch=lambda: _launches().bipartite_match,
    size_function=lambda: _size_functions().bipartite_match,
)
_ARGMAX_MATCH = Operator(
    f"argmax_match({_PROBLEMS}, Scalar high, Scalar low, Scalar force_above, str force)"
    " -> (Tensor, Tensor)",
    check=checks.argmax_match,
    prepare=checks.host_offsets,
    reference=reference.argmax_match,
    launch=lambda: _launches().argmax_match,
)
_ASSIGN_BOXES = Operator(
    "assign_boxes(Tensor gt, Tensor anchors, Tensor? gt_mask, Tensor? anchor_mask, Scalar? offset,"
    " Scalar high, Scalar low, Scalar force_above, str force, str fmt) -> (Tensor, Tensor)",
    check=checks.assign_boxes,
    reference=reference.assign_boxes,
    launch=lambda: _launches().assign_boxes,
    size_function=lambda: _size_functions().assign_boxes,
)
_ASSIGN_TASK_ALIGNED = Operator(
    "assign_task_aligned(Tensor gt, Tensor gt_labels, Tensor points, Tensor pred_boxes,"
    " Tensor pred_scores, Tensor? gt_mask, SymInt topk, Scalar alpha, Scalar beta, Scalar min_side,"
    " SymInt? topk2=None, str fmt='xyxy') -> (Tensor, Tensor)",
    check=checks.assign_task_aligned,
    reference=task_aligned_reference.assign_task_aligned,
    launch=lambda: _launches().assign_task_aligned,
)
_LINEAR_ASSIGNMENT = Operator(
    "linear_assignment(Tensor cost, Tensor? row_offsets, Tensor? row_mask, Tensor? col_mask,"
    " bool maximize, Scalar? limit=None) -> (Tensor, Tensor, Tensor)",
    check=checks.linear_assignment,
    prepare=checks.host_offsets,
    reference=hungarian_reference.linear_assignment,
    launch=lambda: _launches().linear_assignment,
    size_function=lambda: _size_functions().linear_assignment,
)


@exportable
class Matching(NamedTuple):
    """A one-to-one matching. An unmatched or masked row or column has index -1 and score 0."""

    row_to_col: Tensor
    col_to_row: Tensor
    col_scores: Tensor


@exportable
class Assignment(NamedTuple):
    """Each column's row: -1 is unmatched and -2 is ignored.

    `scores` holds the value for that row. Where there is no row it holds the column's best value,
    or 0 if the column has none.
    """

    indices: Tensor
    scores: Tensor


def bipartite_match(
    score: Tensor,
    min_score: float = 1e-6,
    *,
    order: str = "score",
    row_offsets: Offsets = None,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
) -> Matching:
    """Greedy one-to-one matching.

    The result is exactly that of a serial rule, over the pairs with `score >= min_score`.

    Args:
        order: "score": take the largest free pair, retire its row and its column, and repeat.
            Ties go to the lowest row, then the lowest column.
            "rows": each row in turn takes its best free column, the lowest among equals. With
            detections sorted by confidence for rows, that is the matching inside mAP.

    >>> score = torch.tensor([[0.8, 0.7, 0.0], [0.9, 0.6, 0.0]])
    >>> tkernels.bipartite_match(score).col_to_row
    tensor([ 1,  0, -1])
    >>> tkernels.bipartite_match(score, order="rows").col_to_row
    tensor([ 0,  1, -1])
    """
    fn = "bipartite_match"
    offsets = checks.offsets_tensor(fn, row_offsets)
    min_score = threshold(fn, "min_score", min_score)
    return Matching(*_BIPARTITE_MATCH(score, offsets, row_mask, col_mask, min_score, order))


def linear_assignment(
    cost: Tensor,
    maximize: bool = False,
    *,
    limit: float | None = None,
    row_offsets: Offsets = None,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
) -> Matching:
    """The one-to-one matching of `[..., R, C]` with the lowest total cost, or the highest.

    This is the Hungarian algorithm, as in SciPy's `linear_sum_assignment`.
    Every row or every column is matched, whichever are fewer. NaN and the infinity on the bad side
    forbid a pair; as many pairs as can be are then matched, at the best total among such matchings.
    Which of equal optima comes back is fixed, but may differ between the CPU and a GPU.

    A problem has at most 8,192 rows and 8,192 columns, masked ones included.

    Args:
        limit: lapjv's `cost_limit`, which trackers use. Any row or column may then stay unmatched,
            and the total is that of `cost - limit`. No pair at the limit or beyond it is matched.

    >>> score = torch.tensor([[0.9, 0.8, 0.0], [0.7, 0.0, 0.1]])
    >>> tkernels.linear_assignment(score, maximize=True).row_to_col
    tensor([1, 0])
    >>> cost = torch.tensor([[0.05, 0.75], [0.75, 1.0]])
    >>> tkernels.linear_assignment(cost, limit=0.8).row_to_col
    tensor([ 0, -1])
    """
    fn = "linear_assignment"
    offsets = checks.offsets_tensor(fn, row_offsets)
    limit = None if limit is None else threshold(fn, "limit", limit)
    if limit == (-math.inf if maximize else math.inf):
        limit = None
    return new(
        Matching, _LINEAR_ASSIGNMENT(cost, offsets, row_mask, col_mask, bool(maximize), limit)
    )


def argmax_match(
    score: Tensor,
    high: float = 0.5,
    low: float | None = None,
    *,
    force: str = "none",
    force_above: float = 0.0,
    row_offsets: Offsets = None,
    row_mask: Tensor | None = None,
    col_mask: Tensor | None = None,
) -> Assignment:
    """Give each column its best row, if the score reaches `high`.

    A column below `low` gets -1. One from `low` up to `high`, or a masked one, gets -2.

    Args:
        low: None means `high`.
        force: How rows are kept from going without a column, whatever the thresholds.
            "ties": each column that equals some row's maximum gets back its own best row.
            "best": each row takes its first best column, and the highest row wins a collision.
            "bipartite": `bipartite_match` first, and thresholds for the columns left over.
        force_above: Only scores strictly above this are forced.

    >>> score = torch.tensor([[0.7, 0.45, 0.1], [0.1, 0.2, 0.3]])
    >>> tkernels.argmax_match(score, 0.5, 0.4).indices
    tensor([ 0, -2, -1])
    >>> tkernels.argmax_match(score, 0.5, 0.4, force="ties").indices
    tensor([ 0, -2,  1])
    """
    fn = "argmax_match"
    offsets = checks.offsets_tensor(fn, row_offsets)
    thresholds = checks.thresholds(fn, high, low, force_above)
    return Assignment(*_ARGMAX_MATCH(score, offsets, row_mask, col_mask, *thresholds, force))


def assign_boxes(
    gt: Tensor | Sequence[Tensor],
    anchors: Tensor | Sequence[Tensor],
    high: float = 0.5,
    low: float | None = None,
    *,
    force: str = "none",
    force_above: float = 0.0,
    gt_mask: Tensor | None = None,
    anchor_mask: Tensor | None = None,
    fmt: Format = "xyxy",
    offset: float = 0,
) -> Assignment:
    """`argmax_match(box_iou(gt, anchors), ...)` bit for bit, with no matrix stored on a GPU.

    Each of `gt` and `anchors` is `[n, 4]`, padded `[B, n, 4]` with an optional mask that is True
    for real boxes, or a list of `[n_i, 4]`. Results are `[A]` or `[B, A]`. With a list of anchors,
    A is the longest and the padding holds -2. An image with no boxes gives -1 throughout.
    `fmt` and `offset` are as in `box_iou`, so rotated boxes have 5 or 8 numbers.

    >>> anchors = torch.tensor([[0, 0, 4, 4], [4, 0, 8, 4]])
    >>> gt = [torch.tensor([[0, 0, 1, 1], [4, 0, 8, 3]]), torch.zeros(0, 4)]
    >>> tkernels.assign_boxes(gt, anchors, 0.5).indices
    tensor([[-1,  1],
            [-1, -1]])
    """
    fn = "assign_boxes"
    high, low, force_above = checks.thresholds(fn, high, low, force_above)
    offset, fmt = real(fn, "offset", offset), box_format(fmt)
    if type(gt) is not Tensor or type(anchors) is not Tensor:
        gt, anchors, gt_mask, anchor_mask = lists.as_batch(gt, anchors, gt_mask, anchor_mask, fmt)
    results = _ASSIGN_BOXES(
        gt, anchors, gt_mask, anchor_mask, offset or None, high, low, force_above, force, fmt
    )
    return new(Assignment, results)  # `Assignment(*results)`, in half the time


def assign_task_aligned(
    gt: Tensor,
    gt_labels: Tensor,
    points: Tensor,
    pred_boxes: Tensor,
    pred_scores: Tensor,
    *,
    topk: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_side: float = 0.0,
    gt_mask: Tensor | None = None,
    topk2: int | None = None,
    fmt: Format = "xyxy",
) -> Assignment:
    """Give each point its box, by TOOD's rule as YOLOv8 and its successors use it.

    A box's candidates are the points strictly inside it. A candidate's overlap u is the CIoU of its
    prediction with the box, at least 0, and its metric is `score[label]**alpha * u**beta`; NaN
    counts as 0. Each box picks its `topk` candidates by metric, among those above 0. A point that
    several pick goes to the box with the highest u, among all that have it as a candidate.

    `indices` is `[B, A]`: each point's box, or -1. `scores` is its target for classification: its
    metric times its box's highest u, over that box's highest metric plus 1e-9, both among the
    box's own points. No `[B, G, A]` tensor is stored. Batch axes broadcast.

    Args:
        gt: `[B, G, 4]` boxes, with `gt_mask` `[B, G]` True for the real ones.
        gt_labels: `[B, G]` or `[B, G, 1]`, as integers or floats.
        points: `[A, 2]`, x then y.
        pred_boxes: `[B, A, 4]` boxes.
        pred_scores: `[B, A, classes]` probabilities.
        topk: At most 1,024.
        min_side: For finding candidates, a shorter side is widened to this about its centre.
        topk2: Once each point has one box, a box keeps only this many of its own points, by metric
            and among those above 0. The one-to-one head of YOLO26 has `topk=7, topk2=1`.
        fmt: Of `gt` and `pred_boxes`, as in `box_iou`, but not "xyxyxyxy". For rotated boxes, which
            have 5 numbers, u is ProbIoU, and a point on an edge is a candidate too.

    >>> gt, labels = torch.tensor([[[0.0, 0, 4, 2]]]), torch.tensor([[1]])
    >>> points = torch.tensor([[1.0, 1], [3, 1], [5, 1]])
    >>> boxes = torch.tensor([[[0.0, 0, 4, 2], [0.5, 0, 4, 2], [0, 0, 4, 2]]])
    >>> tkernels.assign_task_aligned(gt, labels, points, boxes, torch.full((1, 3, 2), 0.5))
    Assignment(indices=tensor([[ 0,  0, -1]]), scores=tensor([[1.0000, 0.4392, 0.0000]]))
    """
    fn = "assign_task_aligned"
    if isinstance(gt_labels, Tensor) and isinstance(gt, Tensor) and gt_labels.dim() == gt.dim():
        gt_labels = gt_labels.squeeze(-1)
    metric = real(fn, "alpha", alpha), real(fn, "beta", beta), real(fn, "min_side", min_side)
    tensors = gt, gt_labels, points, pred_boxes, pred_scores, gt_mask
    first = checks.topk("topk", topk)
    second = None if topk2 is None else checks.topk("topk2", topk2)
    return Assignment(*_ASSIGN_TASK_ALIGNED(*tensors, first, *metric, second, box_format(fmt)))
