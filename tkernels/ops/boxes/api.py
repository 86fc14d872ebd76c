"""Box overlap, its losses, and non-maximum suppression (NMS)."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tkernels.ops.boxes import autograd, checks, gradient_reference, nms_reference, reference
from tkernels.ops.boxes.checks import Format, box_format
from tkernels.runtime.autograd import refused
from tkernels.runtime.checks import at_least, option, real, threshold
from tkernels.runtime.layout import new
from tkernels.runtime.operator import Operator, exportable


def _launches() -> ModuleType:
    from tkernels.ops.boxes import launch  # which imports Triton

    return launch


def _size_functions() -> ModuleType:
    from tkernels.ops.boxes import dense

    return dense


_PAIRS = "Tensor boxes1, Tensor boxes2, Scalar? offset, Scalar eps, str fmt, str mode, str pairing"
_BOX_IOU_BACKWARD = Operator(
    f"box_iou_backward(Tensor grad, {_PAIRS}, bool first, bool second) -> (Tensor, Tensor)",
    check=checks.box_iou_backward,
    reference=gradient_reference.box_iou_backward,
    launch=lambda: _launches().box_iou_backward,
    gradient=refused("box_iou: second derivatives are not supported"),
)
_BOX_IOU = Operator(
    f"box_iou({_PAIRS}, ScalarType? out_dtype) -> Tensor",
    check=checks.box_iou,
    reference=reference.box_iou,
    launch=lambda: _launches().box_iou,
    size_function=lambda: _size_functions().box_iou,
    gradient=autograd.gradient(_BOX_IOU_BACKWARD),
)
_NMS = Operator(
    "nms(Tensor boxes, Tensor scores, Tensor? labels, Tensor? mask, Scalar iou_threshold,"
    ' SymInt? max_out, str fmt, str mode="iou") -> (Tensor, Tensor)',
    check=checks.nms,
    reference=nms_reference.nms,
    launch=lambda: _launches().nms,
    size_function=lambda: _size_functions().nms,
)


@exportable
class Kept(NamedTuple):
    """The boxes kept in each image, best first and padded with -1, and how many they are."""

    indices: Tensor
    counts: Tensor


def box_iou(
    boxes1: Tensor,
    boxes2: Tensor,
    fmt: Format = "xyxy",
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
        fmt: "xyxy", "xywh" or "cxcywh", in either case, or the `format` of torchvision's
            `BoundingBoxes`. Rotated boxes have more numbers than 4. In "cxcywhr" and "xywhr" the
            fifth is in degrees, counter-clockwise on the image, and in "cxcywha" it is in radians,
            clockwise. "xyxyxyxy" has four corners in any order, and means their convex hull.
        mode: "iou", or "iof", which is over the area of `boxes1`. For upright boxes also "giou",
            "diou" or "ciou", and for those of five numbers "probiou".
        aligned: Pair box i with box i only, giving `[..., N]`.
        offset: Added to each side of an upright box. With 1, corners are pixels inside the box.
        eps: Added to the denominators of the DIoU and CIoU penalties.
        out_dtype: The default is float32, or float64 if either argument is.

    >>> boxes = torch.tensor([[0, 0, 2, 2], [1, 0, 3, 2]])
    >>> tkernels.box_iou(boxes, boxes)
    tensor([[1.0000, 0.3333],
            [0.3333, 1.0000]])
    """
    offset, eps = real("box_iou", "offset", offset), real("box_iou", "eps", eps)
    pairing = "aligned" if aligned else "pairwise"
    return _BOX_IOU(boxes1, boxes2, offset or None, eps, box_format(fmt), mode, pairing, out_dtype)


def box_iou_loss(
    pred: Tensor,
    target: Tensor,
    fmt: Format = "xyxy",
    *,
    mode: str = "giou",
    reduction: str = "none",
    eps: float = 1e-7,
) -> Tensor:
    """One minus the overlap of each box in `pred` with its box in `target`, both `[..., 4]`.

    The formulas are those of torchvision's losses, with `eps` in every denominator, so on tiny
    boxes this differs from `1 - box_iou(...)`.

    Args:
        mode: As in `box_iou`. Rotated boxes have no "giou", so they need it given.
        reduction: "none", "sum" or "mean". The mean of no boxes is 0.

    >>> pred, target = torch.tensor([[0.0, 0, 1, 1]]), torch.tensor([[2.0, 0, 3, 1]])
    >>> tkernels.box_iou_loss(pred, target)
    tensor([1.3333])
    """
    option("box_iou_loss", "reduction", reduction, ("none", "sum", "mean"))
    eps = real("box_iou_loss", "eps", eps)
    loss = _BOX_IOU(pred, target, None, eps, box_format(fmt), mode, "loss", None)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.sum() / at_least(loss.numel(), 1)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    labels: Tensor | None = None,
    mask: Tensor | None = None,
    max_out: int | None = None,
    fmt: Format = "xyxy",
    mode: str = "iou",
) -> Kept:
    """Non-maximum suppression of `[..., N, 4]` boxes with `[..., N]` scores. Batch axes broadcast.

    The result is exactly that of the serial rule: go through the boxes by falling score, lowest
    index first among equals, and drop each whose `box_iou` with a kept box of the same label is
    strictly above the threshold. A NaN score is never kept. N is at most 2^20.

    Args:
        iou_threshold: Rounded to float32, or float64 for float64 boxes, and compared exactly.
        labels: Integers or floats, `[..., N]`. None puts all boxes in one class.
        mask: bool `[..., N]`, True for the boxes that take part.
        max_out: Stop at this many boxes an image. `indices` is `[..., max_out]`; None means N.
        fmt: As in `box_iou`. Rotated boxes have 5 or 8 numbers.
        mode: As in `box_iou(box, kept)`, so "iof" is over the area of the box that may be dropped.

    >>> boxes = torch.tensor([[0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]])
    >>> tkernels.nms(boxes, torch.tensor([0.8, 0.9, 0.3]), 0.5)
    Kept(indices=tensor([ 1,  2, -1]), counts=tensor(2))
    """
    iou_threshold = threshold("nms", "iou_threshold", iou_threshold)
    limit, fmt = checks.max_out(max_out), box_format(fmt)
    return new(Kept, _NMS(boxes, scores, labels, mask, iou_threshold, limit, fmt, mode))
