"""Box overlap."""

import torch
from torch import Tensor

from tkernels.ops.boxes import checks, gradients, reference
from tkernels.runtime.checks import real
from tkernels.runtime.operator import Operator

_BOX_IOU = Operator(
    "box_iou(Tensor boxes1, Tensor boxes2, Scalar? offset, Scalar eps, str fmt, str mode,"
    " bool aligned, ScalarType? out_dtype) -> Tensor",
    check=checks.box_iou,
    reference=reference.box_iou,
    plan="tkernels.ops.boxes.plan:box_iou",
    gradient=gradients.BOX_IOU,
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
    boxes of positive area, "iou" equals torchvision's `box_iou` bit for bit.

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
    return _BOX_IOU(boxes1, boxes2, offset or None, eps, fmt, mode, bool(aligned), out_dtype)
