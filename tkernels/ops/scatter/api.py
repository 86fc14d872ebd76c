"""Scatter."""

from torch import Tensor

from tkernels.ops.scatter import checks, gradients, reference
from tkernels.runtime import guard
from tkernels.runtime.operator import Operator

_ARGUMENTS = (
    "Tensor indices, Tensor updates,"
    " str reduce, bool zero_init, str out_of_range, bool deterministic"
)
_SCATTER_ND: Operator = Operator(
    f"scatter_nd(Tensor data, {_ARGUMENTS}) -> Tensor",
    check=checks.scatter_nd,
    prepare=checks.place_updates,
    reference=reference.scatter_nd,
    plan="tkernels.ops.scatter.plan:scatter_nd",
    gradient=gradients.gradient(lambda *args: _SCATTER_ND(*args)),
)
_SCATTER_ND_INTO = Operator(
    f"scatter_nd_into(Tensor(a!) data, {_ARGUMENTS}) -> ()",
    check=checks.scatter_nd_,
    prepare=checks.separate_from_data,
    reference=reference.scatter_nd_,
    plan="tkernels.ops.scatter.plan:scatter_nd_",
)


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str = "update",
    *,
    zero_init: bool = False,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """A contiguous copy of `data` with slices of `updates` reduced into it.

    `indices` is `[*batch, k]` and addresses the first k axes of `data`; `updates` is
    `[*batch, *data.shape[k:]]`. The existing value takes part. Integers wrap, NaN propagates
    through max and min, and float16 and bfloat16 accumulate in float32 and are rounded once.

    Args:
        reduce: "update", where the last duplicate wins as a whole slice; "add" (or "sum"), "sub",
            "mul" ("prod"), "max" ("amax") or "min" ("amin").
        zero_init: Start from zeros instead of the values in `data`.
        out_of_range: "error" is an IndexError on the CPU and a device assertion on a GPU. "wrap"
            first counts negative components from the end. "skip" drops the update.
        deterministic: Add floats in a fixed order; all else is always repeatable. None follows
            `torch.use_deterministic_algorithms`.

    >>> indices = torch.tensor([[0], [2], [0]])
    >>> tkernels.scatter_nd(torch.ones(3), indices, torch.tensor([1.0, 2.0, 3.0]), "add")
    tensor([5., 1., 3.])
    """
    reduce, deterministic = (
        checks.reduction("scatter_nd", reduce),
        checks.is_deterministic(deterministic),
    )
    return _SCATTER_ND(data, indices, updates, reduce, bool(zero_init), out_of_range, deterministic)


def scatter_nd_(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str = "update",
    *,
    zero_init: bool = False,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """`scatter_nd` in place, in time proportional to the updates unless a gradient is needed.

    On the CPU a refused call leaves `data` untouched.

    >>> data, indices = torch.zeros(2, 2), torch.tensor([[0, 1], [5, 5]])
    >>> _ = tkernels.scatter_nd_(data, indices, torch.ones(2), out_of_range="skip")
    >>> data
    tensor([[0., 1.],
            [0., 0.]])
    """
    reduce, deterministic = (
        checks.reduction("scatter_nd_", reduce),
        checks.is_deterministic(deterministic),
    )
    rest = (indices, updates, reduce, bool(zero_init), out_of_range, deterministic)
    if guard.wants_gradient((data, updates)) or guard.is_transformed():
        checks.scatter_nd_(data, *rest)
        # Backward may need these values, and the copy would overwrite them.
        start, values = (
            x.clone() if reduce in ("mul", "max", "min") else x for x in (data, updates)
        )
        return data.copy_(_SCATTER_ND(start, indices, values, *rest[2:]))
    _SCATTER_ND_INTO(data, *rest)
    return data
