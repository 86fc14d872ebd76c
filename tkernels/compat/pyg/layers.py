"""The layers that are fused, each with a recipe: its messages in terms of our operators.

A recipe takes the layer, the graph, and what PyG's `message` takes, except that `x_j`, `x_i` and
their like still have a row for each node, not each edge. It returns the aggregated messages, or
None if this call must be PyG's. It decides that before it draws dropout or calls a submodule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.compat.pyg import functions, indices
from tkernels.compat.pyg.graph import Graph, as_float


def _reduction(layer: Any) -> str:
    return layer.aggr_module.basic_reduction


def _weighted(layer: Any, graph: Graph, x: Tensor, weight: Tensor | None = None) -> Tensor | None:
    """A neighbour's row, perhaps times a number for each edge."""
    if weight is not None:
        if graph.axis != x.ndim - 2 or weight.numel() != graph.n_edges:
            return None
        weight = as_float(weight, x).view(graph.n_edges, *[1] * graph.axis)
        weight = weight.expand(graph.n_edges, *x.shape[: graph.axis])
    return graph.gather_scatter(x, _reduction(layer), weight=weight)


def _weighted_heads(layer: Any, graph: Graph, x: Tensor, weight: Tensor | None) -> Tensor | None:
    if weight is None or graph.axis != 0 or weight.shape != (graph.n_edges, *x.shape[1:-1]):
        return None
    return graph.gather_scatter(x, _reduction(layer), weight=as_float(weight, x))


def _filtered(layer: Any, graph: Graph, x: Tensor, filters: Tensor | None) -> Tensor | None:
    """A weight for each edge and feature."""
    weight = graph.like_messages(filters, x)
    return None if weight is None else graph.gather_scatter(x, _reduction(layer), weight=weight)


def _gine(layer: Any, graph: Graph, x: Tensor, edge_attr: Tensor | None) -> Tensor | None:
    if edge_attr is None or (layer.lin is None and edge_attr.shape[-1:] != x.shape[-1:]):
        return None
    edge = graph.like_messages(edge_attr if layer.lin is None else layer.lin(edge_attr), x)
    if edge is None:
        return None
    return graph.gather_scatter(x, _reduction(layer), edge=edge, activation="relu")


def _rgcn(layer: Any, graph: Graph, x: Tensor, edge_type_ptr: Tensor | None) -> Tensor | None:
    """It passes offsets only for pyg-lib, which multiplies each edge's row by a matrix."""
    return _weighted(layer, graph, x) if edge_type_ptr is None else None


def _eg(layer: Any, graph: Graph, x: Tensor, symnorm: Tensor | None) -> Tensor | None:
    def aggregated(name: str) -> Tensor:
        if name == "symnorm":
            return graph.gather_scatter(x, "sum", weight=symnorm)
        if name not in ("var", "std"):
            return graph.gather_scatter(x, name)
        variance = graph.gather_scatter(x * x, "mean") - graph.gather_scatter(x, "mean") ** 2
        return variance if name == "var" else variance.clamp(min=1e-5).sqrt()

    if x.ndim != 2 or ("symnorm" in layer.aggregators and symnorm is None):
        return None
    each = [aggregated(name) for name in layer.aggregators]
    return each[0] if len(each) == 1 else torch.stack(each, 1)


def _hypergraph(
    layer: Any, graph: Graph, x: Tensor, norm: Tensor, attention: Tensor | None
) -> Tensor | None:
    weight = norm[indices.plain(graph.target)].view(-1, 1)
    weight = weight.expand(-1, layer.heads) if attention is None else weight * attention
    return _weighted_heads(layer, graph, x.view(-1, layer.heads, layer.out_channels), weight)


def _fa(
    layer: Any, graph: Graph, x: Tensor, at_source: Tensor, at_target: Tensor, weight: Tensor | None
) -> Tensor | None:
    """Its message for a feature of 1 is each edge's weight, with dropout."""
    if x.ndim != 2 or graph.axis != 0:
        return None
    gates = at_source[indices.plain(graph.source)], at_target[indices.plain(graph.target)]
    return _weighted(layer, graph, x, layer.message(x.new_ones(1, 1), *gates, weight))


def _dropout(layer: Any) -> float:
    return layer.dropout if layer.training else 0


def _by_node_scores(
    layer: Any,
    graph: Graph,
    x: Tensor,
    at_source: Tensor,
    at_target: Tensor | None,
    of_edge: Tensor | None = None,
) -> Tensor:
    """Additive attention where each end, and perhaps the edge, has one score for each head."""
    if at_target is None:
        at_target = at_source.new_zeros(graph.n_targets, layer.heads)
    return graph.attention(
        at_target[..., None],
        at_source[..., None],
        x,
        _dropout(layer),
        score="additive",
        edge=of_edge,
        negative_slope=layer.negative_slope,
    )


def _edge_heads(layer: Any, graph: Graph, edge_attr: Tensor) -> Tensor:
    edge = layer.lin_edge(edge_attr).view(-1, layer.heads, layer.out_channels)
    return edge.expand(graph.n_edges, -1, -1)


def _as_matrix(edge_attr: Tensor) -> Tensor:
    return edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr


