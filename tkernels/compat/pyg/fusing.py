"""The layers whose message is a neighbour's row, perhaps times a weight: one `gather_scatter`."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

import tkernels
from tkernels.compat._replacing import takes_cpu_path
from tkernels.compat._switching import is_traced
from tkernels.compat.pyg import indices, stock
from tkernels.compat.pyg.functions import is_dense_float, is_small_for_the_cpu
from tkernels.compat.pyg.scattering import Layer
from tkernels.runtime import dtypes, guard

_WEIGHTS = {
    "GCNConv": ["edge_weight"],
    "GraphConv": ["edge_weight"],
    "GATConv": ["alpha"],
    "SAGEConv": [],
    "GINConv": [],
}
"""The arguments of each known layer's `message` after `x_j`."""

_INHERITED = "aggregate", "update", "_collect", "_lift", "_index_select", "_index_select_safe"
"""The methods of `MessagePassing` that its `propagate` calls, and ours does not."""

_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("", "_pre")
]


def _known_base(cls: type) -> type | None:
    pygs = (x for x in cls.__mro__ if x.__module__.startswith("torch_geometric.nn.conv."))
    return next((x for x in pygs if x.__name__ in _WEIGHTS), None)


def can_fuse(cls: type) -> bool:
    """Whether it is, or derives from, a known layer. `obstacle` looks at its methods."""
    base: Any = _known_base(cls)
    if base is None:
        return False
    name = f"{base.__name__}.message"
    wanted = ["x_j", *_WEIGHTS[base.__name__]]
    if stock.is_pygs(base.message, name):
        _, *found = inspect.signature(base.message).parameters
        if found != wanted:
            raise TypeError(
                f"accelerate: in this release of PyG, {name} must take ({', '.join(wanted)}), "
                f"got ({', '.join(found)})"
            )
    return True


def obstacle(layer: Any) -> str | None:
    """What would read or change a `Fused` layer's messages, or reduce them in another way."""
    aggregation = layer.aggr_module
    if getattr(aggregation, "basic_reduction", None) is None:
        return "its aggregation is no plain sum, mean, max or min"
    if layer.explain:
        return "it is being explained"
    if stock.has_hooks(aggregation) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has a hook"
    propagate = layer.own_class.propagate
    if stock.is_generated(propagate, "propagate"):
        if not stock.is_generated(stock.method(layer, "collect"), "collect"):
            return "collect is not PyG's"
    elif not stock.is_pygs(propagate, "MessagePassing.propagate"):
        return "propagate is not PyG's"
    for part in (layer, aggregation):
        for name, qualified in part.passed_by.items():
            if not stock.is_pygs(stock.method(part, name), qualified):
                return f"{qualified} is not PyG's"
    return None


def is_edge_list(edges: Any) -> bool:
    is_dense = isinstance(edges, Tensor) and edges.layout == torch.strided
    return is_dense and edges.dtype in dtypes.INDICES


def _per_edge(name: str, weight: Any, n_edges: int, x: Tensor, axis: int) -> Tensor | None:
    """As `gather_scatter` takes it once `axis` comes first, or None if it broadcasts otherwise."""
    if not isinstance(weight, Tensor) or weight.is_complex() or not guard.are_plain([weight]):
        return None
    if name == "alpha":
        fits = axis == 0 and weight.shape == (n_edges, *x.shape[1:-1])
    elif fits := axis == x.ndim - 2 and weight.numel() == n_edges:
        weight = weight.view(n_edges, *[1] * axis).expand(n_edges, *x.shape[:axis])
    return (weight if weight.is_floating_point() else weight.to(x.dtype)) if fits else None


class Fused(Layer):
    replaces = (*Layer.replaces, "_check_input", "_set_size")
    weight_names: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if base := _known_base(cls):
            cls.weight_names = _WEIGHTS[base.__name__]
            cls.passed_by = {name: f"MessagePassing.{name}" for name in _INHERITED}
            cls.passed_by["message"] = f"{base.__name__}.message"
            if "message_and_aggregate" in vars(base):
                cls.passed_by["message_and_aggregate"] = f"{base.__name__}.message_and_aggregate"

    def propagate(self, /, *args: Any, **kwargs: Any) -> Any:
        """A subclass's own may take any arguments."""
        is_known = len(args) + ("edge_index" in kwargs) == 1 and not is_traced()
        out = self._fused(*args, **kwargs) if is_known else None
        return super().propagate(*args, **kwargs) if out is None else out

    _jinja_propagate = propagate  # which PyG puts back when it has done explaining

    def _is_for_pyg(self, edge_index: Any, x: Tensor, weights: dict[str, Any]) -> bool:
        """Whether PyG serves this call as well as we would, or reads it in another way."""
        is_small = is_small_for_the_cpu(x, self.node_dim, edge_index.numel() // 2)
        is_sorted = getattr(edge_index, "is_sorted_by_col", False)
        if not (is_sorted and self.fuse and self.SUPPORTS_FUSED_EDGE_INDEX):
            return is_small
        # PyG takes these edges for a sparse matrix, and multiplies by it whatever the flow is.
        if self.flow != "source_to_target":
            return True
        if not takes_cpu_path(x) or edge_index.dtype != torch.int64:
            return False
        is_plain_sum = self.aggr in ("sum", "add", "mean") and x.ndim == 2
        return is_small or (is_plain_sum and not guard.wants_gradient(weights.values()))

    def _fused(self, /, edge_index: Any, x: Any = None, size: Any = None, **weights: Any) -> Any:
        """None if this call must be PyG's."""
        if not is_edge_list(edge_index):
            return None
        start, end = (0, 1) if self.flow == "source_to_target" else (1, 0)
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        x, at_end = x if is_pair else (x, x)
        if start == 1 and x is not at_end:  # PyG's two `propagate`s read this pair differently
            return None
        if [*weights] != self.weight_names or not is_dense_float(x) or x.ndim < 2:
            return None
        if self._is_for_pyg(edge_index, x, weights) or obstacle(self):
            return None

        sizes = self._check_input(edge_index, size)
        if is_pair and isinstance(at_end, Tensor):
            self._set_size(sizes, end, at_end)
        self._set_size(sizes, start, x)
        n_sources, axis, weight = sizes[start], self.node_dim % x.ndim, None
        n_targets = n_sources if sizes[end] is None else sizes[end]
        n_targets = int(n_targets) if isinstance(n_targets, Tensor) else n_targets
        for name, given in weights.items():
            weight = _per_edge(name, given, edge_index.shape[1], x, axis)
            if weight is None and given is not None:
                return None

        reduce = self.aggr_module.basic_reduction
        is_static = getattr(self, "cached", False) or getattr(edge_index, "is_sorted", False)
        target = indices.prepared(edge_index[end], n_targets, is_static)
        if x.requires_grad and torch.is_grad_enabled():
            source = indices.prepared(edge_index[start], x.shape[axis], is_static)
        else:
            source = indices.plain(edge_index[start])
        if axis == 0:
            return tkernels.gather_scatter(x, source, target, n_targets, reduce, weight=weight)
        x = x.movedim(axis, 0)
        out = tkernels.gather_scatter(x, source, target, n_targets, reduce, weight=weight)
        return out.movedim(0, axis).contiguous()
