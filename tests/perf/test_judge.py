"""The CPU decides what is right, at a bounded cost, whatever a rival does on the GPU."""

import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_map_only

from perf import excerpts, tensors, workloads
from perf.results import COMPILED
from perf.timing import contest
from perf.timing.benches import GpuBench
from perf.workload import Contender
from perf.workloads import boxes, elementwise, scatter, scenes
from tests.perf.samples import workload
from tests.perf.simulated_gpu import SimulatedBench
from tkernels.inputs.boxes import random_boxes


@pytest.fixture
def bench():
    return SimulatedBench()


@pytest.fixture
def small_excerpts(monkeypatch):
    monkeypatch.setattr(excerpts, "VALUES", 16)


def statuses(each, bench):
    return [timing.status for timing in contest.measure(each, bench, rounds=1).timings]


def test_a_rival_that_differs_on_the_gpu_does_not_make_us_wrong(bench):
    fickle = Contender("fickle", lambda x: x.clone() if bench.on_gpu else -x)
    assert statuses(workload(torch.neg, fickle), bench) == ["ok", "wrong"]
    assert statuses(workload(torch.clone, fickle), bench) == ["wrong", "wrong"]


@pytest.mark.cuda
def test_the_same_on_a_real_gpu():
    bench = GpuBench(torch.device("cuda", torch.cuda.current_device()))
    fickle = Contender("fickle", lambda x: x.clone() if x.is_cuda else -x)
    assert statuses(workload(torch.neg, fickle), bench) == ["ok", "wrong"]


def test_the_next_rival_judges_if_one_runs_only_on_the_gpu(bench):
    gpu_only = Contender("gpu only", lambda x: -x if bench.on_gpu else x[99])
    found = contest.measure(workload(torch.neg, gpu_only), bench, rounds=1)
    assert (found.ours.status, "its own CPU path" in found.ours.note) == ("ok", True)
    each = workload(torch.clone, gpu_only, Contender("torch", torch.neg))
    assert statuses(each, bench) == ["wrong", "ok", "ok"]


def test_a_workload_can_keep_its_rivals_off_the_cpu(bench):
    places = set()
    rival = Contender("torch", lambda x: places.add(bench.on_gpu) or -x)
    each = workload(lambda x: x.clone() if bench.on_gpu else -x, rival, judged_by_cpu_path=True)
    assert (statuses(each, bench), places) == (["wrong", "ok"], {True})


