"""The layers whose message is a neighbour's row, perhaps times a weight: one `gather_scatter`."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

import tkernels
from tkernels.compat._switching import is_traced
from tkernels.compat.pyg import indices
from tkernels.compat.pyg.functions import is_dense_float
from tkernels.compat.pyg.scattering import Layer
from tkernels.runtime import dtypes

_WEIGHTS = {
    "GCNConv.message": ["edge_weight"],
    "GraphConv.message": ["edge_weight"],
    "GATConv.message": ["alpha"],
    "SAGEConv.message": [],
    "GINConv.message": [],
}
"""The arguments of each known message after `x_j`."""

_PASSED_BY = ("message", "aggregate", "update", "message_and_aggregate")
_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("", "_pre")
]


def home(method: Any) -> str:
    """Where its code was defined, which `functools.wraps` does not copy."""
    return getattr(method, "__globals__", {}).get("__name__", "")


def can_fuse(cls: Any) -> bool:
    """Whether all that `Fused` passes by is PyG's own."""
    name = cls.message.__qualname__
    is_stock = all(home(getattr(cls, x)).startswith("torch_geometric.nn.") for x in _PASSED_BY)
    if not is_stock or name not in _WEIGHTS:
        return False
    wanted, found = ["self", "x_j", *_WEIGHTS[name]], [*inspect.signature(cls.message).parameters]
    if found != wanted:
        raise TypeError(
            f"accelerate: in this release of PyG, {name} must take ({', '.join(wanted[1:])}), "
            f"got ({', '.join(found[1:])})"
        )
    # PyG generates a `propagate` for each class, in a module of its own.
    return home(cls.propagate).endswith(("_propagate", ".conv.message_passing")) and all(
        getattr(cls, x).__qualname__ == f"MessagePassing.{x}" for x in ("aggregate", "update")
    )


def is_only_its_forward(module: Any) -> bool:
    """Whether calling a module does nothing more. One that is lazy or pruned has a hook."""
    return "forward" not in module.__dict__ and not any(
        getattr(module, hooks) or getattr(torch.nn.modules.module, f"_global{hooks}")
        for hooks in (
            "_forward_hooks",
            "_forward_pre_hooks",
            "_backward_hooks",
            "_backward_pre_hooks",
        )
    )


def needs_messages(layer: Any) -> bool:
    """Whether a hook, a patch or an explainer may want to read or change the layer's messages."""
    return bool(
        layer.explain
        or not is_only_its_forward(layer.aggr_module)
        or any(getattr(layer, hooks) for hooks in _HOOKS)
        or any(
            name in layer.__dict__ or getattr(type(layer), name) is not stock
            for name, stock in layer.passed_by.items()
        )
    )


def is_edge_list(edges: Any) -> bool:
    is_dense = isinstance(edges, Tensor) and edges.layout == torch.strided
    return is_dense and edges.dtype in dtypes.INDICES


def _per_edge(name: str, weight: Any, n_edges: int, x: Tensor, axis: int) -> Tensor | None:
    """As `gather_scatter` takes it once `axis` comes first, or None if it broadcasts otherwise."""
    if not isinstance(weight, Tensor) or weight.is_complex():
        return None
    if name == "alpha":
        fits = axis == 0 and weight.shape == (n_edges, *x.shape[1:-1])
    elif fits := axis == x.ndim - 2 and weight.numel() == n_edges:
        weight = weight.view(n_edges, *[1] * axis).expand(n_edges, *x.shape[:axis])
    return (weight if weight.is_floating_point() else weight.to(x.dtype)) if fits else None


class Fused(Layer):
    replaces = (*Layer.replaces, "_check_input", "_set_size")
    weight_names: ClassVar[list[str]]
    passed_by: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "message"):  # a subclass without one is only another mixin
            cls.passed_by = {name: getattr(cls, name) for name in _PASSED_BY}
            cls.weight_names = _WEIGHTS[cls.message.__qualname__]

    def propagate(self, edge_index: Any, *args: Any, **kwargs: Any) -> Any:
        out = None if args or is_traced() else self._fused(edge_index, **kwargs)
        return super().propagate(edge_index, *args, **kwargs) if out is None else out

    _jinja_propagate = propagate  # which PyG puts back when it has done explaining

    def _fused(self, edges: Any, /, x: Any = None, size: Any = None, **weights: Any) -> Any:
        """None if this call must be PyG's."""
        reduce = getattr(self.aggr_module, "basic_reduction", None)
        if reduce is None or needs_messages(self) or not is_edge_list(edges):
            return None
        start, end = (0, 1) if self.flow == "source_to_target" else (1, 0)
        is_pair = isinstance(x, tuple | list) and len(x) == 2
        x, at_end = x if is_pair else (x, x)
        if start == 1 and x is not at_end:  # PyG's two `propagate`s read this pair differently
            return None
        if [*weights] != self.weight_names or not is_dense_float(x) or x.ndim < 2:
            return None

        sizes = self._check_input(edges, size)
        if is_pair and isinstance(at_end, Tensor):
            self._set_size(sizes, end, at_end)
        self._set_size(sizes, start, x)
        n_sources, axis, weight = sizes[start], self.node_dim % x.ndim, None
        n_targets = n_sources if sizes[end] is None else sizes[end]
        n_targets = int(n_targets) if isinstance(n_targets, Tensor) else n_targets
        for name, given in weights.items():
            weight = _per_edge(name, given, edges.shape[1], x, axis)
            if weight is None and given is not None:
                return None

        is_static = getattr(self, "cached", False) or getattr(edges, "is_sorted", False)
        target = indices.prepared(edges[end], n_targets, is_static)
        if x.requires_grad and torch.is_grad_enabled():
            source = indices.prepared(edges[start], x.shape[axis], is_static)
        else:
            source = indices.plain(edges[start])
        if axis == 0:
            return tkernels.gather_scatter(x, source, target, n_targets, reduce, weight=weight)
        x = x.movedim(axis, 0)
        out = tkernels.gather_scatter(x, source, target, n_targets, reduce, weight=weight)
        return out.movedim(0, axis).contiguous()
