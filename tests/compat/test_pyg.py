"""An accelerated layer beside PyG's own."""

import copy

import pytest
import torch

from tests.compat.graph_layers import (
    EDGES,
    FUSED,
    NODES,
    Operators,
    compare,
    edges,
    features,
    fused_layers,
    logged,
    nn,
    operator,
    pyg,
    results,
)
from tests.support import assert_equal
from tkernels.compat.pyg import accelerate, restore

pytestmark = pytest.mark.usefixtures("any_size")
interpreted = pytest.mark.interpreted


@interpreted
@fused_layers
@pytest.mark.parametrize("aggr", ["add", "mean", "max", "min"])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_fused_layers(backend, name, aggr, flow):
    layer, on = FUSED[name](aggr=aggr, flow=flow).to(backend.device), {"device": backend.device}
    expected = operator(name) if aggr == "add" else "gather_scatter"
    assert expected in compare(layer, features(**on), edges(**on))


@pytest.mark.parametrize("name", ["gcn", "graph"])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
def test_edge_weights_and_static_graphs(name, batch):
    weight = torch.rand(EDGES, requires_grad=True)
    assert "edge_dot" in compare(FUSED[name](), features(*batch, NODES, 4), edges(), weight)


@pytest.mark.parametrize(
    ("weight", "is_fused"),
    [(torch.rand(EDGES, 1), True), (torch.arange(EDGES) % 3, True), (torch.rand(1), False)],
)
def test_other_forms_of_weight(weight, is_fused):
    assert ("gather_scatter" in compare(FUSED["graph"](), features(), edges(), weight)) == is_fused


@pytest.mark.parametrize("cls", [nn.SAGEConv, nn.GraphConv])
def test_rows_that_cancel_are_summed_before_the_linear_map(backend, cls):
    layer = cls(2, 1, bias=False).half().requires_grad_(False).to(backend.device)
    for weight, value in zip(layer.parameters(), (1, 0), strict=True):  # the second is the root's
        weight.fill_(value)
    x = torch.tensor([[4e4, 4e4], [-4e4, -4e4], [0, 0]]).half()
    assert backend(accelerate(layer), x, torch.tensor([[0, 1], [2, 2]])).tolist() == [[0]] * 3


@pytest.mark.parametrize("name", ["sage", "gin", "graph", "gat"])
def test_bipartite_graphs(name):
    x, pairs = features(), edges(NODES, 5)
    assert operator(name) in compare(FUSED[name](), (x, features(5, 4)), pairs)
    assert operator(name) in compare(FUSED[name](), (x, None), pairs, size=(NODES, 5))
    assert operator(name) in compare(FUSED[name](flow="target_to_source"), (x, features()), edges())
    with pytest.raises(ValueError, match="expected size 7"):
        accelerate(FUSED[name]())((x, x), pairs, size=(7, NODES))


def test_a_lazy_layer():
    assert "gather_scatter" in compare(nn.SAGEConv(-1, 2), features(), edges())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("name", ["gcn", "sage"])
def test_a_sparse_adjacency_stays_with_torch(name):
    adjacency = pyg.utils.to_torch_csr_tensor(edges(), size=NODES)
    assert "gather_scatter" not in compare(FUSED[name](), features(), adjacency)


@interpreted
@fused_layers
@pytest.mark.parametrize("order", [None, "row", "col"])
def test_edge_index_objects(backend, name, order):
    index = pyg.EdgeIndex(edges(device=backend.device), sparse_size=(NODES, NODES))
    index = index if order is None else index.sort_by(order)[0]
    layer = FUSED[name](**{"add_self_loops": False} if name in ("gcn", "gat") else {})
    layer, x = layer.to(backend.device), features(device=backend.device)
    expected = results(layer, x, index.as_tensor())
    torch.testing.assert_close(results(accelerate(layer), x, index), expected, rtol=1e-4, atol=1e-4)


OTHERS = {
    "general": (lambda: nn.GeneralConv(4, 4, heads=2, attention=True), "scatter_exp"),
    "edge": (lambda: nn.EdgeConv(torch.nn.Linear(8, 4)), "scatter"),
    "gen": (lambda: nn.GENConv(4, 4, learn_t=True, norm=None), "scatter_exp"),
    "several": (lambda: nn.SAGEConv(4, 4, aggr=["mean", "max", "std"]), "scatter"),
}


