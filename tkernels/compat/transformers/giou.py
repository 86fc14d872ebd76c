"""The GIoU of matched boxes. Unlike `box_iou` it has higher derivatives, as the stock term does."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes.autograd import gradient
from tkernels.runtime.autograd import transformable

_OPTIONS = None, 1e-7, "cxcywh", "giou", "aligned", None  # of the operator, after the boxes


def _in_torch(predicted: Tensor, wanted: Tensor) -> Tensor:
    centres, sides = torch.stack([predicted, wanted]).chunk(2, -1)
    low, high = centres - sides / 2, centres + sides / 2
    common = (high.amin(0) - low.amax(0)).clamp(min=0).prod(-1)
    union = sides.prod(-1).sum(0) - common
    return common / union + union / (high.amax(0) - low.amin(0)).prod(-1) - 1


def _backward(grad: Tensor, predicted: Tensor, wanted: Tensor, *options: Any) -> Any:
    if not torch.is_grad_enabled():
        return torch.ops.tkernels.box_iou_backward(grad, predicted, wanted, *options)
    # With `create_graph`, torch's own operators give the higher derivatives.
    pull_back = torch.func.vjp(_in_torch, predicted, wanted)[1]
    return pull_back(grad)


_overlap = transformable("paired_giou", torch.ops.tkernels.box_iou, gradient(_backward))


def paired_giou(predicted: Tensor, wanted: Tensor) -> Tensor:
    """Both are centres and sides, in one shape."""
    return _overlap(predicted, wanted, *_OPTIONS)
