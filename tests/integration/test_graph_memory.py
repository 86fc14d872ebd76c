"""The peak memory of PyG's models and layers, stock and accelerated, as counted for a GPU."""

import copy
import functools
import gc
import itertools
import weakref

import pytest
import torch
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tkernels
from perf.workloads.graphs import EDGES, NODES
from tests.compat.graph_layers import Operators, nn
from tests.compat.pyg_catalogue import CATALOGUE, Entry, Inputs, plain, square
from tests.support import meta, meta_indices
from tkernels.compat.pyg import accelerate, functions

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("any_size", "quick_collection")]

Linear = torch.nn.Linear
_ACCUMULATIONS = torch.ops.aten.add.Tensor, torch.ops.aten.index_add.default


@pytest.fixture
def quick_collection():
    """`Peak` collects garbage after each of our calls, and need not look at older objects."""
    gc.freeze()
    yield
    gc.unfreeze()


class Peak(TorchDispatchMode):
    """The most bytes alive at once, of what operators return and of our launches' scratch."""

    def __init__(self, launches):
        super().__init__()
        self._launches, self._alive, self.bytes, self.allocations = launches, {}, 0, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        known = len(self._launches.plans)
        out = op(*args, **kwargs or {})
        # Autograd adds gradients in place, unless a mode is watching.
        is_in_place = op in _ACCUMULATIONS and torch._C._current_autograd_node() is not None
        for storage in (x.untyped_storage() for x in tree_leaves(out) if torch.is_tensor(x)):
            if not op.is_view and (key := storage._cdata) not in self._alive:
                self._alive[key] = storage.nbytes()
                self.allocations += [] if is_in_place else [storage.nbytes()]
                weakref.finalize(storage, self._alive.pop, key)
        if is_in_place:
            return out
        if plans := self._launches.plans[known:]:
            gc.collect()  # a recorded call leaves its tensors in a cycle
        buffers = [x for plan in plans for x in plan.buffers if x not in plan.results]
        scratch = [x.numel * x.dtype.itemsize for x in buffers]
        self.allocations += scratch
        self.bytes = max(self.bytes, sum(self._alive.values()) + sum(scratch))
        return out


def counted(step):
    with (
        fx_config.patch(meta_nonzero_assume_all_nonzero=True),  # there are no self-loops
        tkernels.testing.record(compile=False) as launches,
        Peak(launches) as found,
    ):
        step()
    return found


class Stack(torch.nn.Module):
    """Three layers of 256. Any edge features are encoded once, from 16 to 256, for all of them."""

    def __init__(self, make, has_edge_features=False):
        super().__init__()
        self.layers = torch.nn.ModuleList(make() for _ in range(3))
        self.encoder = Linear(16, 256) if has_edge_features else None

    def forward(self, first, edges):
        x, kwargs = first, {"edge_attr": self.encoder(EDGE_ATTR)} if self.encoder else {}
        for layer in self.layers:
            args = (first, edges) if isinstance(layer, nn.GCN2Conv) else (edges,)
            x = layer(x, *args, **kwargs).relu()
        return x


class Embeddings(nn.LightGCN):
    def forward(self, x, edges):
        return self.get_embedding(edges)


def gine():
    return nn.GINEConv(nn.MLP([256, 256, 256], norm=None))


def after_a_linear_map(layer):
    return nn.Sequential("x, edges", [(Linear(256, 256), "x -> x"), (layer, "x, edges -> x")])


EDGE_ATTR = meta(EDGES, 16)
MODELS = {
    "gcn": lambda: nn.GCN(128, 256, 3, 40),
    "sage": lambda: nn.GraphSAGE(128, 256, 3, 40),
    "gat": lambda: nn.GAT(128, 256, 3, 40, heads=4),
    "gatv2": lambda: Stack(lambda: nn.GATv2Conv(256, 64, heads=4)),
    "transformer": lambda: Stack(lambda: nn.TransformerConv(256, 64, heads=4)),
    "lightgcn": lambda: Embeddings(NODES, 256, 3),
    "appnp": lambda: after_a_linear_map(nn.APPNP(10, 0.1)),
    "sgconv": lambda: after_a_linear_map(nn.SGConv(256, 256, 3)),
    "gcn2": lambda: Stack(lambda: nn.GCN2Conv(256, 0.1)),
    "tag": lambda: Stack(lambda: nn.TAGConv(256, 256)),
    "gine": lambda: Stack(gine, True),
    "gps": lambda: Stack(lambda: nn.GPSConv(256, gine(), heads=4, attn_type="performer"), True),
}


