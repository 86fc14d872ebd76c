"""The focal loss of a dense detector."""

from types import ModuleType

from torch import Tensor

from tkernels.ops.losses import autograd, checks, reference
from tkernels.runtime.autograd import refused
from tkernels.runtime.checks import real
from tkernels.runtime.operator import Operator


def _launches() -> ModuleType:
    from tkernels.ops.losses import launch  # which imports Triton

    return launch


_ARGUMENTS = "Tensor logits, Tensor labels, Scalar alpha, Scalar gamma"
_FOCAL_LOSS_BACKWARD = Operator(
    f"focal_loss_backward(Tensor grad, {_ARGUMENTS}) -> Tensor",
    check=checks.focal_loss_backward,
    reference=reference.focal_loss_backward,
    launch=lambda: _launches().focal_loss_backward,
    gradient=refused("focal_loss_backward: differentiate focal_loss twice instead"),
)
_FOCAL_LOSS = Operator(
    f"focal_loss({_ARGUMENTS}) -> Tensor",
    check=checks.focal_loss,
    reference=reference.focal_loss,
    launch=lambda: _launches().focal_loss,
    gradient=autograd.gradient(_FOCAL_LOSS_BACKWARD),
)


def focal_loss(
    logits: Tensor, labels: Tensor, *, alpha: float = 0.25, gamma: float = 2.0
) -> Tensor:
    """The sigmoid focal loss (arXiv 1708.02002) of `[..., A, classes]`, summed for each image.

    It is torchvision's `sigmoid_focal_loss` against one-hot targets, which are never stored, and
    backward keeps only the arguments. The result is `[...]`, in float32, or float64 for float64.

    Args:
        labels: `[..., A]`: each anchor's class, -1 for background, or -2 to leave the anchor out.
        alpha: The weight of an anchor's own class, from 0 to 1; the others have `1 - alpha`.
            -1 gives all of them 1.
        gamma: The power of the error that damps easy cases. 0 gives cross entropy.

    >>> logits = torch.tensor([[[2.0, -2.0], [0.0, 0.0], [9.0, 9.0]]])
    >>> tkernels.focal_loss(logits, torch.tensor([[0, -1, -2]]))
    tensor([0.2617])
    """
    fn = "focal_loss"
    return _FOCAL_LOSS(logits, labels, real(fn, "alpha", alpha), real(fn, "gamma", gamma))
