"""Lets a criterion's own `forward` count the boxes without waiting for the GPU.

Each sends the count to the device with `torch.as_tensor`, may average it over the processes, and
reads it back with `item`. The first and the last wait. Running the stock code with those two
replaced keeps whatever it does in between, which differs between models.
"""

from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from tkernels.compat._switching import with_globals
from tkernels.runtime.host import send


class _Unread(Tensor):
    """Its `item`, and that of anything computed from it, is a 0-d tensor on the device."""

    def item(self) -> Any:
        return self.as_subclass(Tensor).reshape(())


class _Torch:
    """`torch`, but for `as_tensor` of a list."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def as_tensor(self, data: Any, dtype: Any = None, device: Any = None) -> Tensor:
        if not isinstance(data, list) or device is None:
            return torch.as_tensor(data, dtype=dtype, device=device)
        on_host = torch.as_tensor(data, dtype=dtype, device="cpu")
        return send(on_host, torch.device(device)).as_subclass(_Unread)


def without_waits(forward: FunctionType) -> FunctionType:
    return with_globals(forward, {"torch": _Torch()})