def _gat(
    layer: Any,
    graph: Graph,
    x: Tensor,
    at_source: Tensor,
    at_target: Tensor | None,
    edge_attr: Tensor | None,
) -> Tensor:
    of_edge = None
    if edge_attr is not None and layer.lin_edge is not None and graph.n_edges != 0:
        edge = _edge_heads(layer, graph, _as_matrix(edge_attr))
        of_edge = (edge * layer.att_edge).sum(-1, keepdim=True)
    out = _by_node_scores(layer, graph, x, at_source, at_target, of_edge)
    return functions.writable(out) if layer.concat and layer.bias is None else out


def _gatv2(
    layer: Any, graph: Graph, x: Tensor, query: Tensor, edge_attr: Tensor | None
) -> Tensor | None:
    if edge_attr is not None and layer.lin_edge is None:
        return None
    out = graph.attention(
        query,
        x,
        x,
        edge=None if edge_attr is None else _edge_heads(layer, graph, _as_matrix(edge_attr)),
        dropout=_dropout(layer),
        score="additive",
        att=layer.att.expand(1, *x.shape[1:]).squeeze(0),
        negative_slope=layer.negative_slope,
    )
    return functions.writable(out) if layer.concat and layer.bias is None else out


def _transformer(
    layer: Any, graph: Graph, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None
) -> Tensor | None:
    if (edge_attr is None) != (layer.lin_edge is None):
        return None
    edge = None if edge_attr is None else _edge_heads(layer, graph, edge_attr)
    out = graph.attention(query, key, value, _dropout(layer), edge=edge)
    return functions.writable(out) if layer.concat and not layer.root_weight else out


def _han(layer: Any, graph: Graph, x: Tensor, at_target: Tensor, at_source: Tensor) -> Tensor:
    return functions.writable(_by_node_scores(layer, graph, x, at_source, at_target).flatten(1))


def _agnn(layer: Any, graph: Graph, x: Tensor, query: Tensor, key: Tensor) -> Tensor | None:
    if x.ndim != 2:
        return None
    out = graph.attention((layer.beta * query)[:, None], key[:, None], x[:, None], scale=1.0)
    return functions.writable(out.squeeze(1))


class Recipe(NamedTuple):
    run: Callable[..., Tensor | None]
    methods: dict[str, str]
    """The layer's own methods whose work it does, each with its parameters."""
    operands: tuple[str, ...]
    """Those of the parameters that `run` takes. The first has the width of the messages."""
    is_attention: bool


_FROM_THE_GRAPH = "inputs", "index", "ptr", "size_i", "dim_size"


def _recipe(run: Callable[..., Tensor | None], message: str, **others: str) -> Recipe:
    names = dict.fromkeys(" ".join([message, *others.values()]).split())
    if "edge_update" in others:
        del names["alpha"]  # which is that method's result
    operands = tuple(name for name in names if name not in _FROM_THE_GRAPH)
    return Recipe(run, {"message": message, **others}, operands, is_attention="ptr" in names)


_PLAIN = "GINConv", "MFConv", "SAGEConv", "SignedConv"
_WEIGHTED = (
    *("APPNP", "ARMAConv", "ClusterGCNConv", "GatedGraphConv", "GCN2Conv", "GCNConv", "GraphConv"),
    *("LabelPropagation", "LGConv", "MixHopConv", "PDNConv", "SGConv", "SimpleConv", "SSGConv"),
    *("TAGConv", "WLConvContinuous"),
)

PROPAGATE = {
    **dict.fromkeys(_PLAIN, _recipe(_weighted, "x_j")),
    **dict.fromkeys(_WEIGHTED, _recipe(_weighted, "x_j edge_weight")),
    **dict.fromkeys(["GATConv", "GATv2Conv"], _recipe(_weighted_heads, "x_j alpha")),
    **dict.fromkeys(["CFConv", "NeighborEmbedding"], _recipe(_filtered, "x_j W")),
    "ChebConv": _recipe(_weighted, "x_j norm"),
    "SparseLinear": _recipe(_weighted, "weight_j edge_weight"),
    "GINEConv": _recipe(_gine, "x_j edge_attr"),
    "RGCNConv": _recipe(_rgcn, "x_j edge_type_ptr"),
    "EGConv": _recipe(_eg, "x_j", aggregate="inputs index dim_size symnorm_weight"),
    "HypergraphConv": _recipe(_hypergraph, "x_j norm_i alpha"),
    "FAConv": _recipe(_fa, "x_j alpha_j alpha_i edge_weight"),
    "HANConv": _recipe(_han, "x_j alpha_i alpha_j index ptr size_i"),
    "AGNNConv": _recipe(_agnn, "x_j x_norm_i x_norm_j index ptr size_i"),
}
"""What stands for a call of `propagate`, whoever makes it."""

FORWARD = {
    "GATConv": _recipe(
        _gat, "x_j alpha", edge_update="alpha_j alpha_i edge_attr index ptr dim_size"
    ),
    "GATv2Conv": _recipe(_gatv2, "x_j alpha", edge_update="x_j x_i edge_attr index ptr dim_size"),
    "TransformerConv": _recipe(_transformer, "query_i key_j value_j edge_attr index ptr size_i"),
}
"""What stands for `edge_updater` and `propagate` together, and makes no attention weights.

That is right only within PyG's own `forward`, when it was not asked for them.
"""
