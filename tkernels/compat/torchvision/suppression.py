"""torchvision's non-maximum suppression. The results vary in length, so both wait for the GPU.

Unlike torchvision, these give equal scores to the lowest index and never keep a NaN score.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

import tkernels
from tkernels.ops.boxes.checks import COORDINATES
from tkernels.ops.nms import checks as nms_checks
from tkernels.runtime import checks, dtypes
from tkernels.runtime.layout import next_power_of_2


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
    checks.tensor(fn, "idxs", idxs, (torch.bool, *dtypes.INTEGERS, *dtypes.FLOATS))
    checks.rank(fn, "idxs", idxs, 1, "[N]")
    # Detectors often carry the category in a float column. Adding 0 gives -0.0 the bits of 0.0.
    labels = (idxs.double() + 0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return _kept(fn, boxes, scores, labels, iou_threshold)


def _kept(
    fn: str, boxes: Tensor, scores: Tensor, labels: Tensor | None, threshold: float
) -> Tensor:
    for name, value, rank, form in (("boxes", boxes, 2, "[N, 4]"), ("scores", scores, 1, "[N]")):
        checks.tensor(fn, name, value, COORDINATES)
        checks.rank(fn, name, value, rank, form)
    if not torch.compiler.is_compiling():
        # N changes with every image, and a new N needs a new plan, which costs more than a call.
        nms_checks.nms(boxes, scores, labels, None, threshold, None, "xyxy")
        extra = next_power_of_2(len(boxes)) - len(boxes)
        boxes, scores = pad(boxes, (0, 0, 0, extra)), pad(scores, (0, extra), value=math.nan)
        labels = None if labels is None else pad(labels, (0, extra))
    indices, count = tkernels.nms(boxes, scores, threshold, labels=labels)
    return indices[: count.item()]  # type: ignore[misc]
