"""`SAGEConv` and `GraphConv`, with their linear map before the sum if it narrows the rows.

A sum or a mean commutes with the map. The last layer of a classifier then moves a few columns along
each edge and not hundreds, and backward needs no sums saved.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tkernels.compat._switching import is_traced
from tkernels.compat.pyg.functions import is_dense_float
from tkernels.compat.pyg.fusing import (
    Fused,
    home,
    is_edge_list,
    is_only_its_forward,
    needs_messages,
)

_COMMON = {"isinstance", "Tensor", "propagate"}
_SAGE = {"project", "hasattr", "lin", "relu", "lin_l", "root_weight", "lin_r", "normalize", "F"}


def _is_plain_linear(module: Any) -> bool:
    is_pygs = type(module).__module__ == "torch_geometric.nn.dense.linear"
    return is_pygs and is_only_its_forward(module)


def _projected(layer: Any, linear: Any, x: Any, edges: Any, size: Any, **weights: Any) -> Any:
    """`linear(layer.propagate(...))`, or None if the other order is not as good."""
    is_sum = getattr(layer.aggr_module, "basic_reduction", None) in ("sum", "mean")
    is_square = size is None and is_dense_float(x) and is_edge_list(edges) and layer.node_dim == -2
    if not (is_sum and is_square and _is_plain_linear(linear)) or needs_messages(layer):
        return None
    if (
        is_traced()
        or "propagate" in layer.__dict__
        or linear.weight.shape[0] >= linear.weight.shape[1]
    ):
        return None
    x = functional.linear(x, linear.weight)
    out = layer.propagate(edges, x=(x, x), **weights, size=None)
    return (out if linear.bias is None else out + linear.bias).to(x.dtype)


class Sage(Fused):
    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        out = None if self.project else _projected(self, self.lin_l, x, edge_index, size)
        if out is None:
            return super().forward(x, edge_index, size)
        out = out + self.lin_r(x) if self.root_weight else out
        return functional.normalize(out, dim=-1) if self.normalize else out


class Graph(Fused):
    def forward(self, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
        out = _projected(self, self.lin_rel, x, edge_index, size, edge_weight=edge_weight)
        if out is None:
            return super().forward(x, edge_index, edge_weight, size)
        return out + self.lin_root(x)


_FORWARDS: dict[str, tuple[type[Fused], set[str]]] = {
    "SAGEConv.forward": (Sage, _COMMON | _SAGE),
    "GraphConv.forward": (Graph, _COMMON | {"lin_rel", "lin_root"}),
}
"""With the names that each uses. One that uses others does something that ours does not."""


def mixin_for(cls: type[torch.nn.Module]) -> type[Fused]:
    mixin, names = _FORWARDS.get(cls.forward.__qualname__, (Fused, set()))
    is_known = home(cls.forward).startswith("torch_geometric.")
    return mixin if is_known and set(cls.forward.__code__.co_names) == names else Fused
