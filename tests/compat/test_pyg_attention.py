"""The layers whose scores are fused too: what still reads their weights, and what changes them."""

import copy
import inspect

import pytest
import torch

from tests.compat.graph_layers import (
    ATTENTION,
    EDGES,
    NODES,
    Operators,
    compare,
    doubled,
    edges,
    features,
    logged,
    nn,
    results,
)
from tests.support import assert_equal
from tkernels.compat.pyg import accelerate, attention, fusing

pytestmark = pytest.mark.usefixtures("any_size")
layers = pytest.mark.parametrize("name", ATTENTION)

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}


def both(make):
    stock = make()
    return stock, accelerate(copy.deepcopy(stock))


def without_loops(name, **options):
    """Removing the old ones depends on values."""
    return ATTENTION[name](**options, **{} if name == "transformer" else {"add_self_loops": False})


@layers
@pytest.mark.parametrize("flag", [True, False])
@pytest.mark.parametrize("by_name", [True, False])
def test_asking_for_the_weights(name, flag, by_name):
    stock, ours = both(lambda: ATTENTION[name](edge_dim=3, dropout=0.3))
    args, kwargs = [features(), edges(), features(EDGES, 3)], {"return_attention_weights": flag}
    if not by_name:
        args, kwargs = [*args, *[None] * (name == "gat"), flag], {}

    def run(layer):
        torch.manual_seed(0)
        return layer(*args, **kwargs)

    torch.testing.assert_close(run(ours), run(stock))
    names = compare(stock, *args, **kwargs)
    assert {"scatter_exp", "scatter" if name == "transformer" else "gather_scatter"} <= {*names}
    assert "graph_attention" in compare(ours, *args[:3], return_attention_weights=None)


@pytest.mark.parametrize("name", ["gat", "gatv2"])
def test_one_feature_for_each_edge_may_be_a_vector(name):
    layer = ATTENTION[name](edge_dim=1)
    assert "graph_attention" in compare(layer, features(), edges(), features(EDGES))


@pytest.mark.parametrize(("name", "is_fused"), [("gat", True), ("transformer", False)])
def test_edge_features_without_edge_dim(name, is_fused):
    """`GATConv` ignores them, and `TransformerConv` adds them to the values alone."""
    names = compare(ATTENTION[name](), features(), edges(), features(EDGES, 2, 4))
    assert ("graph_attention" in names) == is_fused


@pytest.mark.parametrize(
    "make",
    [
        lambda: ATTENTION["gat"](bias=False),
        lambda: ATTENTION["gatv2"](bias=False),
        lambda: ATTENTION["transformer"](root_weight=False),
        nn.AGNNConv,
    ],
)
def test_the_caller_may_write_to_the_result(make):
    model = nn.Sequential("x, pairs", [(make(), "x, pairs -> x"), torch.nn.ReLU(inplace=True)])
    assert "graph_attention" in compare(model, features(), edges())


@layers
def test_a_call_that_is_not_fused_leaves_no_weights_on_the_layer(name, monkeypatch):
    monkeypatch.setattr(fusing, "MAX_FEATURES", 3)
    layer = ATTENTION[name](dropout=0.3)
    assert "graph_attention" not in compare(layer, features(), edges())
    assert getattr(layer, "_alpha", None) is None


def wrapped(layer, name):
    setattr(layer, name, doubled(getattr(layer, name)))


def with_sum_changed(layer):
    layer.aggr_module = accelerate(nn.MeanAggregation())


CHANGES = {
    "scores hook": lambda x: x.register_edge_update_forward_hook(lambda _, inputs, out: 2 * out),
    "scores pre-hook": lambda x: x.register_edge_update_forward_pre_hook(lambda _, inputs: None),
    "message hook": lambda x: x.register_message_forward_hook(lambda _, inputs, out: 2 * out),
    "edge_update": lambda x: wrapped(x, "edge_update"),
    "edge_updater": lambda x: wrapped(x, "edge_updater"),
    "propagate": lambda x: wrapped(x, "propagate"),
    "message": lambda x: wrapped(x, "message"),
    "mean": with_sum_changed,
}
SCORES, SCATTER = "fused but for its attention scores", "scatter and softmax"


@pytest.mark.parametrize(
    ("name", "change", "outcome", "reason"),
    [
        ("gat", "scores hook", SCORES, "it has a hook"),
        ("gatv2", "scores pre-hook", SCORES, "it has a hook"),
        ("gatv2", "edge_update", SCORES, "GATv2Conv.edge_update is not PyG's"),
        ("gat", "edge_updater", SCORES, "edge_updater is not PyG's"),
        ("gatv2", "mean", SCORES, "its aggregation is no sum"),
        ("gatv2", "message hook", SCATTER, "it has a hook"),
        ("gat", "message", SCATTER, "GATConv.message is not PyG's"),
        ("transformer", "message hook", SCATTER, "it has a hook"),
        ("transformer", "propagate", SCATTER, "propagate is not PyG's"),
        ("transformer", "mean", SCATTER, "its aggregation is no sum"),
    ],
)
def test_a_change_runs_and_the_log_tells_of_it(caplog, name, change, outcome, reason):
    (stock, ours), args = both(ATTENTION[name]), (features(), edges())
    assert logged(caplog, ours) == [f"model ({type(stock).__name__}): fused"]
    CHANGES[change](stock), CHANGES[change](ours)
    expected = results(stock, *args)
    with Operators() as operators:
        torch.testing.assert_close(results(ours, *args), expected, **ROUNDING)
    ran = {"graph_attention", "gather_scatter", "scatter"} & {*operators.names}
    assert ran == {"gather_scatter" if outcome == SCORES else "scatter"}
    assert logged(caplog, ours) == [f"model ({type(stock).__name__}): {outcome}, since {reason}"]


