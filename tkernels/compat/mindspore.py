"""MindSpore's `IOU` operator."""

from torch import Tensor

import tkernels
from tkernels.runtime import checks, dtypes


def iou(anchors: Tensor, gt: Tensor, mode: str = "iou") -> Tensor:
    """The overlap of `gt[m]` with `anchors[n]` as `[M, N]`, in the inputs' dtype.

    Pixels count inclusively, and "iof" divides by the area of `gt`. Columns after the fourth are
    ignored. Half precision is computed in float32, as on MindSpore's GPU backend.

    >>> anchors = torch.tensor([[0.0, 0, 1, 1], [0, 0, 3, 3]])
    >>> tkernels.compat.mindspore.iou(anchors, anchors[:1])
    tensor([[1.0000, 0.2500]])
    """
    fn = "mindspore.iou"
    checks.option(fn, "mode", mode, ("iou", "iof"))
    checks.tensor(fn, "anchors", anchors, dtypes.FLOATS)
    checks.tensor(fn, "gt", gt, [anchors.dtype])
    for name, boxes in (("anchors", anchors), ("gt", gt)):
        if boxes.dim() != 2 or boxes.shape[1] < 4:
            raise ValueError(
                f"{fn}: {name} must have shape [n, 4 or more], got {list(boxes.shape)}"
            )
    return tkernels.box_iou(gt[:, :4], anchors[:, :4], mode=mode, offset=1, out_dtype=gt.dtype)
