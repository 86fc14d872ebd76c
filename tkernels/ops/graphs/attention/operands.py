"""The float arguments of `graph_attention`, as its operators take them."""

from typing import NamedTuple

from torch import Tensor

SCHEMA = "Tensor query, Tensor key, Tensor value, Tensor? edge, Tensor? att, Tensor? keep"


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    edge: Tensor | None
    att: Tensor | None  # [1, H, F]
    keep: Tensor | None


class Scoring(NamedTuple):
    score: str
    factor: float | None  # the scale of "dot", or the negative slope of "additive"

    def number(self, n_features: int) -> float:
        """None is the usual scale. It is found this late, since the size may be symbolic before."""
        return max(n_features, 1) ** -0.5 if self.factor is None else self.factor
