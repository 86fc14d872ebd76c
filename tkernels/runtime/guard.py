"""When may a call skip torch's dispatcher? Only if nothing in it would have acted on the call.

torch answers that only through private names. If one has gone, every call is dispatched.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

DISPATCHER, AUTOGRAD, DIRECT = range(3)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_functorch: Callable[[], bool]
try:
    _is_tracing = torch._C._is_tracing
    _dispatch_modes = torch._C._len_torch_dispatch_stack
    _function_mode = torch._C._is_torch_function_mode_enabled
    _is_zero_tensor, _ = Tensor._is_zerotensor, forward_ad._current_level
    _functorch = torch._C._are_functorch_transforms_active
except AttributeError:
    _functorch = lambda: True  # noqa: E731 (it is asked before any of the missing names)


def is_intercepted() -> bool:
    """Whether the dispatcher would act on a call, whatever its tensors."""
    if is_dynamo_compiling() or _functorch() or _function_mode() or _dispatch_modes():
        return True
    return _is_tracing() or forward_ad._current_level >= 0


def route(tensors: Iterable[Any]) -> int:
    """What must see a call on these tensors: the DISPATCHER, only AUTOGRAD, or nothing (DIRECT)."""
    if is_intercepted():
        return DISPATCHER
    way = DIRECT
    try:
        for x in tensors:
            if x is not None:
                # The memory of a negative view or a zero tensor does not hold its values.
                if type(x) not in PLAIN_TYPES or x.is_neg():
                    return DISPATCHER
                if not x.data_ptr() and _is_zero_tensor(x):
                    return DISPATCHER
                if x.requires_grad and torch.is_grad_enabled():
                    way = AUTOGRAD
    except RuntimeError:  # it has no memory at all, as in a backward pass on batched gradients
        return DISPATCHER
    return way


def matcher(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """A test for tensors with the types, dtypes, devices, ranks, dispatch keys and `requires_grad`
    of these, in one C call: the guard that `torch.compile` puts on its inputs.

    Give it only tensors that have memory and are not nested: it reads their strides, and a failure
    aborts the process. The result is None if the tensors must be dispatched, if one is there twice,
    which the guard never accepts, or if torch no longer has that guard.
    """
    if route(tensors) == DISPATCHER or len(set(map(id, tensors))) < len(tensors):
        return None
    dynamic: Any = [[None] * x.ndim for x in tensors]
    try:
        matches = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=dynamic, dynamic_dims_strides=dynamic
        ).check
    except (AttributeError, TypeError):
        return None
    return matches if matches(*tensors) else None


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may be active."""
    return _functorch() or forward_ad._current_level >= 0


def are_plain(tensors: Iterable[object]) -> bool:
    """Whether none is of a subclass, as fake tensors are."""
    return all(x is None or type(x) in PLAIN_TYPES for x in tensors)


def wants_gradient(tensors: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
