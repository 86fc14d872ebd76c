"""Attention over edges."""

from torch import Tensor

from tkernels.ops.graphs.attention import checks
from tkernels.ops.graphs.attention.autograd import GRAPH_ATTENTION
from tkernels.ops.graphs.attention.operands import Operands
from tkernels.ops.graphs.checks import edges_of
from tkernels.ops.scatter.sorted_index import SortedIndex


def graph_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    source: Tensor | SortedIndex,
    target: Tensor | SortedIndex,
    *,
    score: str = "dot",
    att: Tensor | None = None,
    edge: Tensor | None = None,
    scale: float | None = None,
    negative_slope: float = 0.2,
    keep: Tensor | None = None,
    out_of_range: str = "error",
    deterministic: bool | None = None,
) -> Tensor:
    """For each target and head, the sum of its edges' messages, weighted by a softmax over them.

    Nothing of edges x heads x features is allocated, forward or backward, but the gradient of
    `edge`. The result is `[M, H, G]`, in the promoted dtype of the float arguments, each of which
    has a gradient. A target without edges gets 0.

    Args:
        query: `[M, H, F]`, a row for each target. F is at most 4,096, and so is G.
        key: `[N, H, F]`, a row for each source.
        value: `[N, H, G]`.
        source: Each edge's row of `key` and `value`. From `sort_index`, it spares backward its
            float atomics.
        target: Each edge's row of `query`. Unless it is from `sort_index`, it is sorted once for
            this call and its backward.
        score: With "dot", an edge's logit is `scale * (query * (key + edge)).sum(-1)` and its
            message `value + edge`. With "additive", they are
            `(att * leaky_relu(query + key + edge, negative_slope)).sum(-1)` and `value`.
        att: `[H, F]`, for "additive". None stands for ones.
        edge: `[E, H, F]`, the edges' own features.
        scale: For "dot". None stands for `F ** -0.5`.
        negative_slope: For "additive".
        keep: `[E, H]`, which multiplies the weights after the softmax. Pass dropout's mask here,
            with its scaling.
        out_of_range: As in `gather_scatter`.
        deterministic: As in `scatter_nd`. The result always repeats; this is for the gradients of
            `key`, `value` and `att`.

    >>> query, key = torch.zeros(2, 1, 4), torch.randn(3, 1, 4)
    >>> value = torch.tensor([1.0, 10.0, 100.0]).view(3, 1, 1)
    >>> source, target = torch.tensor([[0, 2, 1], [1, 1, 0]])
    >>> tkernels.graph_attention(query, key, value, source, target).flatten()
    tensor([10.0000, 50.5000])
    """
    checks.tensors(Operands(query, key, value, edge, att, keep))
    scoring = checks.scoring(score, att, scale, negative_slope)
    sizes = key.shape[0], query.shape[0], ("len(key)", "len(query)")
    edges, _ = edges_of(checks.FN, source, target, *sizes, out_of_range, deterministic)
    att = None if att is None else att[None]
    return GRAPH_ATTENTION(query, key, value, edge, att, keep, *edges, *scoring)[0]
