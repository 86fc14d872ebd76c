"""A GCN and a GAT written against torch_scatter, trained on Cora's citations beside PyG's own."""

import copy
import functools

import pytest
import torch

from tests.datasets import citations
from tkernels.compat.torch_scatter import scatter_add, scatter_softmax

geometric = pytest.importorskip("torch_geometric.nn")


def gcn(layer, x, edges):
    source, target = edges
    scale = scatter_add(x.new_ones(len(target)), target, dim_size=len(x)).rsqrt()
    messages = layer.lin(x)[source] * (scale[source] * scale[target])[:, None]
    return scatter_add(messages, target, dim=0, dim_size=len(x)) + layer.bias


def gat(layer, x, edges):
    source, target = edges
    h = layer.lin(x).view(len(x), layer.heads, -1)
    score = (h * layer.att_src).sum(-1)[source] + (h * layer.att_dst).sum(-1)[target]
    attention = scatter_softmax(torch.nn.functional.leaky_relu(score, 0.2), target, 0, len(x))
    out = scatter_add(h[source] * attention[..., None], target, dim=0, dim_size=len(x))
    return out.flatten(1) + layer.bias


def train(layers, apply, x, edges, labels):
    """The loss, outputs and gradients of each step."""
    optimizer, history = torch.optim.SGD(layers.parameters(), lr=1.0), []
    for _ in range(15):
        optimizer.zero_grad()
        out = x
        for layer in layers:
            out = apply(layer, out.tanh(), edges)
        loss = torch.nn.functional.cross_entropy(out, labels)
        loss.backward()
        history.append([loss.detach(), out.detach(), *(p.grad for p in layers.parameters())])
        optimizer.step()
    return history


@pytest.mark.parametrize(
    ("ours", "layer"),
    [
        (gcn, functools.partial(geometric.GCNConv, 4, 4)),
        (gat, functools.partial(geometric.GATConv, 4, 1, heads=4)),
    ],
    ids=["gcn", "gat"],
)
def test_training_matches_pyg(backend, data, ours, layer):
    edges, n = citations(data / "cora.cites", backend.device)
    x = torch.randn(n, 4).to(backend.device)
    labels = torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).argmax(1)
    layers = torch.nn.ModuleList(layer() for _ in range(2)).to(backend.device)
    expected = train(copy.deepcopy(layers), torch.nn.Module.__call__, x, edges, labels)
    actual = train(layers, ours, x, edges, labels)
    torch.testing.assert_close(actual, expected)
    assert actual[-1][0] < 0.9 * actual[0][0]
