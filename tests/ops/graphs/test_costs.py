"""What message passing allocates, launches and compiles to."""

import collections
import itertools

import pytest
import torch

from tests.ops.graphs.definition import REDUCTIONS, ends, with_gradients
from tests.support import Allocations, dtypes, meta, meta_indices, stage_of
from tkernels import gather_scatter, graph_attention, scatter_softmax

pytest.importorskip("triton")

from tkernels.testing import MachineCode, audit, record

pytestmark = pytest.mark.kernel
forms = pytest.mark.parametrize("form", ["neither", "both"])


def step(form, reduce="sum", nodes=10_000, edges=2_000_000, features=(256,), dtype=torch.float32):
    """The launches of forward and backward, and the bytes of all that they allocate."""
    x, weight = meta(nodes, *features, dtype=dtype), meta(edges, *features[:-1], dtype=dtype)
    with record(compile=False):
        pair = ends(form, meta_indices(edges), nodes, meta_indices(edges), nodes)
    with record(compile=False) as launches, Allocations() as allocations:
        with_gradients(lambda x, w: gather_scatter(x, *pair, nodes, reduce, weight=w), x, x, weight)
    buffers = [x.numel * x.dtype.itemsize for plan in launches.plans for x in plan.buffers]
    return launches, allocations.sizes + buffers


@forms
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nothing_is_larger_than_the_nodes(form, reduce):
    assert max(step(form, reduce)[1]) == 10_000 * 256 * 4


@forms
@dtypes([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("features", [(256,), (8, 32)], ids=str)
def test_rows_are_read_in_vectors(form, dtype, features):
    for launch in step(form, features=features, dtype=dtype)[0]:
        audit(launch.compiled)
        code = MachineCode(launch.compiled)
        if launch.name == "accumulate_kernel":
            assert (code.widest("LDG"), code.widest("REDG")) == (32 * dtype.itemsize, 128)
        elif form == "both":
            assert (code.widest("LDG"), code.widest("REDG"), code.widest("ATOMG")) == (128, 0, 0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_sorted_ends_need_no_sort_and_no_fill(reduce):
    launches, _ = step("both", reduce)
    assert sum(len(plan.steps) for plan in launches.plans) == len(launches)
    assert {x.name for x in launches} == {"segment_kernel", "edge_gradients_kernel"}


@forms
def test_changing_sizes_cause_few_compilations(form):
    variants = collections.defaultdict(set)
    sizes = [(2, 2), (17, 16), (16, 1001), (10_000, 2_000_000)]
    for (nodes, edges), width in itertools.product(sizes, (2, 4, 7, 12, 16, 17, 64, 65, 256, 512)):
        for position, plan in enumerate(step(form, "mean", nodes, edges, (width,))[0].plans):
            for launch in plan.launches:
                variants[position, stage_of(launch)].add(launch.signature)
    assert {name: len(found) for name, found in variants.items() if len(found) > 12} == {}


def allocated(fn, *leaves):
    """The launches of `fn` and its backward, and the bytes of each thing that they allocate."""
    with record(compile=False) as launches, Allocations() as allocations:
        out = fn(*[x.requires_grad_() for x in leaves])
        torch.autograd.grad(out, leaves, torch.empty_like(out))
    scratch = [x for plan in launches.plans for x in plan.buffers if x not in plan.results]
    return launches, allocations.sizes + [x.numel * x.dtype.itemsize for x in scratch]


NODES, EDGES = meta(10_000, 4, 64), meta(2_000_000, 4, 64)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_edge_features_cost_only_their_gradients(reduce):
    index = meta_indices(len(EDGES))

    def fn(x, weight, edge):
        return gather_scatter(
            x, index, index, len(x), reduce, weight=weight, edge=edge, activation="relu"
        )

    _, sizes = allocated(fn, NODES.clone(), EDGES.clone(), EDGES.clone())
    assert [n for n in sizes if n > NODES.nbytes] == [EDGES.nbytes] * 2


@pytest.mark.parametrize("score", ["dot", "additive"])
def test_attention_sorts_once_and_stores_no_message(score):
    index, keep = meta_indices(len(EDGES)), meta(len(EDGES), 4)

    def fn(query, key, value, edge, keep):
        return graph_attention(query, key, value, index, index, score=score, edge=edge, keep=keep)

    launches, sizes = allocated(fn, *[x.clone() for x in (NODES, NODES, NODES, EDGES, keep)])
    assert [n for n in sizes if n > EDGES.nbytes / 32] == [EDGES.nbytes]  # hubs take a 64th
    assert [plan.name for plan in launches.plans] == ["graph_attention", "graph_attention_backward"]
    assert [launch.name for launch in launches].count("slot_kernel") == 1


@forms
def test_an_odd_number_of_edges_compiles_nothing_new(form):
    """`edge_index[1]` is then not aligned to 16 bytes, which meta tensors could not show."""

    def signatures(edges):
        source, target = torch.zeros(2, edges, dtype=torch.long)
        x = torch.ones(8, 2, 8, requires_grad=True)
        with record(compile=False) as launches:
            pair = ends(form, source, 8, target, 8)
            weight = scatter_softmax(torch.ones(edges, 2, requires_grad=True), pair[1], 0, 8)
            out = gather_scatter(x, *pair, 8, weight=weight) + graph_attention(x, x, x, *pair)
            out.backward(torch.ones_like(out))
        return {launch.launch.signature for launch in launches}

    assert signatures(301) == signatures(300)


def test_attention_compiles_few_kernels_for_any_head_size():
    index, variants = meta_indices(100), set()
    for features in [*range(2, 140), 255, 256, 512, 1000, 1001, 4095, 4096]:
        x = meta(10, 2, features)
        with record(compile=False) as launches:
            graph_attention(x, x, x, index, index)
        variants.add(launches[-1].launch.signature)
    assert len(variants) <= 12


@pytest.mark.thorough
def test_attention_without_vectors_does_not_spill():
    """Each feature then has an address of its own. Backward with every operand needs the most."""
    index, nodes = meta_indices(100), meta(10, 2, 30)

    def fn(query, key, value, edge, att, keep):
        options = {"score": "additive", "edge": edge, "att": att, "keep": keep}
        return graph_attention(query, key, value, index, index, **options)

    operands = *[nodes.clone() for _ in range(3)], meta(100, 2, 30), meta(2, 30), meta(100, 2)
    launches, _ = allocated(fn, *operands)
    audit([x for x in launches if x.name == "attention_backward_kernel"][-1].compiled)
