"""onert's `CompareLayer`."""

import torch
from torch import Tensor

import tkernels
from tkernels.ops.elementwise.definitions import ALL, COMPARISONS
from tkernels.runtime import checks


def compare(
    a: Tensor,
    b: Tensor,
    op: str,
    a_scale: float | None = None,
    a_zero_point: int = 0,
    b_scale: float | None = None,
    b_zero_point: int = 0,
) -> Tensor:
    """Compare two tensors of one dtype by "eq", "ne", "gt", "ge", "lt" or "le".

    uint8 always means quantized codes and needs both scales. int8 is taken as codes if scales come.

    >>> tkernels.compat.onert.compare(torch.tensor([1, 2]), torch.tensor(2), "lt")
    tensor([ True, False])
    """
    fn = "onert.compare"
    checks.option(fn, "op", op, COMPARISONS)
    checks.tensor(fn, "a", a, ALL)
    checks.tensor(fn, "b", b, [a.dtype])
    if a_scale is not None and b_scale is not None:
        return tkernels.quantized_compare(a, b, op, a_scale, a_zero_point, b_scale, b_zero_point)
    if a.dtype == torch.uint8 or (a_scale, a_zero_point, b_scale, b_zero_point) != (
        None,
        0,
        None,
        0,
    ):
        raise ValueError(
            f"{fn}: quantized operands need both a_scale and b_scale, got {a_scale} and {b_scale}"
        )
    return getattr(tkernels, op)(a, b)
