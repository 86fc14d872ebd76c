"""The elementwise operators under `vmap`, where the batch is one more axis to broadcast over."""

from typing import Any

import torch

from tkernels.ops.elementwise import definitions
from tkernels.runtime.batching import Axes, Batched


def _ranks(axes: Axes, *operands: Any) -> list[int]:
    """The operands' ranks as the mapped function sees them, without the batch axis."""
    pairs = zip(operands, axes, strict=False)
    return [0 if x is None else x.ndim - (at is not None) for x, at in pairs]


def _aligned(axes: Axes, *operands: Any) -> list[Any]:
    ranks = _ranks(axes, *operands)
    return [
        x if at is None else x.movedim(at, 0)[(slice(None), *[None] * (max(ranks) - rank))]
        for x, at, rank in zip(operands, axes, ranks, strict=False)
    ]


def quantized(op: Any, size: int, axes: Axes, a: Any, b: Any, *options: Any) -> Batched:
    return op(*_aligned(axes, a, b), *options), 0


def binary(
    op: Any,
    size: int,
    axes: Axes,
    a: Any,
    b: Any,
    number: Any,
    alpha: Any,
    name: str,
    out_dtype: Any,
) -> Batched:
    """One call for the batch.

    A batch of 0-d tensors has an axis, but its dtype must still be promoted as that of a 0-d
    tensor.
    """
    options, operands = (number, alpha, name, out_dtype), _aligned(axes, a, b)
    is_mixed = a is not None and b is not None and a.device != b.device
    if is_mixed and any(x.is_cpu and x.ndim for x in operands):  # a batch of host scalars
        return None
    as_mapped = [
        x if x is None else torch.empty((1,) * rank, dtype=x.dtype, device="meta")
        for x, rank in zip(operands, _ranks(axes, a, b), strict=True)
    ]
    wanted, found = (
        definitions.promote(name, definitions.operands(x, y, number))
        for x, y in (as_mapped, operands)
    )
    is_uniform = all(x is None or x.dtype == wanted.common for x in operands)
    if wanted == found or is_uniform:
        return op(*operands, *options), 0
    a, b = (x if x is None else x.to(dtype) for x, dtype in zip(operands, wanted, strict=False))
    return op(a, b, *options).to(out_dtype or wanted.result), 0
