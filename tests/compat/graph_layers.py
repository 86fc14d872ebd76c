"""PyG's layers and small graphs, for the tests of its adapter."""

import copy
import functools
import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tkernels.compat.pyg import accelerate

pyg = pytest.importorskip("torch_geometric")
nn = pyg.nn

NODES, EDGES = 13, 61
FUSED = {
    "gcn": lambda **k: nn.GCNConv(4, 8, **k),
    "sage": lambda **k: nn.SAGEConv(4, 8, **k),
    "gin": lambda **k: nn.GINConv(torch.nn.Linear(4, 8), **k),
    "graph": lambda **k: nn.GraphConv(4, 8, **k),
    "gat": lambda **k: nn.GATConv(4, 4, heads=2, **k),
}
ATTENTION = {
    "gat": FUSED["gat"],
    "gatv2": lambda **k: nn.GATv2Conv(4, 4, heads=2, **k),
    "transformer": lambda **k: nn.TransformerConv(4, 4, heads=2, **k),
}
fused_layers = pytest.mark.parametrize("name", FUSED)


def operator(name):
    """The one that a layer is fused into, with its default options."""
    return "graph_attention" if name in (*ATTENTION, "agnn") else "gather_scatter"


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        self.names.append(op._opname if op.namespace == "tkernels" else str(op))
        return op(*args, **kwargs or {})


def features(*shape, device="cpu"):
    return torch.randn(shape or (NODES, 4)).to(device).requires_grad_()


def edges(sources=NODES, targets=NODES, device="cpu"):
    return torch.stack([torch.randint(n - 1, (EDGES,)) for n in (sources, targets)]).to(device)


def results(layer, *args, **kwargs):
    torch.manual_seed(0)
    out = tree_leaves(layer(*args, **kwargs))[0]
    leaves = [*tree_leaves((args, kwargs)), *layer.parameters()]
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    return out, torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)


def logged(caplog, model):
    caplog.clear()
    with caplog.at_level(logging.INFO, "tkernels"):
        accelerate(model)
    *lines, last = caplog.messages
    assert last.startswith("On the CPU, PyG's code runs for messages of under")
    return lines


def doubled(function):
    @functools.wraps(function)
    def patch(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return patch


def compare(layer, *args, **kwargs):
    """The operators that ran once it was accelerated."""
    expected = results(copy.deepcopy(layer), *args, **kwargs)
    with Operators() as operators:
        actual = results(accelerate(layer), *args, **kwargs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[0].is_contiguous() == expected[0].is_contiguous()
    return operators.names
