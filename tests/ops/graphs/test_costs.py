"""What message passing allocates, launches and compiles to."""

import collections
import itertools

import pytest
import torch

from tests.ops.graphs.definition import REDUCTIONS, ends, with_gradients
from tests.support import Allocations, dtypes, meta, meta_indices
from tkernels import gather_scatter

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
                variants[position, launch.name, launch.args[1] is None].add(launch.signature)
    assert {name: len(found) for name, found in variants.items() if len(found) > 12} == {}
