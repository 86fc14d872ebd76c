"""What the losses accept, and what they return."""

import math

from torch import Tensor

from tkernels.runtime import checks, dtypes
from tkernels.runtime.checks import Result


def focal_loss(logits: Tensor, labels: Tensor, alpha: float, gamma: float) -> list[Result]:
    fn = "focal_loss"
    checks.tensor(fn, "logits", logits, dtypes.FLOATS)
    checks.tensor(fn, "labels", labels, dtypes.INDICES)
    checks.min_rank(fn, "logits", logits, 2, "[..., A, classes]")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"{fn}: labels must have shape {list(logits.shape[:-1])}, one for each row of logits, "
            f"got {list(labels.shape)}"
        )
    if isinstance(alpha, int | float) and not (0 <= alpha <= 1 or alpha == -1):
        raise ValueError(f"{fn}: alpha must be from 0 to 1, or -1, got {alpha}")
    if isinstance(gamma, int | float) and not 0 <= gamma < math.inf:
        raise ValueError(f"{fn}: gamma must be finite and at least 0, got {gamma}")
    device = checks.same_device(fn, ("logits", "labels"), logits, labels)
    return [Result(tuple(logits.shape[:-2]), dtypes.working_float(logits.dtype), device)]


def focal_loss_backward(
    grad: Tensor, logits: Tensor, labels: Tensor, alpha: float, gamma: float
) -> list[Result]:
    (forward,) = focal_loss(logits, labels, alpha, gamma)
    if tuple(grad.shape) != forward.shape:
        raise ValueError(
            f"focal_loss: grad must have shape {list(forward.shape)}, got {list(grad.shape)}"
        )
    return [Result(tuple(logits.shape), logits.dtype, forward.device)]
