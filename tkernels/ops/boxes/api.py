"""Box overlap, and target assignment by it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tkernels.ops.boxes import checks, gradients, lists, reference
from tkernels.ops.matching.api import Assignment
from tkernels.ops.matching.checks import thresholds
from tkernels.runtime.checks import at_least, option, real
from tkernels.runtime.gradient import refused
from tkernels.runtime.operator import Operator

_PAIRS = "Tensor boxes1, Tensor boxes2, Scalar? offset, Scalar eps, str fmt, str mode, str pairing"
_BOX_IOU_BACKWARD = Operator(
    f"box_iou_backward(Tensor grad, {_PAIRS}, bool first, bool second) -> (Tensor, Tensor)",
    check=checks.box_iou_backward,
    reference=reference.box_iou_backward,
    plan="tkernels.ops.boxes.plan:box_iou_backward",
    gradient=refused("box_iou: second derivatives are not supported"),
)
_BOX_IOU = Operator(
    f"box_iou({_PAIRS}, ScalarType? out_dtype) -> Tensor",
    check=checks.box_iou,
    reference=reference.box_iou,
    plan="tkernels.ops.boxes.plan:box_iou",
    gradient=gradients.gradient(_BOX_IOU_BACKWARD),
)
_ASSIGN_BOXES = Operator(
    "assign_boxes(Tensor gt, Tensor anchors, Tensor? gt_mask, Tensor? anchor_mask, Scalar? offset,"
    " Scalar high, Scalar low, Scalar force_above, str force, str fmt) -> (Tensor, Tensor)",
    check=checks.assign_boxes,
    reference=reference.assign_boxes,
    plan="tkernels.ops.boxes.plan:assign_boxes",
)


def box_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    fmt: str = "xyxy",
    *,
    mode: str = "iou",
    aligned: bool = False,
    offset: float = 0,
    eps: float = 1e-7,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """The overlap of every box in `[..., N, 4]` with every box in `[..., M, 4]`, as `[..., N, M]`.

    Batch axes broadcast, and the two may differ in dtype. A box with a negative side has area 0,
    a ratio whose denominator is 0 counts as 0, and a NaN coordinate gives NaN. For float32 "xyxy"
    boxes of positive area, "iou" equals torchvision's `box_iou` bit for bit. Both arguments
    get gradients, in which CIoU's weight counts as a constant.

    Args:
        fmt: "xyxy", "xywh" or "cxcywh".
        mode: "iou"; "iof", over the area of `boxes1`; "giou", "diou" or "ciou".
        aligned: Pair box i with box i only, giving `[..., N]`.
        offset: Added to every side. 1 is the convention that corners are pixels inside the box.
        eps: Added to the denominators of the DIoU and CIoU penalties.
        out_dtype: The default is float32, or float64 if either argument is.

    >>> boxes = torch.tensor([[0, 0, 2, 2], [1, 0, 3, 2]])
    >>> tkernels.box_iou(boxes, boxes)
    tensor([[1.0000, 0.3333],
            [0.3333, 1.0000]])
    """
    offset, eps = real("box_iou", "offset", offset), real("box_iou", "eps", eps)
    pairing = "aligned" if aligned else "pairwise"
    return _BOX_IOU(boxes1, boxes2, offset or None, eps, fmt, mode, pairing, out_dtype)


def box_iou_loss(
    pred: Tensor,
    target: Tensor,
    fmt: str = "xyxy",
    *,
    mode: str = "giou",
    reduction: str = "none",
    eps: float = 1e-7,
) -> Tensor:
    """One minus the overlap of each box in `pred` with its box in `target`, both `[..., 4]`.

    The formulas are those of torchvision's losses, with `eps` in every denominator, so on tiny
    boxes this differs from `1 - box_iou(...)`.

    Args:
        reduction: "none", "sum" or "mean". The mean of no boxes is 0.

    >>> pred, target = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[2.0, 0, 3, 1]])
    >>> tkernels.box_iou_loss(pred, target)
    tensor([1.3333])
    """
    option("box_iou_loss", "reduction", reduction, ("none", "sum", "mean"))
    loss = _BOX_IOU(pred, target, None, real("box_iou_loss", "eps", eps), fmt, mode, "loss", None)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / at_least(loss.numel(), 1)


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
    fmt: str = "xyxy",
    offset: float = 0,
) -> Assignment:
    """`argmax_match(box_iou(gt, anchors), ...)` bit for bit, with no matrix stored on a GPU.

    Each of `gt` and `anchors` is `[n, 4]`, padded `[B, n, 4]` with an optional mask that is True
    for real boxes, or a list of `[n_i, 4]`. Results are `[A]` or `[B, A]`. With a list of anchors,
    A is the longest and the padding holds -2. An image with no boxes gives -1 throughout.

    >>> anchors = torch.tensor([[0, 0, 4, 4], [4, 0, 8, 4]])
    >>> gt = [torch.tensor([[0, 0, 1, 1], [4, 0, 8, 3]]), torch.zeros(0, 4)]
    >>> tkernels.assign_boxes(gt, anchors, 0.5).indices
    tensor([[-1,  1],
            [-1, -1]])
    """
    fn = "assign_boxes"
    limits, offset = thresholds(fn, high, low, force_above), real(fn, "offset", offset)
    gt, anchors, gt_mask, anchor_mask = lists.as_batch(gt, anchors, gt_mask, anchor_mask)
    return Assignment(
        *_ASSIGN_BOXES(gt, anchors, gt_mask, anchor_mask, offset or None, *limits, force, fmt)
    )
