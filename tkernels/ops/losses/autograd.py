"""The gradient of the focal loss. Forward keeps only its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.losses import reference
from tkernels.runtime.autograd import Gradient, first_gradients, setup_context


def gradient(focal_loss_backward: Callable[..., Tensor]) -> Gradient:
    def save(
        ctx: Any, output: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float
    ) -> None:
        ctx.alpha, ctx.gamma = alpha, gamma
        ctx.save_for_backward(logits, labels)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # With `create_graph`, torch's own operators give the higher derivatives.
        run = reference.gradient if torch.is_grad_enabled() else focal_loss_backward
        logits, labels = ctx.saved_tensors
        return first_gradients(ctx, run(grad, logits, labels, ctx.alpha, ctx.gamma))

    return Gradient(setup_context(save), backward)
