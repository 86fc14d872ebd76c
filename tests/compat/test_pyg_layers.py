"""Each fused layer beside its stock self: outputs and gradients, over its options and graphs."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch_geometric import nn

from tests.compat.graph_layers import EDGES, NODES, Operators, edges, features
from tests.compat.pyg_catalogue import CATALOGUE, NO_BFLOAT16, Inputs, drawn_options
from tkernels.compat.pyg import accelerate, layers

pytestmark = pytest.mark.usefixtures("any_size")
every_layer = pytest.mark.parametrize("name", CATALOGUE)

ROUNDING = {"rtol": 1e-4, "atol": 1e-4}


def derivatives(layer, args, order):
    """The result, then the gradients of each order, then the next random number."""
    torch.manual_seed(0)
    found = [x for x in tree_leaves(layer(*args)) if x is not None]
    leaves = [*tree_leaves(args), *layer.parameters()]
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    last = found
    for remaining in reversed(range(order)):
        if any(x.requires_grad for x in last):
            loss = sum(x.sin().sum() for x in last)
            last = torch.autograd.grad(
                loss, leaves, create_graph=remaining > 0, materialize_grads=True
            )
            found += last
    return *found, torch.rand(1)


def check(name, layer, args, order=1, **tolerance):
    expected = derivatives(copy.deepcopy(layer), args, order)
    with Operators() as operators:
        actual = derivatives(accelerate(layer), args, order)
    torch.testing.assert_close(actual, expected, **tolerance)
    assert CATALOGUE[name].operator in operators.names


def test_the_catalogue_has_every_fused_layer():
    assert {*CATALOGUE} == {*layers.PROPAGATE, *layers.FORWARD}
    assert all(type(entry.make(4)).__name__ == name for name, entry in CATALOGUE.items())


@every_layer
@pytest.mark.parametrize("count", [EDGES, 0])
def test_over_its_options(name, count):
    entry, choose = CATALOGUE[name], random.Random(name).choice
    for number, options in enumerate(drawn_options(name, 12 if count else 4)):
        layer = entry.make(4, **options).double().train(number % 4 != 3)
        for parameter in layer.parameters():  # biases start at 0, and gates at 1
            parameter.data += torch.randn_like(parameter) / 4
        is_pair = entry.takes_pairs and number % 2 == 1
        targets = 5 if is_pair and layer.flow == "source_to_target" else NODES
        inputs = Inputs(NODES, targets, count, 4, is_pair, torch.float64, choose=choose)
        print(options, inputs)
        check(name, layer, entry.arguments(inputs, layer), order=1 + (number % 3 == 0))


@pytest.mark.interpreted
@every_layer
def test_in_the_kernels(kernels, name):
    entry = CATALOGUE[name]
    layer = entry.make(4).to(kernels.device)
    args = entry.arguments(Inputs(NODES, NODES, EDGES, device=kernels.device), layer)
    check(name, layer, args, **ROUNDING)


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "bfloat16") for name in CATALOGUE if name not in NO_BFLOAT16]
    + [(name, "autocast") for name in CATALOGUE if name != "MFConv"],  # which PyG cannot run so
)
def test_in_half_precision(name, precision):
    entry, dtype = CATALOGUE[name], torch.bfloat16 if precision == "bfloat16" else torch.float32
    layer = entry.make(4).to(dtype)
    args = entry.arguments(Inputs(NODES, NODES, 2 * EDGES, dtype=dtype), layer)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        expected, *_ = derivatives(copy.deepcopy(layer), args, 0)
        with Operators() as operators:
            actual, *_ = derivatives(accelerate(layer), args, 0)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.04 * expected.abs().max().item())
    assert entry.operator in operators.names


class Watched(torch.nn.Linear):
    """As a layer's map of edge features, in place of PyG's."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


@pytest.mark.parametrize("name", ["GINEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_the_users_map_of_edge_features_runs_once(name):
    layer, watched = CATALOGUE[name].make(4, edge_dim=3), Watched(3, 4)
    setattr(layer, "lin" if name == "GINEConv" else "lin_edge", watched)
    check(name, layer, CATALOGUE[name].arguments(Inputs(NODES, NODES, EDGES), layer), **ROUNDING)
    assert watched.calls == 1


@pytest.mark.parametrize(
    ("batch", "make"),
    [
        ((), lambda: features(4)),
        ((), lambda: features(1, 4)),
        ((), lambda: torch.randint(-2, 3, (EDGES, 4))),
        ((), lambda: features(4, EDGES).T),
        ((3,), lambda: features(EDGES, 4)),
        ((3,), lambda: features(3, EDGES, 4)),
    ],
    ids=["vector", "one row", "integers", "transposed", "shared by a batch", "batch"],
)
def test_other_forms_of_edge_features(batch, make):
    args = features(*batch, NODES, 4), edges(), make()
    check("GINEConv", CATALOGUE["GINEConv"].make(4), args, **ROUNDING)


def test_edge_features_that_do_not_fit_get_pygs_error():
    layer = accelerate(CATALOGUE["GINEConv"].make(4))
    with pytest.raises(ValueError, match="Consider setting the 'edge_dim'"):
        layer(features(), edges(), features(EDGES, 1))
    with pytest.raises(RuntimeError, match="must match the size"):
        layer(features(), edges(), features(EDGES - 1, 4))


def test_faconv_returns_its_weights():
    layer, args = CATALOGUE["FAConv"].make(4, dropout=0.5), (features(), features(), edges())
    check("FAConv", layer, (*args, None, True), **ROUNDING)


@pytest.mark.parametrize("name", ["GINEConv", "CFConv", "TransformerConv", "FAConv", "EGConv"])
def test_compiled_it_is_one_graph_for_any_number_of_edges(name):
    entry, graphs = CATALOGUE[name], []
    options = {"edge_dim": 3, "dropout": 0.4, "normalize": False}
    options |= {"add_self_loops": False, "aggregators": ["std"]}
    stock = entry.make(4, **{key: x for key, x in options.items() if key in entry.options})
    layer = accelerate(copy.deepcopy(stock))
    torch.compiler.reset()
    layer.compile(backend=lambda x, _: graphs.append(x.code) or x, fullgraph=True, dynamic=True)
    for count in (EDGES, EDGES - 9):
        args = entry.arguments(Inputs(NODES, NODES, count), stock)
        actual, expected = (derivatives(each, args, 1) for each in (layer, stock))
        torch.testing.assert_close(actual, expected, **ROUNDING)
    (code,) = graphs
    assert f"tkernels.{entry.operator}" in code


@pytest.mark.parametrize(
    ("make", "own"),
    [
        (lambda: nn.GINEConv(torch.nn.Identity()), [(EDGES, 4)]),
        (nn.LGConv, [(EDGES,)]),
        (lambda: nn.SimpleConv("max"), []),
    ],
    ids=["edge features", "learned weights", "max"],
)
def test_the_caller_may_add_the_result_to_the_input_in_place(make, own):
    pairs, leaves = edges(), [torch.rand(x).add(1).requires_grad_() for x in [(NODES, 4), *own]]

    def gradients(layer):
        x = leaves[0] * 2
        x += layer(x, pairs, *leaves[1:])
        return torch.autograd.grad(x.sin().sum(), leaves)

    with Operators() as operators:
        actual = gradients(accelerate(make()))
    assert any("gather" in name for name in operators.names)
    torch.testing.assert_close(actual, gradients(make()), **ROUNDING)
