"""What is compiled, for which sizes and for which GPUs."""

import collections

import pytest
import torch

import tkernels
from tests.rules.cases import CASES, each, is_plain, is_typical, make
from tests.support import meta, meta_indices
from tkernels.testing.check.verdict import faults, outputs

pytestmark = pytest.mark.kernel

SHAPED = [*filter(is_typical, CASES)]


def launched(case, n, arch=90, dtype=None):
    inputs = make(case, n, "meta", dtype=dtype)
    with tkernels.testing.record(arch, compile=False) as launches:
        outputs(case.run, inputs)
    assert launches
    return launches


@each(SHAPED, quick=is_plain)
def test_sizes_1_to_500_compile_each_kernel_at_most_12_times(case):
    """Every size up to 70, and then those within four of a multiple of 32."""
    variants = collections.defaultdict(set)
    for n in (n for n in range(1, 501) if n <= 70 or (n + 4) % 32 <= 8):
        for position, plan in enumerate(launched(case, n).plans):
            for launch in plan.launches:
                variants[position, launch.name].add(launch.signature)
    assert {name: len(found) for name, found in variants.items() if len(found) > 12} == {}


OF_THREE_SIZES = {
    "box_iou": lambda b, n, m: tkernels.box_iou(meta(b, n, 4), meta(b, m, 4)),
    "assign_boxes": lambda b, n, m: tkernels.assign_boxes(meta(b, n, 4), meta(m, 4), force="ties"),
    "nms": lambda b, n, m: tkernels.nms(meta(b, n, 4), meta(b, n), 0.5, max_out=m),
    "bipartite_match": lambda b, n, m: tkernels.bipartite_match(meta(b, n, m)),
    "argmax_match": lambda b, n, m: tkernels.argmax_match(meta(b, n, m), force="best"),
    "linear_assignment": lambda b, n, m: tkernels.linear_assignment(meta(b, n, m)),
    "scatter": lambda b, n, m: tkernels.scatter(meta(n, m), meta_indices(n), 0, b),
    "scatter_max": lambda b, n, m: tkernels.scatter_max(meta(n, m), meta_indices(n), 0, b),
    "scatter_softmax": lambda b, n, m: tkernels.scatter_softmax(meta(n, m), meta_indices(n), 0, b),
    "segment_csr": lambda b, n, m: tkernels.segment_csr(meta(n, m), meta_indices(b + 1)),
    "scatter_nd": lambda b, n, m: tkernels.scatter_nd(meta(b, m), meta_indices(n, 1), meta(n, m)),
    "flat": lambda b, n, m: tkernels.add(meta(b, n, m), meta(b, n, m)),
    "row": lambda b, n, m: tkernels.add(meta(b, n, m), meta(m)),
    "channel": lambda b, n, m: tkernels.add(meta(b, n, m), meta(n, 1)),
    "transposed": lambda b, n, m: tkernels.add(meta(b, n, m), meta(b, m, n).mT),
}


@pytest.mark.parametrize("name", OF_THREE_SIZES)
def test_every_size_may_change_at_once(name):
    """An axis of length 1 has no stride, so it would make another layout."""
    variants = collections.defaultdict(set)
    for sizes in (2 ** (1 + torch.rand(400, 3) * torch.tensor([5, 11, 11]))).long().tolist():
        with tkernels.testing.record(compile=False) as launches:
            OF_THREE_SIZES[name](*sizes)
        seen = collections.Counter()
        for each_launch in launches:  # one kernel may serve two steps of a call
            seen[each_launch.name] += 1
            step = each_launch.name, seen[each_launch.name]
            variants[step].add(each_launch.launch.signature)
    assert {step: len(found) for step, found in variants.items() if len(found) > 12} == {}


def test_numbers_are_not_compiled_in():
    with tkernels.testing.record(compile=False) as launches:
        for number in (1, 2, 16, 17, 2**40):
            tkernels.add(meta_indices(9), number, alpha=number + 1)
            tkernels.argmax_match(meta(3, 9), number, 1 / number)
            tkernels.nms(meta(9, 4), meta(9), 1 / number)
            tkernels.box_iou(meta(9, 4), meta(9, 4), mode="ciou", offset=number, eps=1 / number)
    assert len({each.launch.signature for each in launches}) == len(launches) / 5


@pytest.mark.thorough
@each(SHAPED)
def test_the_largest_checked_size_compiles_cleanly(case):
    for launch in launched(case, case.largest):
        tkernels.testing.audit(launch.compiled)


def on_other_gpus():
    """`scatter`, whose atomics differ most, on each. The other operators take turns."""
    arches = [80, 100, "gfx942"]
    for number, case in enumerate(filter(is_plain, CASES)):
        if case.operator == "scatter":
            yield from (pytest.param(case, arch, id=f"{arch}-scatter") for arch in arches)
        else:
            arch = arches[number % len(arches)]
            yield pytest.param(case, arch, id=f"{arch}-{case.name}", marks=pytest.mark.thorough)


@pytest.mark.parametrize(("case", "arch"), list(on_other_gpus()))
def test_other_gpus(case, arch):
    for launch in launched(case, 1000, arch):
        assert launch.compiled.asm["cubin" if isinstance(arch, int) else "hsaco"]
        tkernels.testing.audit(launch.compiled)
    if isinstance(arch, int):
        with tkernels.testing.execute(arch, seed=0):
            assert faults(case, 1000, case.dtypes[0], torch.device("cpu")) == []