def test_the_log_tells_of_a_head_that_is_too_wide(caplog):
    layer = nn.GATv2Conv(1, attention.MAX_FEATURES + 1)
    (line,) = logged(caplog, layer)
    assert line.endswith(f"{SCORES}, since a head has more than 4096 features")
    assert "gather_scatter" in compare(layer.double(), features(NODES, 1).double(), edges())


class Sharpened(nn.GATv2Conv):
    def forward(self, x, edge_index, power):
        x = self.lin_l(x).view(-1, self.heads, self.out_channels)
        weights = self.edge_updater(edge_index, x=(x, x), edge_attr=None)
        return self.propagate(edge_index, x=(x, x), alpha=weights**power)


class Renamed(nn.GATv2Conv):
    pass


def test_a_forward_of_the_users_own_gets_the_weights(caplog):
    layer = Sharpened(4, 4)
    assert {"scatter_exp", "gather_scatter"} <= {*compare(layer, features(), edges(), 2)}
    (line,) = logged(caplog, layer)
    assert line.endswith(f"{SCORES}, since GATv2Conv.forward is not PyG's")
    assert "graph_attention" in compare(Renamed(4, 4), features(), edges())


@layers
def test_the_attention_explainer_and_fusing_resumes(name):
    from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer

    (stock, ours), args = both(ATTENTION[name]), (features().detach(), edges())
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for algorithm in (AttentionExplainer, lambda: GNNExplainer(epochs=2)):
        masks = []
        for layer in (stock, ours):
            torch.manual_seed(0)
            model = nn.Sequential("x, edge_index", [(layer, "x, edge_index -> x")])
            masks.append(Explainer(model, algorithm(), "model", config, None, "object")(*args))
        torch.testing.assert_close(masks[1].edge_mask, masks[0].edge_mask, **ROUNDING)
    with Operators() as operators:
        ours(*args)
    assert "graph_attention" in operators.names


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
    "jacrev": lambda f, x: torch.func.jacrev(lambda x: f(x)[0])(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).sin().sum())(x),
    "jacrev twice": lambda f, x: torch.func.jacrev(torch.func.grad(lambda x: f(x).sin().sum()))(x),
    "batched": lambda f, x: torch.autograd.functional.jacobian(
        lambda x: f(x)[0], x, vectorize=True
    ),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", [*ATTENTION, "gine"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(name, transform):
    make = ATTENTION.get(name, lambda **k: nn.GINEConv(torch.nn.Linear(4, 4), **k))
    stock, ours = both(lambda: make(edge_dim=3).double())
    x, rest = features(5, 4).double(), (edges(5, 5), features(EDGES, 3).double())
    expected = TRANSFORMS[transform](lambda x: stock(x, *rest), x)
    torch.testing.assert_close(TRANSFORMS[transform](lambda x: ours(x, *rest), x), expected)


@layers
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_sees_pyg_and_the_names_of_its_arguments(name, strict):
    stock, ours = both(lambda: without_loops(name))
    assert inspect.signature(ours.forward) == inspect.signature(stock.forward)
    shapes = {"x": None, "edge_index": {1: torch.export.Dim.DYNAMIC}}
    program = torch.export.export(ours, (features(), edges()), dynamic_shapes=shapes, strict=strict)
    assert "tkernels" not in str(program.graph)
    args = features(), edges()[:, :9]
    assert_equal(program.module()(*args), stock(*args))


@layers
def test_checkpointing_draws_the_same_dropout_again(name):
    (stock, ours), x, pairs = both(lambda: ATTENTION[name](dropout=0.5)), features(), edges()
    torch.manual_seed(0)
    out = torch.utils.checkpoint.checkpoint(ours, x, pairs, use_reentrant=False)
    (gradient,), expected = torch.autograd.grad(out.sin().sum(), x), results(stock, x, pairs)
    torch.testing.assert_close((out, gradient), (expected[0], expected[1][0]), **ROUNDING)


@pytest.mark.parametrize("is_too_wide", [False, True])
def test_compiled_with_a_graph_break_at_the_self_loops(is_too_wide, monkeypatch):
    monkeypatch.setattr(fusing, "MAX_FEATURES", 3 if is_too_wide else 4)
    (stock, ours), graphs = both(ATTENTION["gatv2"]), []
    torch.compiler.reset()
    ours.compile(backend=lambda graph, _: graphs.append(graph.code) or graph)
    args = features(), edges()
    torch.testing.assert_close(results(ours, *args), results(stock, *args), **ROUNDING)
    assert any("tkernels.graph_attention" in code for code in graphs) != is_too_wide