@interpreted
@pytest.mark.parametrize("name", OTHERS)
def test_other_layers_get_scatter_and_softmax(backend, name):
    (make, operator), on = OTHERS[name], {"device": backend.device}
    names = compare(make().to(backend.device), features(**on), edges(**on))
    assert {operator, "scatter"} <= {*names}
    assert "gather_scatter" not in names


@interpreted
@pytest.mark.parametrize("how", ["index", "tensor size", "ptr", "both", "Index"])
@pytest.mark.parametrize(
    "make",
    [
        nn.MeanAggregation,
        nn.MaxAggregation,
        nn.SoftmaxAggregation,
        lambda: nn.AttentionalAggregation(torch.nn.Linear(4, 1)),
    ],
    ids=["mean", "max", "softmax", "attention"],
)
def test_aggregations(backend, make, how):
    index, ptr = (torch.tensor(x).to(backend.device) for x in ([0, 0, 0, 2, 2], [0, 3, 3, 5]))
    kwargs = {
        "index": {"index": index},
        "tensor size": {"index": index, "dim_size": torch.tensor(4)},
        "ptr": {"ptr": ptr},
        "both": {"index": index, "ptr": ptr},
        "Index": {"index": pyg.Index(index, dim_size=3, is_sorted=True), "dim_size": 3},
    }[how]
    names = compare(make().to(backend.device), features(5, 4, device=backend.device), **kwargs)
    assert ("segment_csr" if how == "ptr" else "scatter") in names


def test_a_mean_of_integers_stays_a_float():
    mean = accelerate(nn.MeanAggregation())(torch.tensor([[1], [2]]), torch.tensor([0, 0]))
    assert mean.tolist() == [[1.5]]


class OwnMessage(nn.SAGEConv):
    def message(self, x_j):
        return x_j.tanh()


class OwnUpdate(nn.SAGEConv):
    def update(self, inputs):
        return inputs.tanh()


class OwnAggregate(nn.SAGEConv):
    def aggregate(self, inputs, index, dim_size):
        return scatter(inputs.tanh(), index, 0, dim_size)


class OwnPropagate(nn.SAGEConv):
    def propagate(self, edge_index, size=None, **kwargs):
        return 2 * nn.MessagePassing.propagate(self, edge_index, size, **kwargs)


class OwnForward(nn.SAGEConv):
    def forward(self, x, edge_index):
        return super().forward(x.tanh(), edge_index)


class MeanAggregation(nn.MeanAggregation):
    def forward(self, x, index, ptr, dim_size, dim):
        return super().forward(x.tanh(), index, ptr, dim_size, dim)


scatter, softmax = pyg.utils.scatter, pyg.utils.softmax


@pytest.mark.parametrize("cls", [OwnMessage, OwnUpdate, OwnAggregate, OwnPropagate, OwnForward])
def test_a_subclass_is_fused_only_if_its_messages_are_stock(cls):
    names = compare(cls(4, 4), features(), edges())
    assert ("gather_scatter" in names, "scatter" in names) == (
        cls is OwnForward,
        cls is not OwnForward,
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.register_message_forward_hook(lambda _, inputs, out: out.tanh()),
        lambda x: x.register_propagate_forward_hook(lambda _, inputs, out: out.tanh()),
        lambda x: x.register_aggregate_forward_hook(lambda _, inputs, out: out.tanh()),
        lambda x: x.aggr_module.register_forward_hook(lambda _, inputs, out: out.tanh()),
        lambda x: x.aggr_module.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
        lambda x: setattr(x.aggr_module, "forward", lambda x, **kwargs: x[:NODES]),
        lambda x: setattr(x, "message", lambda x_j: x_j.tanh()),
        lambda x: setattr(x, "aggr_module", MeanAggregation()),
    ],
)
def test_what_is_attached_later_still_counts(change):
    stock, args = FUSED["sage"](), (features(), edges())
    ours = accelerate(copy.deepcopy(stock))
    change(stock), change(ours)
    torch.testing.assert_close(results(ours, *args), results(stock, *args))


