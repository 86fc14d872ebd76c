"""A list of edges, as the operators take it."""

from typing import NamedTuple

from torch import Tensor

SCHEMA = (
    "Tensor source, Tensor target, Tensor? source_order, Tensor? source_offsets,"
    " Tensor? target_order, Tensor? target_offsets, str source_range, str target_range,"
    " bool deterministic"
)
N_TENSORS = 6


class Edges(NamedTuple):
    source: Tensor
    target: Tensor
    source_order: Tensor | None  # these four are for an end that came as a SortedIndex
    source_offsets: Tensor | None
    target_order: Tensor | None
    target_offsets: Tensor | None
    source_range: str  # each end's `out_of_range`
    target_range: str
    deterministic: bool

    def reversed(self) -> "Edges":
        return Edges(
            self.target, self.source, self.target_order, self.target_offsets, self.source_order,
            self.source_offsets, self.target_range, self.source_range, self.deterministic,
        )  # fmt: skip
