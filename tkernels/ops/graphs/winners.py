"""The messages that equal their target's max or min, with a row for every edge.

Only the second and later derivatives of a max or min need them.
"""

import torch
from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.graphs.formulas import is_best, widen
from tkernels.ops.scatter.api import scatter
from tkernels.ops.scatter.reference import slots_of

SOURCE, TARGET = 0, 1


class Winners:
    def __init__(self, edges: Edges, x: Tensor, weight: Tensor | None, best: Tensor) -> None:
        self._sizes, self._deterministic = (x.shape[0], best.shape[0]), edges.deterministic
        self._ends = (
            slots_of(edges.source[:, None], (x.shape[0],), edges.source_range),
            slots_of(edges.target[:, None], (best.shape[0],), edges.target_range),
        )
        self._rank = x.ndim
        is_kept = self.per_edge((self._ends[0] >= 0) & (self._ends[1] >= 0))
        weight = None if weight is None else self.per_edge(weight)
        self._wins = is_kept & is_best(weight, self._rows(x, SOURCE), self._rows(best, TARGET))

    def per_edge(self, values: Tensor) -> Tensor:
        """One value an edge, or an edge and head, with the axes that a message has."""
        return values[(..., *[None] * (self._rank - values.ndim))]

    def _rows(self, x: Tensor, end: int) -> Tensor:
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])[self._ends[end]]  # -1 reads the zeros

    def gather(self, x: Tensor, end: int) -> Tensor:
        """The row of `x` at this end of each edge, with 0 where the message did not win."""
        return widen(self._rows(x, end)).where(self._wins, 0)

    def sum(self, rows: Tensor, end: int) -> Tensor:
        index, size = self._ends[end], self._sizes[end]
        return scatter(rows, index, 0, size, out_of_range="skip", deterministic=self._deterministic)
