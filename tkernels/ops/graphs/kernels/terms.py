"""What an edge contributes, as `scatter/kernels/edges.py` calls it. `formulas.py` has the twins.

A gradient flows along the reversed edges. There, the source's operand is a target's *share* of the
gradient, and the slot's is the row `x` that the edge sent.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.edges import Edge
from tkernels.ops.scatter.kernels.terms import tied, widen
from tkernels.runtime.kernels import convert, exact_divide, maximum


@triton.jit
def activated(edge: Edge, x: tl.tensor) -> tl.tensor:
    """The message before it is weighted."""
    x = widen(x)
    if edge.features is not None:
        x += widen(edge.features)
    if edge.activation is not None:
        x = maximum(x, tl.zeros_like(x))
    return x


@triton.jit
def weighted(edge: Edge, x: tl.tensor) -> tl.tensor:
    x = widen(x)
    if edge.weight is not None:
        x = widen(edge.weight) * x
    return x


@triton.jit
def message(edge: Edge, x: tl.tensor) -> tl.tensor:
    return weighted(edge, activated(edge, x))


@triton.jit
def mean_share(edge: Edge, grad: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The weight is divided, and not the gradient: there is usually one for a whole row."""
    count = tl.maximum(count, 1).to(widen(grad).dtype)
    return exact_divide(weighted(edge, tl.full([], 1, count.dtype)), count) * widen(grad)


@triton.jit
def is_best(edge: Edge, x: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Compared as rounded, for only that is known of the best."""
    return tied(widen(convert(message(edge, x), best.dtype)), widen(best))


@triton.jit
def share_if_active(edge: Edge, share: tl.tensor, x: tl.tensor) -> tl.tensor:
    share = weighted(edge, share)
    if edge.activation is not None:
        share = tl.where(activated(edge, x) == 0, 0, share)
    return share


@triton.jit
def share_if_best(edge: Edge, share: tl.tensor, best: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(is_best(edge, x, best), share_if_active(edge, share, x), 0)
