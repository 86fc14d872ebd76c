"""Message passing."""

from torch import Tensor

from tkernels.ops.graphs import checks
from tkernels.ops.graphs.autograd import GATHER_SCATTER
from tkernels.ops.graphs.checks import FN
from tkernels.ops.scatter.checks import is_deterministic, reduction, size, unpack
from tkernels.ops.scatter.sorted_index import SortedIndex


def gather_scatter(
    x: Tensor,
    source: Tensor | SortedIndex,
    target: Tensor | SortedIndex,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """Message passing that stores no messages, forward or backward.

    It is `scatter(weight[..., None] * x[source], target, 0, dim_size, reduce)`, except that
    half-precision products are not rounded before they are reduced. It is differentiable in `x`
    and `weight`, any number of times.

    Args:
        x: `[N, F]`, or `[N, H, F]` with heads. Without a weight it may be of any dtype.
        source: Each edge's row of `x`. From `sort_index`, it spares backward its float atomics.
        target: Each edge's row of the result. From `sort_index`, it spares forward its atomics.
        dim_size: The result's rows. None takes it from a sorted `target`, or else from the largest
            one, which waits for the GPU.
        reduce: "sum" (or "add"), "mean", "max" ("amax") or "min" ("amin").
        weight: `[E]`, or `[E, H]` with heads. Its dtype is promoted with that of `x`.
        out_of_range: As in `scatter_nd`. "skip" drops an edge if either end is out of range.
        deterministic: As in `scatter_nd`.

    >>> x = torch.tensor([[1.0], [10.0], [100.0]])
    >>> source, target = torch.tensor([[0, 2, 1], [1, 1, 0]])
    >>> tkernels.gather_scatter(x, source, target, 3, weight=torch.tensor([2.0, 0.5, 1.0]))
    tensor([[10.],
            [52.],
            [ 0.]])
    """
    reduce = reduction(FN, reduce, checks.REDUCTIONS)
    checks.nodes(x, weight)
    source, _, source_range, by_source = unpack(FN, source, x.shape[0], out_of_range, "len(x)")
    target, dim_size, target_range, by_target = unpack(FN, target, dim_size, out_of_range)
    checks.ends(source, target)
    out, _ = GATHER_SCATTER(
        x, weight, None, None, source, target, *by_source, *by_target, source_range, target_range,
        is_deterministic(deterministic), size(FN, target, dim_size), reduce, "message",
    )  # fmt: skip
    return out
