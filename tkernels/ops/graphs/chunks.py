"""Edges on the CPU path, which takes a chunk of them at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.scatter import reference as scatter

CHUNK_VALUES = 2**17
"""The values of the messages that exist at once: few enough to stay in a core's cache."""


class Chunk(NamedTuple):
    source: Tensor
    target: Tensor
    edge: slice | Tensor  # which of all the edges these are


class KeptEdges:
    """Those that are not skipped. One that is out of range otherwise is an IndexError."""

    def __init__(self, fn: str, edges: Edges, n_sources: int, n_targets: int) -> None:
        source, target, self._kept = edges.source, edges.target, None
        if not (scatter.all_within(source, n_sources) and scatter.all_within(target, n_targets)):
            source = scatter.resolve(fn, "source", source, n_sources, edges.source_range)
            target = scatter.resolve(fn, "target", target, n_targets, edges.target_range)
            (self._kept,) = ((source >= 0) & (target >= 0)).nonzero(as_tuple=True)
            source, target = source[self._kept], target[self._kept]
        self.source, self.target = source, target.long()

    def chunks(self, *rows: Tensor) -> Iterator[Chunk]:
        """Of a size that suits the widest of `rows`."""
        width = max([math.prod(x.shape[1:]) for x in rows])
        step = max(CHUNK_VALUES // max(width, 1), 1)
        for first in range(0, len(self.source), step):
            part = slice(first, first + step)
            edge = part if self._kept is None else self._kept[part]
            yield Chunk(self.source[part], self.target[part], edge)

    def clear_skipped(self, *per_edge: Tensor | None) -> None:
        """Give 0 to the edges that no chunk will write."""
        for x in per_edge:
            if x is not None and self._kept is not None:
                x.zero_()
