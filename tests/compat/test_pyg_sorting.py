"""The sorted edges that accelerated layers keep between calls."""

import copy
import gc

import pytest
import torch

import tkernels
from autotune import shapes
from autotune.record import recording
from tests.compat.graph_layers import (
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
from tests.support import assert_equal
from tkernels.compat.pyg import accelerate, indices

pytestmark = pytest.mark.usefixtures("any_size")
interpreted = pytest.mark.interpreted


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def sorts(kernels):
    return sum(launch.name == "slot_kernel" for launch in kernels.launches)


@interpreted
def test_deterministic_mode_sorts_each_end_once(kernels, deterministic):
    stock, on = nn.GraphSAGE(4, 4, 3).to(kernels.device), {"device": kernels.device}
    model, x, pairs = accelerate(copy.deepcopy(stock)), features(**on), edges(**on)
    for expected_sorts in (2, 2, 4):
        if expected_sorts == 4:
            pairs[:, :9] = 3
        torch.testing.assert_close(results(model, x, pairs), results(stock, x, pairs))
        assert sorts(kernels) == expected_sorts
    kept = len(indices._kept)
    del pairs
    gc.collect()
    assert len(indices._kept) < kept


@interpreted
@pytest.mark.parametrize("static", ["cached", "sorted"])
def test_a_static_graph_is_sorted_once_and_needs_no_atomics(kernels, static):
    layer = FUSED["gcn"](cached=True) if static == "cached" else FUSED["sage"]()
    layer, pairs = accelerate(layer.to(kernels.device)), edges(device=kernels.device)
    pairs = (
        pairs
        if static == "cached"
        else pyg.EdgeIndex(pairs, sparse_size=(NODES, NODES)).sort_by("col")[0]
    )
    for _ in range(2):
        results(layer, features(device=kernels.device), pairs)
    assert sorts(kernels) == 2
    assert "accumulate_kernel" not in {launch.name for launch in kernels.launches}


@interpreted
def test_training_may_follow_inference_mode(kernels, deterministic):
    layer, on = accelerate(FUSED["sage"]().to(kernels.device)), {"device": kernels.device}
    x, pairs = features(**on), edges(**on)
    with torch.inference_mode():
        expected = layer(x, pairs)
        assert_equal(layer(x, pairs.clone()), expected)
    assert_equal(results(layer, x, pairs)[0], expected)


@interpreted
def test_a_change_to_the_tensor_inside_an_edge_index_is_noticed(kernels):
    stock, x = FUSED["sage"]().to(kernels.device), features(device=kernels.device)
    ours, inner = accelerate(copy.deepcopy(stock)), edges(device=kernels.device).sort().values
    wrapped = pyg.EdgeIndex(inner, sparse_size=(NODES, NODES), sort_order="col")
    for _ in range(2):
        torch.testing.assert_close(ours(x, wrapped), stock(x, inner))
        inner[1, :30] = 0


@pytest.fixture(params=["cached", "sorted", "deterministic"])
def keeping(request):
    """A layer that adds up its neighbours, and the form of edges for which it keeps a sort."""
    layer = nn.GCNConv(4, 4, cached=request.param == "cached", normalize=False)
    layer.lin.weight.data = torch.eye(4)
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")
    if request.param == "sorted":
        return accelerate(layer), lambda x: pyg.EdgeIndex(x, sparse_size=(3, 3), sort_order="col")
    return accelerate(layer), lambda x: x


WRITES = {
    "data": lambda pairs, other: setattr(pairs, "data", other),
    "into data": lambda pairs, other: pairs.data.copy_(other),
    "numpy": lambda pairs, other: pairs.numpy().__setitem__(..., other.numpy()),
    "dlpack": lambda pairs, other: torch.from_dlpack(pairs).copy_(other),
}
BEFORE, AFTER = [[0, 1], [1, 2]], [[2, 2], [0, 1]]


def sums_and_gradient(layer, pairs):
    x = torch.tensor([[1.0], [10], [100]]).repeat(1, 4).to(pairs.device).requires_grad_()
    out = layer(x, pairs)
    return [each[:, 0].tolist() for each in (out, *torch.autograd.grad(out, x, x.detach()))]


@pytest.mark.parametrize("write", WRITES)
def test_edges_that_change_behind_torchs_back(backend, keeping, write):
    if backend.name == "cuda" and write != "data":
        pytest.skip("a failed assertion would spoil the GPU's context")
    (layer, wrap), on = keeping, {"device": backend.device}
    inner = torch.tensor(BEFORE, **on)
    layer, pairs = layer.to(**on), wrap(inner)
    assert sums_and_gradient(layer, pairs) == [[0, 1, 10], [10, 100, 0]]
    WRITES[write](inner, torch.tensor(AFTER, **on))
    for _ in range(2):
        assert sums_and_gradient(layer, pairs) == [[100, 100, 0], [0, 0, 11]]
    assert sorts(backend) == (0 if backend.name == "reference" else 4)


@pytest.mark.kernel
def test_where_the_host_cannot_look_new_memory_is_sorted_and_a_write_is_refused(
    keeping, monkeypatch
):
    monkeypatch.setattr(indices, "_is_on_host", lambda row: False)
    (layer, wrap), inner = keeping, torch.tensor(BEFORE)
    pairs = wrap(inner)
    with tkernels.testing.execute():
        for _ in range(2):
            assert sums_and_gradient(layer, pairs)[0] == [0, 1, 10]
        inner.data = torch.tensor(AFTER)
        assert sums_and_gradient(layer, pairs)[0] == [100, 100, 0]
        inner.data.copy_(torch.tensor(BEFORE))
        with Operators() as operators, pytest.raises(RuntimeError, match="was overwritten after"):
            sums_and_gradient(layer, pairs)
    assert operators.names[-1] == "aten._assert_async.msg"
    assert "aten._local_scalar_dense.default" not in operators.names


@pytest.mark.kernel
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_calls_that_are_only_planned_sort_once_too(device):
    layer = accelerate(nn.GCNConv(4, 4, cached=True, normalize=False).to(device))
    x, pairs = features(device=device), edges(device=device)
    with tkernels.testing.record(compile=False) as launches:
        layer(x, pairs), layer(x, pairs)
    assert [each.name for each in launches].count("slot_kernel") == 2


@pytest.mark.kernel
def test_a_recording_on_the_cpu_notes_the_calls_that_a_gpu_gets(keeping, tmp_path):
    layer, wrap = keeping

    def noted(name):
        with recording(tmp_path / name):
            found = sums_and_gradient(layer, wrap(torch.tensor(BEFORE)))
        return found, shapes.read(tmp_path / name)

    found, on_the_cpu = noted("cpu.json")
    with tkernels.testing.record(compile=False):
        _, on_a_gpu = noted("gpu.json")
    assert found == [[0, 1, 10], [10, 100, 0]]
    assert "gather_owner" in {case.space for case in on_the_cpu.cases}
    assert on_the_cpu.cases == on_a_gpu.cases
    assert [each.kind for each in on_the_cpu.calls] == [each.kind for each in on_a_gpu.calls]


@interpreted
def test_a_softmax_with_offsets_reads_no_index(backend):
    on = {"device": backend.device}
    index, ptr = torch.tensor([0, 1, 1, 1, 1], **on), torch.tensor([0, 3, 5], **on)
    assert "scatter_exp" in compare(nn.SoftmaxAggregation(), features(5, 4, **on), index, ptr)