def training(model):
    x, edges = meta(NODES, getattr(model, "in_channels", 256)), meta_indices(2, EDGES)
    return counted(lambda: model(x, edges).square().sum().backward())


def peaks(name, is_compiled=False):
    """Compiled as far as the graphs that Inductor is given, with their choice of what to save."""
    stock = MODELS[name]().to("meta")
    # torch 2.11 traces a dropout of 0 as a copy. Inductor removes that, and this backend does not.
    stock.dropout = torch.nn.Identity()
    ours = accelerate(copy.deepcopy(stock))
    if is_compiled:
        torch.compiler.reset()
        ours.compile(backend="aot_eager_decomp_partition")
    theirs, found = training(stock), training(ours)
    form = "compiled" if is_compiled else "eager"
    print(f"{name}, {form}: {theirs.bytes / 1e9:.2f} GB, accelerated {found.bytes / 1e9:.2f} GB")
    assert found.bytes > NODES * 256 * 4 * 2
    return theirs, found


@pytest.mark.parametrize("name", ["gcn", "sage", "gat", "gatv2"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_third_of_the_memory_at_arxivs_size(name, is_compiled):
    theirs, found = peaks(name, is_compiled)
    # GraphSAGE's last layer sums before its linear map, so it saves 256 columns and not 40.
    saved_sums = NODES * (256 - 40) * 4 if name == "sage" else 0
    assert found.bytes <= theirs.bytes / 3 + saved_sums


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("gatv2", 3), ("transformer", 4)]
    + [(name, 2.6) for name in ("lightgcn", "appnp", "sgconv", "gcn2", "tag")],
)
def test_the_targets_at_arxivs_size(name, gigabytes):
    theirs, found = peaks(name)
    assert round(found.bytes / 1e9, 1) <= gigabytes < theirs.bytes / 1e9


@pytest.mark.parametrize("name", ["gine", "gps"])
def test_only_edge_features_and_their_gradients_have_a_row_for_each_edge_at_arxivs_size(name):
    theirs, found = peaks(name)
    wide = [[x for x in each.allocations if x >= EDGES * 256 * 4] for each in (theirs, found)]
    assert len(wide[0]) > len(wide[1]) == 1 + 3  # the features, and a gradient from each layer
    assert found.bytes < theirs.bytes


UNFUSED = {
    "EdgeConv": Entry(lambda width: nn.EdgeConv(Linear(2 * width, width)), plain),
    "GENConv": Entry(square(nn.GENConv), plain),
    "LEConv": Entry(square(nn.LEConv), plain),
    "ResGatedGraphConv": Entry(square(nn.ResGatedGraphConv), plain),
}
SAMPLE = (
    "SAGEConv",
    "GCNConv",
    "ARMAConv",
    "EGConv",
    "FAConv",
    "HypergraphConv",
    "GINEConv",
    "CFConv",
    "PDNConv",
)
SAMPLE += "GATConv", "GATv2Conv", "TransformerConv", "HANConv", "AGNNConv"


def step_of(layer, args, is_training):
    """Three calls, so that what is saved for backward adds up as in a deep model."""
    with torch.set_grad_enabled(is_training):
        outs = (x for _ in range(3 if is_training else 1) for x in tree_leaves(layer(*args)))
        loss = sum(x.square().sum() for x in outs if x is not None)
    if is_training:
        loss.backward(inputs=[x for x in tree_leaves(args) if getattr(x, "requires_grad", False)])


@pytest.mark.parametrize("name", [*SAMPLE, *UNFUSED])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_never_costs_memory(name, dtype):
    entry = (CATALOGUE | UNFUSED)[name]
    stock = entry.make(256).to("meta", dtype)
    ours = accelerate(copy.deepcopy(stock))
    for degree, is_training in itertools.product([0.3, 1.1, 2.1, 3.1, 14], [False, True]):
        inputs = Inputs(NODES, NODES, int(degree * NODES), 256, dtype=dtype, device="meta")
        theirs, found = (
            counted(functools.partial(step_of, x, entry.arguments(inputs, x), is_training)).bytes
            for x in (stock, ours)
        )
        assert found <= theirs + functions.FREE_BYTES, (degree, is_training)


@pytest.mark.parametrize(("slots", "is_ours"), [(1024, True), (1025, False)])
def test_pooling_in_half_precision_keeps_our_float32_sums(slots, is_ours):
    pool, x = accelerate(nn.MeanAggregation()), meta(NODES, 256).bfloat16()
    with Operators() as operators:
        pool(x, meta_indices(NODES), dim_size=slots)
    assert ("scatter" in operators.names) == is_ours
