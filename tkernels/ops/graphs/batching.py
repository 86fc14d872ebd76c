"""Message passing under `vmap`. Over one graph, the batch is one more axis of heads."""

from typing import Any

from tkernels.runtime.batching import Axes, Batched, batch_first


def _as_heads(size: int, axes: Axes, rows: tuple[Any, ...]) -> list[Any]:
    batched = (batch_first(x, at, size) for x, at in zip(rows, axes, strict=False))
    return [x if x is None else x.movedim(0, 1) for x in batched]


def _is_one_call(axes: Axes, x: Any) -> bool:
    """Whether all share a graph, and have an axis of features for the batch to go before."""
    return all(at is None for at in axes[4:]) and x.ndim - (axes[0] is not None) > 1


def gather_scatter(op: Any, size: int, axes: Axes, *args: Any) -> Batched:
    if not _is_one_call(axes, args[0]):
        return None
    return op(*_as_heads(size, axes, args[:4]), *args[4:]), (1, None)


def edge_dot(op: Any, size: int, axes: Axes, *args: Any) -> Batched:
    if not _is_one_call(axes, args[0]):
        return None
    return op(*_as_heads(size, axes, args[:4]), *args[4:]), 1