def test_a_wrapper_around_propagate_runs():
    stock, args = FUSED["sage"](), (features(), edges())
    ours = accelerate(copy.deepcopy(stock))
    for layer in (stock, ours):
        layer.propagate = lambda *a, run=layer.propagate, **k: run(*a, **k).relu()
    torch.testing.assert_close(ours(*args), stock(*args))


@fused_layers
def test_forward_mode_runs_pygs_code(name):
    layer, x, pairs = FUSED[name](), features(), edges()
    expected = torch.func.jvp(lambda x: layer(x, pairs), (x,), (x,))
    assert_equal(torch.func.jvp(lambda x: accelerate(layer)(x, pairs), (x,), (x,)), expected)


class Masking(nn.SoftmaxAggregation):
    def forward(self, x, index=None, ptr=None, dim_size=None, dim=0):
        masked = x.masked_fill(torch.arange(5)[:, None] < (2 if ptr is None else 4), -torch.inf)
        weights = softmax(masked, index, ptr, dim_size).mul_(2)
        return self.reduce(weights * x, index, ptr, dim_size) + self.reduce(
            masked, index, ptr, dim_size, reduce="max"
        )


@pytest.mark.parametrize("given", [{"index": [0, 0, 0, 1, 1]}, {"ptr": [0, 3, 5]}], ids=str)
def test_masked_entries_and_attention_that_is_changed_in_place(given):
    kwargs = {name: torch.tensor(x) for name, x in given.items()}
    assert "scatter_exp" in compare(Masking(), features(5, 4), **kwargs)


def test_an_explainer_sees_the_messages_and_fusing_resumes():
    from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

    stock, (x, pairs), mask = FUSED["sage"](), (features(), edges()), torch.randn(EDGES)
    ours = accelerate(copy.deepcopy(stock))
    for layer in (stock, ours):
        set_masks(layer, mask, pairs)
    torch.testing.assert_close(ours(x, pairs), stock(x, pairs))
    for layer in (stock, ours):
        clear_masks(layer)
    with Operators() as operators:
        ours(x, pairs)
    assert "gather_scatter" in operators.names
    assert_equal(restore(ours)(x, pairs), stock(x, pairs))
    assert "gather_scatter" in compare(stock, x, pairs)


def test_heterogeneous_models():
    relations = [("a", "to", "b"), ("b", "from", "a")]
    x = {"a": features(), "b": features(5, 4)}
    pairs = dict(zip(relations, (edges(NODES, 5), edges(5, NODES)), strict=True))
    model = nn.GraphSAGE(4, 8, 2)
    assert "gather_scatter" in compare(nn.to_hetero(model, (["a", "b"], relations)), x, pairs)
    with Operators() as operators:
        nn.to_hetero(accelerate(model), (["a", "b"], relations))(x, pairs)
    assert operators.names.count("gather_scatter") == 4


def test_it_is_undone_and_copied_and_changes_nothing_else():
    model, args = nn.GAT(4, 8, 2, heads=2), (features(), edges())
    state, text, before = copy.deepcopy(model.state_dict()), repr(model), model(*args)
    other = copy.deepcopy(model)
    assert accelerate(accelerate(model)) is model
    assert_equal(model.state_dict(), state)
    assert repr(model) == text
    for each in (copy.deepcopy(model), model, other):
        with Operators() as operators:
            torch.testing.assert_close(each(*args), before)
        assert operators.names.count("graph_attention") == (0 if each is other else 2)
    assert [type(x) for x in restore(model).modules()] == [type(x) for x in other.modules()]
    assert_equal(model(*args), before)


def test_it_logs_what_it_switched(caplog):
    layers = {"a": FUSED["gcn"](), "b": OTHERS["general"][0](), "pool": nn.MaxAggregation()}
    assert logged(caplog, torch.nn.ModuleDict(layers | {"lstm": nn.LSTMAggregation(4, 4)})) == [
        "a (GCNConv): fused",
        "b (GeneralConv): scatter and softmax",
        "pool (MaxAggregation): scatter and softmax",
        "lstm (LSTMAggregation): PyG's code",
    ]


