"""The gradient of box overlap. Forward keeps only the boxes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tkernels.ops.boxes.checks import OverlapOptions
from tkernels.runtime.autograd import Gradient, first_gradients, setup_context
from tkernels.runtime.groups import grouped


def gradient(box_iou_backward: Callable[..., tuple[Tensor, Tensor]]) -> Gradient:
    @grouped
    def save(
        ctx: Any,
        output: Tensor,
        boxes1: Tensor,
        boxes2: Tensor,
        options: OverlapOptions,
        out_dtype: Any,
    ) -> None:
        ctx.options, ctx.fn = options, "box_iou_loss" if options.is_loss else "box_iou"
        ctx.save_for_backward(boxes1, boxes2)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        first, second = ctx.needs_input_grad[:2]
        grad1, grad2 = box_iou_backward(grad, *ctx.saved_tensors, *ctx.options, first, second)
        return first_gradients(ctx, grad1 if first else None, grad2 if second else None)

    return Gradient(setup_context(save), backward)
