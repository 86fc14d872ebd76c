"""Accelerated layers take all that PyG's take: seeded draws of what users pass, through both."""

import copy
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.compat.graph_layers import (
    ATTENTION,
    FUSED,
    NODES,
    Operators,
    compare,
    edges,
    features,
    nn,
    pyg,
    results,
)
from tkernels.compat.pyg import accelerate, functions

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LAYERS = FUSED | ATTENTION
PRECISIONS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, "autocast"]
WEIGHTS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.bool]


def draw_edges(choose, sources, targets):
    count = choose([0, 1, 7, 40]) if sources and targets else 0
    pool = choose([1, 3, 99])  # few nodes get all the edges, and the others are isolated
    pairs = torch.stack([torch.randint(min(max(n, 1), pool), (count,)) for n in (sources, targets)])
    return pairs.to(choose([torch.int64, torch.int32]))


def draw(name, seed, device):
    """A layer, its arguments, and its precision."""
    torch.manual_seed(seed)
    choose = random.Random(f"{name} {seed}").choice
    precision = choose(PRECISIONS)
    dtype = torch.float32 if precision == "autocast" else precision
    flow = choose(["source_to_target"] * 2 + ["target_to_source"])
    sums = ["sum"] * (3 if name in ATTENTION else 1)
    options = {"aggr": choose([*sums, "mean", "max", "min"]), "flow": flow}
    if name == "gcn":
        options |= {"normalize": choose([False, True]), "cached": choose([False, True])}
    if name in ("gat", "gatv2"):
        options["add_self_loops"] = choose([False, True])
    layer = LAYERS[name](**options).to(device, dtype)

    is_pair = name != "gcn" and flow == "source_to_target" and choose([False, True])
    sources = choose([0, 1, 9, 9, 9])
    targets = choose([0, 1, 5, 12]) if is_pair else sources
    scale = choose([1, 1, 30 if dtype.itemsize == 2 or precision == "autocast" else 1e4])
    x = [(scale * torch.randn(n, 4)).to(device, dtype).requires_grad_() for n in (sources, targets)]
    pairs = draw_edges(choose, sources, targets).to(device)
    form = choose(["plain", "plain", "transposed", "unsorted", "row", "col"])
    if (name, form, flow) == ("graph", "col", "target_to_source"):
        pairs = pairs.long()  # PyG's sparse product runs, with the faulty int32 gradient
    if form == "transposed":
        pairs = pairs.T.contiguous().T
    elif form != "plain":
        pairs = pyg.EdgeIndex(pairs, sparse_size=(sources, targets))
        pairs = pairs if form == "unsorted" else pairs.sort_by(form)[0]
    args = [tuple(x) if is_pair else x[0], pairs]
    if name in ("gcn", "graph") and choose([False, True, True]):
        weight = (1 + 2 * torch.rand(pairs.shape[1])).to(device, choose([dtype, choose(WEIGHTS)]))
        args.append(weight.requires_grad_(weight.is_floating_point()))
    return layer, args, precision


def run(layer, args, precision):
    """The result, the aggregated rows within it, and the arguments' gradients.

    Attention layers are not watched, since that would keep them from being fused.
    """
    device, seen = args[1].device.type, []
    if not hasattr(layer, "heads"):
        inner = layer.propagate
        layer.propagate = lambda *a, **k: seen.append(inner(*a, **k)) or seen[-1]
    with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
        out = layer(*args)
    leaves = [x for x in tree_leaves(args) if x.requires_grad]
    torch.manual_seed(0)
    grad = torch.randn(out.shape).to(out)
    return [out, *seen, *torch.autograd.grad(out, leaves, grad, materialize_grads=True)]


def largest(x):
    return x.abs().max().item() if x.numel() else 0


