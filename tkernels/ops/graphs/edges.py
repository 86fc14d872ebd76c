"""A list of edges, as the operators take it."""

from typing import Any, NamedTuple

from torch import Tensor

SCHEMA = (
    "Tensor source, Tensor target, Tensor? source_order, Tensor? source_offsets,"
    " Tensor? target_order, Tensor? target_offsets, str source_range, str target_range,"
    " bool deterministic"
)
_N_TENSORS = 6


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
            source=self.target,
            target=self.source,
            source_order=self.target_order,
            source_offsets=self.target_offsets,
            target_order=self.source_order,
            target_offsets=self.source_offsets,
            source_range=self.target_range,
            target_range=self.source_range,
            deterministic=self.deterministic,
        )


def save(ctx: Any, edges: Edges, *tensors: Tensor | None) -> None:
    """Keep the edges and some tensors for backward."""
    ctx.edge_options = edges[_N_TENSORS:]
    ctx.save_for_backward(*edges[:_N_TENSORS], *tensors)


def saved(ctx: Any) -> tuple[Edges, Any]:
    tensors = ctx.saved_tensors
    return Edges(*tensors[:_N_TENSORS], *ctx.edge_options), tensors[_N_TENSORS:]
