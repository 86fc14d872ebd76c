"""The gradient of box overlap. Forward keeps only the boxes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tkernels.runtime.autograd import Gradient


def gradient(box_iou_backward: Callable[..., tuple[Tensor, Tensor]]) -> Gradient:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        boxes1, boxes2, *ctx.options, _ = inputs
        ctx.fn = "box_iou_loss" if ctx.options[-1] == "loss" else "box_iou"
        ctx.save_for_backward(boxes1, boxes2)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.needs_input_grad[:2]
        grad1, grad2 = box_iou_backward(grad, *ctx.saved_tensors, *ctx.options, first, second)
        return grad1 if first else None, grad2 if second else None, *[None] * 6

    return Gradient(setup_context, backward)
