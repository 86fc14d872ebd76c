"""Non-maximum suppression."""

from typing import NamedTuple

from torch import Tensor

from tkernels.ops.matching.checks import threshold
from tkernels.ops.nms import checks, reference
from tkernels.runtime.operator import Operator, exportable

_NMS = Operator(
    "nms(Tensor boxes, Tensor scores, Tensor? labels, Tensor? mask, Scalar iou_threshold,"
    " SymInt? max_out, str fmt) -> (Tensor, Tensor)",
    check=checks.nms,
    reference=reference.nms,
    plan="tkernels.ops.nms.plan:nms",
)


@exportable
class Kept(NamedTuple):
    """The boxes kept in each image, best first and padded with -1, and how many they are."""

    indices: Tensor
    counts: Tensor


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    labels: Tensor | None = None,
    mask: Tensor | None = None,
    max_out: int | None = None,
    fmt: str = "xyxy",
) -> Kept:
    """Non-maximum suppression of `[..., N, 4]` boxes with `[..., N]` scores. Batch axes broadcast.

    The result is exactly that of the serial rule: go through the boxes by falling score, lowest
    index first among equals, and drop each whose `box_iou` with a kept box of the same label is
    strictly above the threshold. A NaN score is never kept. N is at most 2^20.

    Each new N is planned once, which costs more than a call: where N varies, pad and pass `mask`.

    Args:
        iou_threshold: Rounded to float32, or float64 for float64 boxes, and compared exactly.
        labels: Integers, `[..., N]`. None puts all boxes in one class.
        mask: bool `[..., N]`, True for the boxes that take part.
        max_out: Stop at this many boxes an image. `indices` is `[..., max_out]`; None means N.
        fmt: "xyxy", "xywh" or "cxcywh".

    >>> boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> tkernels.nms(boxes, torch.tensor([0.8, 0.9, 0.3]), 0.5)
    Kept(indices=tensor([ 1,  2, -1]), counts=tensor(2))
    """
    iou_threshold = threshold("nms", "iou_threshold", iou_threshold)
    return Kept(*_NMS(boxes, scores, labels, mask, iou_threshold, checks.count(max_out), fmt))
