"""Makes Python code take the branches that it would take for tensors on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_GPU = torch.device("cuda", 0)
_ANSWERS = {"device": _GPU, "is_cuda": True, "is_cpu": False, "is_meta": False}


class AsOnGpu(TorchFunctionMode):
    """Every tensor says that it is on a GPU, and whatever is sent there goes to `device`."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = torch.device(device)

    def _real(self, device: torch.device) -> torch.device:
        return self._device if device == _GPU else device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ == "__get__" and func.__self__.__name__ in _ANSWERS:
            return _ANSWERS[func.__self__.__name__]
        if func is Tensor.__setitem__ and isinstance(args[2], int | float):
            # For a GPU tensor, torch keeps the number on the host. For a meta one it runs a fill.
            args = (*args[:2], torch.tensor(args[2], dtype=args[0].dtype, device="cpu"))
        args, kwargs = tree_map_only(torch.device, self._real, (args, kwargs or {}))
        return func(*args, **kwargs)
