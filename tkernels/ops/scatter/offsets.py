"""Segments given by offsets along the last axis, in torch."""

import torch
from torch import Tensor


def segment_of(indptr: Tensor, length: int) -> Tensor:
    """The segment of each of `length` rows. It is out of range for a row that has none."""
    rows = torch.arange(length, device=indptr.device).expand(*indptr.shape[:-1], length)
    return torch.searchsorted(indptr.contiguous(), rows.contiguous(), right=True) - 1


def require_ascending(fn: str, indptr: Tensor, length: int) -> None:
    """An IndexError where the values are at hand, and otherwise an asynchronous assertion."""
    starts, ends = indptr[..., :-1].long(), indptr[..., 1:].long()
    bad = (starts < 0) | (starts > ends) | (ends > length)
    if not indptr.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(~bad.any(), "indptr must ascend within the rows of src")
    elif bad.any():
        raise IndexError(
            f"{fn}: indptr must ascend within the {length} rows of src, got a segment from "
            f"{starts[bad][0].item()} to {ends[bad][0].item()}"
        )
