"""Getting a few numbers from the host to a device without waiting for it."""

import torch
from torch import Tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`, by way of a pinned buffer of its own: the caller may reuse `values`."""
    if device.type == "cuda" and not torch.compiler.is_compiling():
        values = torch.empty_like(values, pin_memory=True).copy_(values)
    return values.to(device, non_blocking=True)
