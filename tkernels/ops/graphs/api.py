"""Message passing."""

from torch import Tensor

from tkernels.ops.graphs import checks
from tkernels.ops.graphs.autograd import reduce_messages
from tkernels.ops.graphs.checks import FN
from tkernels.ops.graphs.edge_features import GATHER_ADD_SCATTER
from tkernels.ops.scatter.arguments import reduction, size
from tkernels.ops.scatter.sorted_index import SortedIndex


def gather_scatter(
    x: Tensor,
    source: Tensor | SortedIndex,
    target: Tensor | SortedIndex,
    dim_size: int | None = None,
    reduce: str = "sum",
    *,
    weight: Tensor | None = None,
    edge: Tensor | None = None,
    activation: str | None = None,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """Message passing that stores no messages, forward or backward.

    It is `scatter(weight * activation(x[source] + edge), target, 0, dim_size, reduce)`, except
    that half-precision messages are not rounded before they are reduced. It is differentiable in
    `x`, `weight` and `edge`, any number of times. Their dtypes are promoted.

    Args:
        x: `[N, F]`, or `[N, H, F]` with heads. Alone, it may be of any dtype.
        source: Each edge's row of `x`. From `sort_index`, it spares backward its float atomics.
        target: Each edge's row of the result. From `sort_index`, it spares forward its atomics.
        dim_size: The result's rows. None takes it from a sorted `target`, or else from the largest
            one, which waits for the GPU.
        reduce: "sum" (or "add"), "mean", "max" ("amax") or "min" ("amin").
        weight: `[E]`, or `[E, H]` with heads. Or one for each feature, in the shape of `x[source]`.
        edge: The edges' own features, in the shape of `x[source]`.
        activation: None or "relu".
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
    checks.operands(x, weight, edge, activation)
    sizes = x.shape[0], dim_size, ("len(x)", "dim_size")
    edges, dim_size = checks.edges_of(FN, source, target, *sizes, out_of_range, deterministic)
    dim_size = size(FN, edges.target, dim_size)
    if edge is not None:
        return GATHER_ADD_SCATTER(x, weight, edge, *edges, dim_size, reduce, activation)[0]
    x = x if activation is None else x.relu()  # once for each node, and not for each edge
    return reduce_messages(x, weight, edges, dim_size, reduce)
