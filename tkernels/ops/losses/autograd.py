"""The gradient of the focal loss. Forward keeps only its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.losses import reference
from tkernels.runtime.autograd import Gradient


def gradient(focal_loss_backward: Callable[..., Tensor]) -> Gradient:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        logits, labels, *ctx.options = inputs
        ctx.save_for_backward(logits, labels)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With `create_graph`, torch's own operators give the higher derivatives.
        run = reference.gradient if torch.is_grad_enabled() else focal_loss_backward
        return run(grad, *ctx.saved_tensors, *ctx.options), None, None, None

    return Gradient(setup_context, backward)
