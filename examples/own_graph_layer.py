"""Fuses two layers of a user's own, which `accelerate` cannot know, and checks each against PyG.

    python examples/own_graph_layer.py

Needs torch_geometric.
"""

import torch
from torch import nn
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

import tkernels


class Convolution(MessagePassing):
    """The convolution that OGB's baselines use for molecules: a GCN with edge features."""

    def __init__(self, width, edge_width):
        super().__init__(aggr="sum")
        self.of_node, self.of_edge = nn.Linear(width, width), nn.Linear(edge_width, width)

    def forward(self, x, edge_index, edge_attr, norm):
        return self.propagate(edge_index, x=self.of_node(x), edge=self.of_edge(edge_attr), w=norm)

    def message(self, x_j, edge, w):
        return w[:, None] * (x_j + edge).relu()

    def fused(self, x, edge_index, edge_attr, norm):
        x, edge = self.of_node(x), self.of_edge(edge_attr)
        return tkernels.gather_scatter(
            x, *edge_index, len(x), "sum", weight=norm, edge=edge, activation="relu"
        )


class Attention(MessagePassing):
    """Attention by cosine similarity, with a temperature."""

    def __init__(self, width, heads):
        super().__init__(aggr="sum", node_dim=0)
        self.heads, self.project = heads, nn.Linear(width, 3 * width)

    def split(self, x):
        query, key, value = self.project(x).view(len(x), 3, self.heads, -1).unbind(1)
        return nn.functional.normalize(query, dim=-1), nn.functional.normalize(key, dim=-1), value

    def forward(self, x, edge_index):
        query, key, value = self.split(x)
        return self.propagate(edge_index, query=query, key=key, value=value)

    def message(self, query_i, key_j, value_j, index, size_i):
        weights = softmax(5 * (query_i * key_j).sum(-1), index, num_nodes=size_i)
        return weights[..., None] * value_j

    def fused(self, x, edge_index):
        return tkernels.graph_attention(*self.split(x), *edge_index, scale=5.0)


torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
x, edge_index = torch.randn(500, 32, requires_grad=True), torch.randint(500, (2, 4000))
edge_attr, norm = torch.randn(4000, 8), torch.rand(4000)

for layer, rest in ((Convolution(32, 8), (edge_attr, norm)), (Attention(32, 4), ())):
    results = []
    for run in (layer.forward, layer.fused):
        out = run(x, edge_index, *rest)
        results.append((out, torch.autograd.grad(out.square().mean(), [x, *layer.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
    print(f"{type(layer).__name__}: the same")
