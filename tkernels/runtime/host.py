"""Getting a few numbers from the host to a device without waiting for it."""

import torch
from torch import Tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """A copy on `device`, by way of a pinned buffer of its own: the caller may reuse `values`."""
    if device.type == "cuda" and not torch.compiler.is_compiling():
        values = torch.empty_like(values, pin_memory=True).copy_(values)
    return values.to(device, non_blocking=True)


def beside(x: Tensor, other: Tensor) -> Tensor:
    """`x`, which may be a 0-d tensor on the host, on the device of `other`.

    Its value goes as a kernel argument. A copy from unpinned memory cannot be captured in a graph.
    """
    return x if x.device == other.device else other.new_empty((), dtype=x.dtype).fill_(x)
