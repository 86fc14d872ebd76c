"""The edges of one call of a layer, with our two operators over them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels
from tkernels import SortedIndex
from tkernels.compat.pyg import functions, indices
from tkernels.runtime import guard


class Graph(NamedTuple):
    source: Tensor
    target: Tensor
    n_targets: int
    axis: int
    """Where the layer's tensors have their nodes."""
    is_static: bool
    """Whether later calls are meant to have the same edges."""

    @property
    def n_edges(self) -> int:
        return self.source.shape[0]

    def _ends(self, *at_source: Tensor) -> tuple[Tensor | SortedIndex, Tensor | SortedIndex]:
        """Only backward has a use for sorted sources."""
        target = indices.prepared(self.target, self.n_targets, self.is_static)
        if not guard.wants_gradient(at_source):
            return indices.plain(self.source), target
        return indices.prepared(self.source, at_source[0].shape[0], self.is_static), target

    def like_messages(self, per_edge: Tensor | None, x: Tensor) -> Tensor | None:
        """Broadcast to the shape of `x` at the sources, with the edges first. None if it cannot."""
        shape = *x.shape[: self.axis], self.n_edges, *x.shape[self.axis + 1 :]
        if per_edge is None or not functions.is_dense_real(per_edge) or per_edge.ndim > x.ndim:
            return None
        pairs = zip(per_edge.shape, shape[x.ndim - per_edge.ndim :], strict=True)
        if not all(size == wanted or size == 1 for size, wanted in pairs):
            return None
        return as_float(per_edge, x).expand(shape).movedim(self.axis, 0)

    def gather_scatter(self, x: Tensor, reduce: str, **terms: Any) -> Tensor:
        """`x` and the result have their nodes along `axis`. The terms have their edges first."""
        weight, edge = terms.get("weight"), terms.get("edge")
        reads_x = edge is not None or reduce in ("max", "min")
        if guard.wants_gradient([x, weight, edge] if reads_x else [weight]):
            x = x.clone()  # backward reads it, and with PyG's layer `x += layer(x, ...)` works
        if self.axis == 0:
            return tkernels.gather_scatter(x, *self._ends(x), self.n_targets, reduce, **terms)
        x = x.movedim(self.axis, 0)
        out = tkernels.gather_scatter(x, *self._ends(x), self.n_targets, reduce, **terms)
        return out.movedim(0, self.axis).contiguous()

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, **options: Any
    ) -> Tensor:
        """Dropout is drawn for a tensor like PyG's weights, so a seed drops the same edges."""
        dtype = query.dtype
        for each in (key, options.get("att"), options.get("edge")):
            dtype = dtype if each is None else torch.promote_types(dtype, each.dtype)
        dtype = functions.softmax_dtype(dtype, query.device)
        if dropout:
            ones = torch.ones(self.n_edges, query.shape[1], dtype=dtype, device=query.device)
            options["keep"] = torch.nn.functional.dropout(ones, dropout)
        out = tkernels.graph_attention(query, key, value, *self._ends(key, value), **options)
        return out.to(torch.promote_types(dtype, out.dtype))


def as_float(per_edge: Tensor, x: Tensor) -> Tensor:
    """Integers and bools take the dtype that they would in a product with `x`."""
    return per_edge if per_edge.is_floating_point() else per_edge.to(x.dtype)
