"""torchvision's non-maximum suppression. The results vary in length, so both wait for the GPU.

Unlike torchvision, these give equal scores to the lowest index and never keep a NaN score.
"""

import torch
from torch import Tensor

import tkernels
from tkernels.ops.boxes.checks import COORDINATES, LABELS
from tkernels.runtime import checks, dtypes


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the `[N, 4]` boxes that are kept, best first.

    >>> boxes = torch.tensor([[0.0, 0.0, 10.0, 10.0], [1.0, 0.0, 11.0, 10.0]])
    >>> tkernels.compat.torchvision.nms(boxes, torch.tensor([0.8, 0.9]), 0.5)
    tensor([1])
    """
    return _kept("torchvision.nms", boxes, scores, None, iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """`nms` within each category of `idxs`.

    torchvision moves the categories of a small input apart, which rounds its coordinates. This
    compares categories instead, as torchvision does for a large input.

    >>> boxes = torch.tensor([[0.0, 0.0, 10.0, 10.0], [1.0, 0.0, 11.0, 10.0]])
    >>> scores, idxs = torch.tensor([0.8, 0.9]), torch.tensor([3, 7])
    >>> tkernels.compat.torchvision.batched_nms(boxes, scores, idxs, 0.5)
    tensor([1, 0])
    """
    fn = "torchvision.batched_nms"
    checks.tensor(fn, "boxes", boxes, COORDINATES)
    if boxes.numel() == 0:  # of any shape, as torchvision allows
        return boxes.new_empty(0, dtype=torch.int64)
    checks.tensor(fn, "idxs", idxs, (torch.bool, *dtypes.INTEGERS, *dtypes.FLOATS))
    checks.rank(fn, "idxs", idxs, 1, "[N]")
    labels = idxs if idxs.dtype in LABELS else idxs.long()
    return _kept(fn, boxes, scores, labels, iou_threshold)


def _kept(
    fn: str, boxes: Tensor, scores: Tensor, labels: Tensor | None, threshold: float
) -> Tensor:
    for name, value, rank, form in (("boxes", boxes, 2, "[N, 4]"), ("scores", scores, 1, "[N]")):
        checks.tensor(fn, name, value, COORDINATES)
        checks.rank(fn, name, value, rank, form)
    indices, count = tkernels.nms(boxes, scores, threshold, labels=labels)
    return indices[: count.item()]  # type: ignore[misc]
