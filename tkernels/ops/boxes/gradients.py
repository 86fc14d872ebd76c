"""The gradient of `box_iou`."""

from typing import Any

import torch
from torch import Tensor

from tkernels.ops.boxes import reference
from tkernels.runtime.gradient import Gradient


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Recomputes the reference with torch's operators, so forward keeps only the boxes."""
    boxes = [x if x.is_floating_point() else x.to(torch.float32) for x in ctx.saved_tensors]
    _, pull_back = torch.func.vjp(lambda a, b: reference.box_iou(a, b, *ctx.options), *boxes)[:2]
    grads = zip(pull_back(grad), ctx.needs_input_grad, strict=False)
    return *(each if needed else None for each, needed in grads), *[None] * len(ctx.options)


BOX_IOU = Gradient(_setup_context, _backward)
