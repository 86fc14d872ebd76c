"""When may a call skip torch's dispatcher? Only if nothing in it would have acted on the call."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_functorch = torch._C._are_functorch_transforms_active


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _functorch() or forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or a function mode is waiting to see operators."""
    return _is_tracing() or _dispatch_modes() > 0 or _function_mode()


def are_plain(tensors: Iterable[object]) -> bool:
    """Whether each is None or a tensor whose memory holds exactly its values."""
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TYPES or tensor.is_neg() or tensor._is_zerotensor()  # type: ignore[attr-defined]
        ):
            return False
    return True


def wants_gradient(tensors: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
