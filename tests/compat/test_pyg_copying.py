"""Accelerated modules that are copied, saved, scripted, or built into others."""

import copy
import pickle
import pickletools

import pytest
import torch

from tests.compat.graph_layers import FUSED, NODES, Operators, edges, features, nn, operator
from tests.support import assert_equal
from tkernels.compat.pyg import accelerate, restore

pytestmark = pytest.mark.usefixtures("any_size")


def is_fused(model, *args):
    with Operators() as operators:
        model(*args)
    return bool({"gather_scatter", "graph_attention"} & {*operators.names})


@pytest.mark.parametrize("explained", [False, True])
def test_a_checkpoint_needs_no_tkernels(explained):
    stock, args = nn.GAT(4, 8, 2, heads=2), (features(), edges())
    ours = accelerate(copy.deepcopy(stock))
    if explained:
        ours.convs[0].explain = True
        ours.convs[0].explain = False
    saved = pickle.dumps(ours, torch.serialization.DEFAULT_PROTOCOL)
    assert not [x for _, x, _ in pickletools.genops(saved) if str(x).startswith("tkernels")]
    loaded = pickle.loads(saved)
    assert [type(x) for x in loaded.modules()] == [type(x) for x in stock.modules()]
    assert_equal(loaded(*args), stock(*args))
    assert is_fused(ours, *args)
    assert is_fused(accelerate(loaded), *args)


@pytest.mark.parametrize("mixin", ["projecting.Sage", "projecting.Graph", "fusing.Fused"])
def test_a_pickle_that_names_our_classes_opens(mixin):
    stock, args = FUSED["graph" if "Graph" in mixin else "sage"](), (features(), edges())
    saved = pickle.dumps(accelerate(copy.deepcopy(stock)), 3)  # which spells names out in lines
    assert b"pyg.fusing\nFused" in saved
    named = f"pyg.{mixin.replace('.', chr(10))}".encode()
    loaded = pickle.loads(saved.replace(b"pyg.fusing\nFused", named))
    torch.testing.assert_close(loaded(*args), stock(*args))
    assert is_fused(loaded, *args)


def test_a_pickle_of_a_gat_from_before_its_scores_were_fused_opens():
    stock, args = FUSED["gat"](), (features(), edges())
    saved = pickle.dumps(accelerate(copy.deepcopy(stock)), 3)
    assert b"pyg.attention\nAttending" in saved
    loaded = pickle.loads(saved.replace(b"pyg.attention\nAttending", b"pyg.fusing\nFused"))
    torch.testing.assert_close(loaded(*args), stock(*args))
    assert is_fused(loaded, *args)


@pytest.mark.parametrize("name", ["gcn", "gat"])
@pytest.mark.parametrize(
    "make_copy", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_stay_accelerated(name, make_copy):
    layer, args = accelerate(FUSED[name]()), (features(), edges())
    twin = make_copy(layer)
    assert (twin.bias is layer.bias) == (make_copy is copy.copy)
    with Operators() as operators:
        assert_equal(twin(*args), layer(*args))
    assert operators.names.count(operator(name)) == 2


@pytest.mark.parametrize("name", ["gcn", "gat"])
@pytest.mark.parametrize("first", [False, True])
def test_a_parametrized_layer_is_copied(name, first):
    layer, args = FUSED[name](), (features(), edges())
    layer = accelerate(layer) if first else layer
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Sigmoid())
    twin = copy.deepcopy(layer if first else accelerate(layer))
    assert_equal(twin(*args), layer(*args))
    assert is_fused(twin, *args)


@pytest.mark.parametrize("cls", [nn.aggr.fused.FusedAggregation, nn.MultiAggregation])
@pytest.mark.parametrize("part", [nn.SumAggregation, nn.StdAggregation])
def test_an_accelerated_aggregation_is_fusable(cls, part):
    args = features(), torch.arange(NODES) % 3
    stock, ours = cls([part(), "mean"]), cls([accelerate(part()), "mean"])
    assert getattr(ours, "is_fused_aggr", None) == getattr(stock, "is_fused_aggr", None)
    assert_equal(ours(*args), stock(*args))
    assert type(restore(accelerate(part()))) is part


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("make", [FUSED["sage"], lambda: nn.GATv2Conv(4, 4), nn.SumAggregation])
def test_scripting_names_restore(make):
    model = torch.nn.ModuleList([accelerate(make())])
    for each in (model, model[0]):
        with pytest.raises(TypeError, match=r"Call `restore` on the model"):
            torch.jit.script(each)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_restored_layer_is_scripted():
    layer, args = restore(accelerate(FUSED["sage"]())), (features(), edges())
    torch.testing.assert_close(torch.jit.script(layer)(*args), layer(*args))
