"""PyG's GCN, GraphSAGE and GAT, accelerated, and trained on Cora."""

import copy

import pytest
import torch

import tkernels
from tests.compat import graph_layers
from tests.datasets import citations
from tkernels.compat.pyg import accelerate

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.usefixtures("any_size")

MODELS = {
    "gcn": pyg.nn.GCN,
    "sage": pyg.nn.GraphSAGE,
    "gat": lambda *sizes: pyg.nn.GAT(*sizes, heads=4),
}
models = pytest.mark.parametrize("name", MODELS)


def neighbourhoods(edges, n):
    """Two hops around a few papers: the nodes, their edges, and where those papers are."""
    for size in torch.randint(5, 40, (12,)).tolist():
        seeds = torch.randperm(n)[:size].to(edges.device)
        yield pyg.utils.k_hop_subgraph(seeds, 2, edges, relabel_nodes=True, num_nodes=n)[:3]


def losses(model, x, labels, batches):
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.5), []
    for nodes, edges, seeds in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            model(x[nodes], edges)[seeds], labels[nodes][seeds]
        )
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history


@models
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "mini-batches"])
def test_training_gives_pygs_losses(backend, data, name, whole):
    edges, n = citations(data / "cora.cites", backend.device)
    x = torch.randn(n, 4).to(backend.device)
    labels = torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]).argmax(1)
    batches = [(..., edges, ...)] * 12 if whole else [*neighbourhoods(edges, n)]
    assert whole or len({len(nodes) for nodes, _, _ in batches}) > 8
    stock = MODELS[name](4, 16, 2, 4).to(backend.device)
    ours, untrained = accelerate(copy.deepcopy(stock)), copy.deepcopy(stock)
    expected, actual = (losses(model, x, labels, batches) for model in (stock, ours))
    assert actual == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-3, atol=1e-4)
    everything = [(..., edges, ...)]
    assert losses(ours, x, labels, everything) < losses(untrained, x, labels, everything)


@pytest.mark.kernel
@pytest.mark.parametrize("v2", [False, True])
def test_a_step_of_a_gat_makes_one_call_for_each_layer_each_way(v2):
    model = accelerate(pyg.nn.GAT(4, 8, 3, 4, heads=2, dropout=0.5, v2=v2))
    with tkernels.testing.record(compile=False), graph_layers.Operators() as operators:
        model(graph_layers.features(), graph_layers.edges()).sum().backward()
    assert len([name for name in operators.names if "." not in name]) == 6
