"""What an edge contributes, as `scatter/kernels/edges.py` calls it. `formulas.py` has the twins."""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.terms import tied, widen
from tkernels.runtime.kernels import convert, exact_divide


@triton.jit
def message(weight: tl.tensor | None, x: tl.tensor) -> tl.tensor:
    x = widen(x)
    if weight is not None:
        x = widen(weight) * x
    return x


@triton.jit
def mean_share(weight: tl.tensor | None, grad: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The weight is divided, and not the gradient: there is one for a whole row."""
    count = tl.maximum(count, 1).to(widen(grad).dtype)
    one = tl.full([], 1, count.dtype)
    return exact_divide(message(weight, one), count) * widen(grad)


@triton.jit
def is_best(weight: tl.tensor | None, x: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Compared as rounded, for only that is known of the best."""
    return tied(widen(convert(message(weight, x), best.dtype)), widen(best))


@triton.jit
def share_if_best(
    weight: tl.tensor | None, share: tl.tensor, best: tl.tensor, x: tl.tensor
) -> tl.tensor:
    return tl.where(is_best(weight, x, best), message(weight, share), 0)