def compare_draws(name, seeds, device):
    taken = 0
    for seed in seeds:
        layer, args, precision = draw(name, seed, device)
        ours = accelerate(copy.deepcopy(layer))
        # With int32 edges, PyG's own gradients are wrong on the CPU under torch 2.14.
        wide = [args[0], args[1].long(), *args[2:]]
        try:
            expected = run(layer, wide, precision)
        except (RuntimeError, ValueError, NotImplementedError):
            continue  # PyG does not take it
        taken, actual = taken + 1, run(ours, args, precision)
        is_half = precision == "autocast" or any(x.itemsize == 2 for x in expected)
        is_saturated = name in ATTENTION and max(map(largest, tree_leaves(args[0]))) > 10
        for place, (found, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert (found.dtype, found.shape) == (theirs.dtype, theirs.shape), seed
            if is_saturated and place >= 1:  # either's gradient is rounding, times a large key
                assert found.isfinite().all(), seed
            else:  # by the largest value, since sums cancel
                allowed = (0.06 if is_half else 1e-5) * max(largest(theirs), 1)
                assert largest(found - theirs) <= allowed, seed
    assert taken > len(seeds) / 2


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", LAYERS)
def test_drawn_calls_on_the_cpu_path(name):
    compare_draws(name, range(60), "cpu")


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_drawn_calls_in_the_kernels(kernels, name):
    compare_draws(name, range(100, 105), kernels.device)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", "mul", "softmax"])
def test_a_gradient_penalty(aggr):
    stock, x, pairs = FUSED["graph"](aggr=aggr).double(), features().double(), edges()
    weight = torch.rand(pairs.shape[1]).double().requires_grad_()

    def curvature(layer):
        slopes = torch.autograd.grad(
            layer(x, pairs, weight).sin().sum(), (x, weight), create_graph=True
        )
        return torch.autograd.grad(sum(each.square().sum() for each in slopes), (x, weight))

    torch.testing.assert_close(curvature(accelerate(copy.deepcopy(stock))), curvature(stock))


@pytest.mark.usefixtures("any_size")
def test_a_product_without_a_gradient_is_ours():
    stock, args = FUSED["sage"](aggr="mul"), (features(), edges())
    with torch.no_grad(), Operators() as operators:
        torch.testing.assert_close(accelerate(copy.deepcopy(stock))(*args), stock(*args))
    assert "scatter" in operators.names


@pytest.mark.parametrize("aggr", ["sum", "mul", "softmax"])
def test_int32_edges_have_the_right_gradient_where_pygs_code_runs(aggr):
    stock, x, pairs = FUSED["sage"](aggr=aggr), features(), edges()
    ours = accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(results(ours, x, pairs.int()), results(stock, x, pairs))


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize(
    ("aggr", "learns_weights", "is_ours"),
    [("sum", False, False), ("mean", False, False), ("sum", True, True), ("max", False, True)],
)
def test_the_cpu_keeps_a_sparse_product_that_stores_no_messages(aggr, learns_weights, is_ours):
    pairs = pyg.EdgeIndex(edges(), sparse_size=(NODES, NODES)).sort_by("col")[0]
    weight = torch.rand(pairs.shape[1], requires_grad=learns_weights)
    stock, args = FUSED["graph"](aggr=aggr), (features(), pairs, weight)
    with Operators() as operators:
        actual = results(accelerate(copy.deepcopy(stock)), *args)
    torch.testing.assert_close(actual, results(stock, *args), rtol=1e-4, atol=1e-4)
    assert ("gather_scatter" in operators.names) == is_ours


class Clipped(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return out.clamp(min=0) if function is torch.Tensor.index_select else out


@pytest.mark.usefixtures("any_size")
def test_a_subclass_of_tensor_sees_torchs_operators():
    stock, args = FUSED["sage"](), (features().as_subclass(Clipped), edges())
    torch.testing.assert_close(accelerate(copy.deepcopy(stock))(*args), stock(*args))


@pytest.mark.parametrize(
    ("values", "width", "is_ours"),
    [(1 / 2, 32, False), (1, 32, True), (2, functions.NARROWEST_CPU_ROW // 2, False)],
)
@pytest.mark.parametrize("aggr", ["mean", "softmax"])
def test_the_cpu_leaves_few_or_narrow_messages_to_pyg(values, width, is_ours, aggr, monkeypatch):
    monkeypatch.setattr(functions, "FEWEST_CPU_VALUES", 2**14)
    pairs = torch.randint(999, (2, int(values * functions.FEWEST_CPU_VALUES) // width))
    names = compare(nn.SAGEConv(width, 2, aggr).double(), features(999, width).double(), pairs)
    assert ({"mean": "gather_scatter", "softmax": "scatter_exp"}[aggr] in names) == is_ours