def test_only_the_expected_result_gets_more_threads(bench, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    seen = set()
    rival = Contender("torch", lambda x: seen.add((bench.on_gpu, torch.get_num_threads())) or -x)
    statuses(workload(torch.neg, rival), bench)
    assert seen == {(True, 1), (False, bench.cpu_threads)}


@pytest.mark.usefixtures("small_excerpts")
@pytest.mark.parametrize(
    ("our_fault", "their_fault", "expected", "sizes_on_cpu"),
    [
        (None, None, "ok", [13]),
        (5, 5, "wrong", [13]),  # inside the excerpt, which is every fifth value
        (63, None, "wrong", [13, 64]),
        (None, 63, "ok", [13, 64]),
        (None, 5, "ok", [13, 64]),
    ],
)
def test_beyond_an_excerpt_the_cpu_settles_any_dispute(
    bench, our_fault, their_fault, expected, sizes_on_cpu
):
    sizes = []

    def adding(fault):
        def run(a, b):
            result = a + b
            if not bench.on_gpu:
                sizes.append(len(result))
            elif fault is not None:
                result[fault] += 1
            return result

        return run

    each = workload(
        adding(our_fault),
        Contender("torch", adding(their_fault)),
        inputs=lambda: (torch.rand(64), torch.rand(1)),
        excerpt=excerpts.of_elements,
    )
    assert (statuses(each, bench)[0], sizes) == (expected, sizes_on_cpu)


def few_indices():
    return torch.randint(4, (8,))


@pytest.mark.usefixtures("small_excerpts")
@pytest.mark.parametrize(
    "each",
    [
        boxes.matrix("flat", lambda: (random_boxes(9), random_boxes(5))),
        boxes.matrix("batched", lambda: (random_boxes(2, 7), random_boxes(2, 3))),
        elementwise._binary("sub", "row", torch.float32, 3 * 4096),
        scatter.summed("small", few_indices, 5, 7, torch.float32),
        scatter.segmented("small", few_indices, 5, 7, torch.float32),
        scatter.reduced("max", "small", few_indices, 5, 7),
        scatter.reduced("softmax", "small", few_indices, 5, 7),
        scatter.sliced("update", "small", few_indices, 5, 7, torch.float32),
    ],
    ids=lambda each: each.key,
)
def test_an_excerpt_gives_a_part_of_the_whole_result(each):
    def result(inputs):
        inputs = tensors.on_cpu(inputs)
        return each.observe(each.function(each.ours)(*inputs), *inputs)

    inputs = each.build("cpu")
    excerpt, whole = each.excerpt(*inputs), result(inputs)
    part = result(excerpt.inputs)
    assert 0 < tensors.nbytes(part) < tensors.nbytes(whole)
    torch.testing.assert_close(part, tree_map_only(torch.Tensor, excerpt.cut, whole))


def test_the_cpu_is_given_no_large_tensor_for_a_target_or_a_quick_run():
    """Matching and whole steps cannot be cut up, since every score bears on the result."""
    for each in workloads.declared():
        is_whole = each.family == "matching" or each.is_step
        if (each.goal or each.quick) and not is_whole and not each.stubbed:
            inputs = each.build("meta")
            judged = excerpt.inputs if (excerpt := each.excerpt(*inputs)) else inputs
            sizes = [x.numel() for x in tensors.within(judged)]
            if each.operator == "box_iou":
                sizes.append(len(judged[0]) * len(judged[1]))
            assert max(sizes) <= 1.5 * excerpts.VALUES, each.key


def test_ssd_is_timed_though_its_matcher_races_on_the_gpu(bench):
    """Tiny boxes in one corner share a best anchor, which the CPU gives to the last of them."""
    pytest.importorskip("torchvision")
    detector = scenes.SSD300._replace(anchors=lambda: scenes.SSD300.anchors()[::20])
    each = boxes.assignment("crowded", detector, (6, 4), lambda: random_boxes(2, 6) * 10)
    loop = each.rivals[0]

    def first_writer_wins(images, anchors):
        results = loop.run(images, anchors)
        for matches, gt in zip(results, images, strict=True) if bench.on_gpu else ():
            best = boxes.rivals.iou(gt, anchors).argmax(1)
            for row in reversed(range(len(gt))):
                matches[best[row]] = row
        return results

    def never_forces(images, anchors):
        return boxes.rivals.assignment_from_lists(0.5, 0.5, "none").run(images, anchors)

    racing = dataclasses.replace(loop, run=first_writer_wins)
    lazy = dataclasses.replace(loop, name="lazy", run=never_forces)
    found = contest.measure(dataclasses.replace(each, rivals=(racing, lazy)), bench, rounds=1)
    assert [timing.status for timing in found.timings] == ["ok", "ok", "wrong"]
    assert "boxes tie for an anchor" in found.rivals[0].note


def test_code_for_torch_compile_judges_without_being_compiled(bench, monkeypatch):
    monkeypatch.delattr(torch, "compile")
    each = workload(torch.clone, Contender(COMPILED, torch.neg))
    assert contest.measure(each, bench, rounds=1, compiled=False).ours.status == "wrong"


@pytest.mark.parametrize(
    ("col_to_row", "expected"),
    [
        ([1, 0, -1], "ok"),  # the same total
        ([0, 2, -1], "wrong"),  # dearer
        ([0, 0, -1], "wrong"),  # the same total, with one row used twice
        ([0, -1, 1], "wrong"),
        ([0, 1, -2], "wrong"),
    ],
)
def test_any_of_equal_optima_is_right(bench, col_to_row, expected):
    (optimal,) = workloads.select(workloads.declared(), patterns=["linear_assignment/*@16:*"])
    each = workload(
        lambda cost: torch.tensor([col_to_row]),
        Contender("first", lambda cost: torch.tensor([[0, 1, -1]])),
        inputs=lambda: (torch.tensor([[[1.0, 1, 1], [1, 1, 1], [2, 2, 2]]]),),
        observe=optimal.observe,
    )
    assert statuses(each, bench)[0] == expected


def test_an_infinite_sum_does_not_widen_the_tolerance_of_the_others(bench):
    def sums(x):
        return x.index_fill(0, torch.tensor([0]), torch.inf)

    wrong = workload(lambda x: sums(x + 1), Contender("torch", sums), sums=True)
    assert contest.measure(wrong, bench, rounds=1).ours.status == "wrong"
