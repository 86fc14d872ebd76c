"""Arm Compute Library's Scatter."""

from torch import Tensor

import tkernels
from tkernels.runtime import checks


def scatter(
    src: Tensor,
    updates: Tensor,
    indices: Tensor,
    func: str = "update",
    zero_initialization: bool = False,
) -> Tensor:
    """ScatterND that skips any index with a negative or too-large component.

    Shapes are row-major, the reverse of how ACL writes them. As in ACL the result is repeatable
    and `zero_initialization` goes with "add" only. float16 sums are rounded once, not at each step.

    >>> indices = torch.tensor([[1], [-1], [1]])
    >>> tkernels.compat.acl.scatter(torch.zeros(3), torch.tensor([1.0, 2.0, 3.0]), indices)
    tensor([0., 3., 0.])
    """
    fn = "acl.scatter"
    checks.option(fn, "func", func, ("update", "add", "sub", "max", "min"))
    if zero_initialization and func != "add":
        raise ValueError(f"{fn}: func must be 'add' with zero_initialization, got {func!r}")
    return tkernels.scatter_nd(
        src,
        indices,
        updates,
        func,
        zero_init=zero_initialization,
        out_of_range="skip",
        deterministic=True,
    )
