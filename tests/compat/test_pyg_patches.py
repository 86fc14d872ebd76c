"""A user's patch to PyG runs, whether it is made before `accelerate` or after."""

import copy
import functools
import pkgutil

import pytest
import torch

from tests.compat.graph_layers import (
    ATTENTION,
    FUSED,
    Operators,
    compare,
    doubled,
    edges,
    features,
    nn,
    operator,
    pyg,
    results,
)
from tkernels.compat.pyg import accelerate

pytestmark = pytest.mark.usefixtures("any_size")


def reversed_rows(function):
    return functools.wraps(function)(lambda *args: function(*args).flip(0))


def doubled_neighbours(collect):
    def patch(*args):
        found = collect(*args)
        return found._replace(x_j=2 * found.x_j)

    return patch


LAYERS = FUSED | ATTENTION | {"agnn": nn.AGNNConv, "eg": lambda: nn.EGConv(4, 8)}
PATCHES = {
    "nn.SAGEConv.message": ("sage", doubled),
    "nn.SAGEConv.propagate": ("sage", doubled),
    "nn.SAGEConv.collect": ("sage", doubled_neighbours),
    "nn.MessagePassing.aggregate": ("sage", doubled),
    "nn.MessagePassing.update": ("sage", doubled),
    "nn.MessagePassing._index_select": ("sage", doubled),
    "nn.MessagePassing._index_select_safe": ("sage", doubled),
    "nn.MeanAggregation.forward": ("sage", doubled),
    "nn.SumAggregation.forward": ("gcn", lambda _: nn.MaxAggregation.forward),
    "nn.Aggregation.__call__": ("sage", doubled),
    "nn.Aggregation.reduce": ("sage", doubled),
    "nn.aggr.base.scatter": ("sage", doubled),
    "utils._scatter.broadcast": ("gcn", reversed_rows),
    "nn.GATConv.edge_update": ("gat", doubled),
    "nn.conv.gat_conv.softmax": ("gat", doubled),
    "utils._softmax.scatter": ("gat", doubled),
    "nn.GATConv.forward": ("gat", doubled),
    "nn.GATConv.message": ("gat", doubled),
    "nn.GATv2Conv.edge_updater": ("gatv2", doubled),
    "nn.GATv2Conv.edge_collect": ("gatv2", doubled_neighbours),
    "nn.GATv2Conv.propagate": ("gatv2", doubled),
    "nn.conv.gatv2_conv.F.leaky_relu": ("gatv2", doubled),
    "nn.conv.gatv2_conv.softmax": ("gatv2", doubled),
    "nn.TransformerConv.message": ("transformer", doubled),
    "nn.conv.transformer_conv.softmax": ("transformer", doubled),
    "nn.conv.transformer_conv.F.dropout": ("transformer", doubled),
    "nn.conv.agnn_conv.softmax": ("agnn", doubled),
    "nn.EGConv.aggregate": ("eg", doubled),
    "nn.conv.eg_conv.scatter": ("eg", doubled),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("path", PATCHES)
def test_a_patched_class_or_module(path, when):
    (name, change), (owner, _, attribute) = PATCHES[path], path.rpartition(".")
    owner, stock = pkgutil.resolve_name(f"torch_geometric.{owner}"), LAYERS[name]()
    ours, args = copy.deepcopy(stock), (features(), edges())
    unpatched = results(stock, *args)
    if when == "after":
        accelerate(ours)(*args)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(owner, attribute, change(getattr(owner, attribute)))
        expected = results(stock, *args)
        assert not torch.allclose(expected[0], unpatched[0])
        torch.testing.assert_close(
            results(accelerate(ours) if when == "before" else ours, *args), expected
        )
    with Operators() as operators:
        torch.testing.assert_close(results(ours, *args), unpatched)
    assert operator(name) in operators.names


def test_a_class_that_was_patched_when_first_met(monkeypatch):
    class Layer(nn.GeneralConv):
        pass

    layer = Layer(4, 4, attention=True)
    with monkeypatch.context() as patches:
        patches.setattr(Layer, "message", doubled(Layer.message))
        assert "scatter_exp" not in compare(layer, features(), edges())
    assert "scatter_exp" in compare(Layer(4, 4, attention=True), features(), edges())


def test_a_patch_to_one_aggregation_or_to_a_switched_class(monkeypatch):
    stock, args = FUSED["sage"](), (features(), edges())
    ours = accelerate(copy.deepcopy(stock))
    for layer in (stock, ours):
        monkeypatch.setattr(layer.aggr_module, "reduce", doubled(layer.aggr_module.reduce))
    torch.testing.assert_close(ours(*args), stock(*args))
    stock = FUSED["gin"]()
    ours = accelerate(copy.deepcopy(stock))
    monkeypatch.setattr(type(ours), "message", doubled(stock.message.__func__))
    stock.message = doubled(stock.message)
    torch.testing.assert_close(ours(*args), stock(*args))


def test_a_patch_after_compiling(monkeypatch):
    stock, args = FUSED["sage"](), (features(), edges())
    ours = torch.compile(accelerate(copy.deepcopy(stock)), backend="eager", fullgraph=True)
    torch.testing.assert_close(ours(*args), stock(*args))
    monkeypatch.setattr(nn.SAGEConv, "message", lambda self, x_j: x_j.tanh())
    torch.testing.assert_close(ours(*args), stock(*args))


class OwnArguments(nn.SAGEConv):
    def forward(self, x, edge_index):
        return self.propagate(rows=x, pairs=edge_index)

    def propagate(self, rows, pairs):
        return nn.MessagePassing.propagate(self, pairs, x=rows)


class ByKeyword(nn.SAGEConv):
    def forward(self, x, edge_index):
        # propagate_type: (x: Tensor)
        return self.propagate(edge_index=edge_index, x=x)


def test_other_ways_to_call_propagate():
    assert "gather_scatter" not in compare(OwnArguments(4, 4), features(), edges())
    assert "gather_scatter" in compare(ByKeyword(4, 4), features(), edges())


scatter, calls = pyg.utils.scatter, 0


class Counting(nn.Aggregation):
    def forward(self, x, index, ptr, dim_size, dim):
        def count():
            global calls
            calls += 1

        count()
        return scatter(x, index, dim, dim_size)


def test_a_method_may_assign_to_a_global():
    before = calls
    accelerate(Counting())(features())
    assert calls == before + 1