def with_attribute(layer, name, value):
    setattr(layer, name, value(layer))
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FUSED["gcn"](decomposed_layers=2), "it has decomposed_layers"),
        (OTHERS["several"][0], "its aggregation is no plain sum, mean, max or min"),
        (lambda: OwnMessage(4, 4), "SAGEConv.message is not PyG's"),
        (lambda: OwnPropagate(4, 4), "propagate is not PyG's"),
        (
            lambda: with_attribute(FUSED["sage"](), "update", lambda _: lambda inputs: inputs),
            "MessagePassing.update is not PyG's",
        ),
    ],
)
def test_the_log_says_why_a_known_layer_is_not_fused(caplog, make, reason):
    layer = make()
    (line,) = logged(caplog, layer)
    assert line == f"model ({type(layer).__name__}): scatter and softmax, since {reason}"
    with Operators() as operators:
        layer(features(), edges())
    assert {"scatter", "gather_scatter"} & {*operators.names} == {"scatter"}


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.SAGEConv(4, 4)

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def test_the_log_of_a_model_with_bases(caplog):
    relations = [("a", "to", "a"), ("a", "from", "a")]
    model = nn.to_hetero_with_bases(Network(), (["a"], relations), num_bases=2)
    outcomes = [line.split(": ")[1] for line in logged(caplog, model)]
    assert outcomes == ["scatter and softmax, since it has a hook"] * 2
    names = compare(restore(model), {"a": features()}, {each: edges() for each in relations})
    assert {"scatter", "gather_scatter"} & {*names} == {"scatter"}


def test_refusals_change_nothing(monkeypatch):
    with pytest.raises(TypeError, match="must have a MessagePassing layer or an Aggregation"):
        accelerate(torch.nn.Linear(1, 1))
    model = torch.nn.ModuleList([FUSED["sage"](), FUSED["gcn"]()])
    monkeypatch.setattr(pyg.utils.softmax, "__code__", pyg.utils.scatter.__code__)
    with pytest.raises(TypeError, match=r"softmax must take \(src, index, ptr, num_nodes, dim\)"):
        accelerate(model)
    assert type(model[0]) is nn.SAGEConv


def test_a_layer_whose_message_is_another_in_this_release_is_not_fused(monkeypatch, caplog):
    model = torch.nn.ModuleList([FUSED["sage"](), FUSED["gcn"]()])
    monkeypatch.setattr(nn.GCNConv.message, "__code__", nn.GATConv.message.__code__)
    assert logged(caplog, model) == ["0 (SAGEConv): fused", "1 (GCNConv): scatter and softmax"]


def test_a_subclass_within_pyg_is_a_layer_of_its_own(caplog):
    assert logged(caplog, nn.FastRGCNConv(4, 4, 2)) == ["model (FastRGCNConv): scatter and softmax"]


def test_a_bad_edge_is_an_index_error():
    with pytest.raises(IndexError, match="source must lie within"):
        accelerate(FUSED["sage"]())(features(), torch.tensor([[NODES], [0]]))


@pytest.mark.parametrize("name", ["sage", "graph", "gat", "edge"])
def test_compiled_it_is_one_graph_that_fuses_or_leaves_the_scatter_to_inductor(name):
    layer = (FUSED.get(name) or OTHERS[name][0])()
    layer.add_self_loops = False  # removing the old ones depends on values
    graphs, stock = [], copy.deepcopy(layer)

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    accelerate(layer).compile(backend=keep, fullgraph=True, dynamic=True)
    for n in (EDGES, EDGES - 9):
        args = features(), edges()[:, :n].clone()
        torch.testing.assert_close(results(layer, *args), results(stock, *args))
    (code,) = graphs
    assert (
        code.count("ops.tkernels.") == code.count(f"tkernels.{operator(name)}") == (name in FUSED)
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_traces_and_exports_see_pyg():
    layer, args = accelerate(FUSED["sage"]()), (features(), edges())
    for code in (
        torch.export.export(layer, args).graph,
        torch.jit.trace(layer, args).inlined_graph,
    ):
        assert "scatter_add" in str(code)
        assert "gather_scatter" not in str(code)
