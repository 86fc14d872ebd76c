"""When may a call skip torch's dispatcher? Only if nothing in it would have acted on the call."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_mode = torch._C._is_torch_function_mode_enabled
_functorch = torch._C._are_functorch_transforms_active
_DIFFERENTIATION_KEYS = (
    "FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode", "FuncTorchGradWrapper",
    "AutogradCPU", "ADInplaceOrView", "PythonTLSSnapshot",
)  # fmt: skip

DISPATCHER, AUTOGRAD, NOBODY = range(3)


def who_acts(tensors: Iterable[Any]) -> int:
    """Who must see a call on these tensors. Every call asks, so this calls no Python function."""
    if _function_mode() or _dispatch_modes() or _is_tracing():
        return DISPATCHER
    if _functorch() or forward_ad._current_level >= 0:
        return DISPATCHER
    actor = NOBODY
    for x in tensors:
        if x is not None:
            # The memory of a negative view or a zero tensor does not hold its values.
            if type(x) not in _PLAIN_TYPES or x.is_neg() or x._is_zerotensor():
                return DISPATCHER
            if x.requires_grad and torch.is_grad_enabled():
                actor = AUTOGRAD
    return actor


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is active."""
    return _functorch() or forward_ad._current_level >= 0


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Lets a reference use `torch.func`. Below a dispatch mode, the keys that it needs are off."""
    with contextlib.ExitStack() as stack:
        for name in _DIFFERENTIATION_KEYS:
            key = torch._C._dispatch_key_parse(name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def are_plain(tensors: Iterable[object]) -> bool:
    """Whether none is of a subclass, as fake tensors are."""
    return all(x is None or type(x) in _PLAIN_TYPES for x in tensors)


def wants_gradient(tensors: Iterable[object]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False
