"""PyG's GCN, GraphSAGE and GAT, accelerated: trained on Cora, and sized at ogbn-arxiv."""

import copy
import gc
import weakref

import pytest
import torch
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tkernels
from perf.workloads.graphs import EDGES, NODES
from tests.datasets import citations
from tests.support import meta, meta_indices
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


_ACCUMULATIONS = torch.ops.aten.add.Tensor, torch.ops.aten.index_add.default


class Peak(TorchDispatchMode):
    """The most bytes alive at once, of what operators return and of our launches' scratch."""

    def __init__(self, launches):
        super().__init__()
        self._launches, self._alive, self.bytes = launches, {}, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        known = len(self._launches.plans)
        out = op(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(out) if torch.is_tensor(x)):
            if not op.is_view and (key := storage._cdata) not in self._alive:
                self._alive[key] = storage.nbytes()
                weakref.finalize(storage, self._alive.pop, key)
        if op in _ACCUMULATIONS and torch._C._current_autograd_node() is not None:
            return out  # autograd adds gradients in place, unless a mode is watching
        if plans := self._launches.plans[known:]:
            gc.collect()  # a recorded call leaves its tensors in a cycle
        scratch = [x for plan in plans for x in plan.buffers if x not in plan.results]
        sizes = [*self._alive.values(), *(x.numel * x.dtype.itemsize for x in scratch)]
        self.bytes = max(self.bytes, sum(sizes))
        return out


def peak(model):
    x, edges = meta(NODES, 128), meta_indices(2, EDGES)
    with tkernels.testing.record(compile=False) as launches, Peak(launches) as found:
        model(x, edges).square().sum().backward()
    return found.bytes


@pytest.mark.kernel
@models
@pytest.mark.parametrize("form", ["eager", "compiled"])
def test_a_third_of_the_memory_at_arxivs_size(name, form):
    """Compiled as far as the graphs that Inductor is given, with their choice of what to save."""
    stock = MODELS[name](128, 256, 3, 40).to("meta")
    # torch 2.11 traces a dropout of 0 as a copy. Inductor removes that, and this backend does not.
    stock.dropout = torch.nn.Identity()
    ours = accelerate(copy.deepcopy(stock))
    if form == "compiled":
        torch.compiler.reset()
        ours.compile(backend="aot_eager_decomp_partition")
    with fx_config.patch(meta_nonzero_assume_all_nonzero=True):  # there are no self-loops
        theirs, found = peak(stock), peak(ours)
    print(f"{name}, {form}: {theirs / 1e9:.2f} GB, and {found / 1e9:.2f} GB accelerated")
    # GraphSAGE's last layer sums before its linear map, so it saves 256 columns and not 40.
    saved_sums = NODES * (256 - 40) * 4 if name == "sage" else 0
    assert NODES * 256 * 4 * 2 < found <= theirs / 3 + saved_sums
