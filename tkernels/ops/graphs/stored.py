"""Second and later derivatives that hold a row for every edge, since no operator has them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import Edge, is_best, leading, widen
from tkernels.ops.scatter.api import scatter, scatter_softmax
from tkernels.ops.scatter.reference import slots_of

SOURCE, TARGET = 0, 1


class Ends:
    """Differentiable steps between nodes and edges, in which a skipped edge has only zeros."""

    def __init__(self, edges: Edges, n_sources: int, n_targets: int) -> None:
        self._sizes, self._deterministic = (n_sources, n_targets), edges.deterministic
        source = slots_of(edges.source[:, None], (n_sources,), edges.source_range)
        target = slots_of(edges.target[:, None], (n_targets,), edges.target_range)
        self._is_kept = (source >= 0) & (target >= 0)
        self._ends = source.where(self._is_kept, -1), target.where(self._is_kept, -1)

    def of_edges(self, x: Tensor) -> Tensor:
        return widen(x).where(leading(self._is_kept, x.ndim), 0)

    def gather(self, x: Tensor, end: int) -> Tensor:
        """The row of `x` at this end of each edge."""
        x = widen(x)
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[self._ends[end]]  # -1 reads the zeros

    def reduce(self, rows: Tensor, end: int, reduce: str = "sum") -> Tensor:
        index, size, deterministic = self._ends[end], self._sizes[end], self._deterministic
        return scatter(
            rows, index, 0, size, reduce, out_of_range="skip", deterministic=deterministic
        )

    def softmax(self, logits: Tensor) -> Tensor:
        index, size, deterministic = self._ends[TARGET], self._sizes[TARGET], self._deterministic
        return scatter_softmax(
            logits, index, 0, size, out_of_range="skip", deterministic=deterministic
        )


class Winners(Ends):
    """As `Ends`, for the messages that equal their target's max or min."""

    def __init__(self, edges: Edges, x: Tensor, weight: Tensor | None, best: Tensor) -> None:
        super().__init__(edges, x.shape[0], best.shape[0])
        own = Edge(None if weight is None else leading(weight, x.ndim))
        sent, best = super().gather(x, SOURCE), super().gather(best, TARGET).to(best.dtype)
        self._wins = is_best(own, sent, best)

    def gather(self, x: Tensor, end: int) -> Tensor:
        return super().gather(x, end).where(self._wins, 0)


def second_derivatives(
    forward: Callable[..., Tensor],
    grad: Tensor,
    inputs: Sequence[Tensor | None],
    cotangents: Sequence[Tensor | None],
) -> tuple[Tensor | None, ...]:
    """The backward of a backward operator, which took `grad` to the gradients of `inputs`.

    `forward(*inputs)` is the forward operator in torch. `cotangents` has the gradient of each of
    those gradients, or None. The results are the gradients of `grad` and of `inputs`.
    """
    given = {n: x for n, x in enumerate(inputs) if x is not None}
    weights = {n: x for n, x in enumerate(cotangents) if x is not None}
    if not weights:
        return ()

    def with_given(given: dict[int, Tensor]) -> Tensor:
        return forward(*[given.get(n) for n in range(len(inputs))]).to(grad.dtype)

    def backward(grad: Tensor, given: dict[int, Tensor]) -> dict[int, Tensor]:
        (gradients,) = torch.func.vjp(with_given, given)[1](grad)
        return {n: gradients[n] for n in weights}

    of_grad, of_given = torch.func.vjp(backward, grad, given)[1](weights)
    return of_grad, *[of_given.get(n) for n in range(len(inputs))]
