import dataclasses
import sys
from types import SimpleNamespace

import pytest
import torch

import tkernels
from perf import PerfError, headless, workloads
from perf.results import COMPILED
from perf.timing import contest
from perf.timing.judge import Judge
from perf.workloads import (
    attention,
    boxes,
    detection,
    detr,
    graph_layers,
    graphs,
    host,
    matching,
    rotated,
    scatter,
    scenes,
    yolo,
)
from tests.perf.samples import BriefBench
from tkernels.inputs.boxes import random_boxes
from tkernels.runtime.layout import MEMO_SIZE

DECLARED = {each.key: each for each in workloads.declared()}
FEW_ANCHORS = scenes.SSD300._replace(anchors=lambda: scenes.SSD300.anchors()[::20])


def small_index():
    return torch.randint(9, (200,))


IN_TRITON = [
    attention.transformer("uniform", False, 20),
    attention.transformer("power-law", True, 20),
    matching.batched(12, 30, 2),
    matching.batched(30, 12, 2),
]
SMALL = [
    *(
        DECLARED[f"{key}:float32"]
        for key in (
            "box_iou/ssd300-rows@4",
            "box_iou_loss/giou-backward@82",
            "box_iou_loss/ciou-backward@1600",
            "assign_boxes/ssd300-lists@8",
            "linear_assignment/detr-batch@8",
            "linear_assignment/detr-trained",
            "linear_assignment/tracks-half-lost",
            "nms/one-image@100",
            "bipartite_match/map",
            "bipartite_match/uniform@16",
            "linear_assignment/one-square@16",
            "argmax_match/retinanet-rows@1",
            "scatter_nd_/add-rows@200",
            "add/transposed@65536",
        )
    ),
    *(
        boxes.matrix(mode, lambda: (random_boxes(5), random_boxes(70)), mode)
        for mode in ("iof", "giou", "diou", "ciou")
    ),
    *(
        boxes.assignment(force, FEW_ANCHORS._replace(rule=(0.5, low, force)), (1, 9, 3))
        for force, low in (("none", 0.4), ("ties", 0.4), ("best", 0.5), ("bipartite", 0.5))
    ),
    *(detection.training(name, 64, (3, 1)) for name in headless.ARCHITECTURES),
    detection.training("ssdlite", 320),  # has boxes whose best anchor is another in float64
    *(detection.inference(name, 64, 2) for name in headless.ARCHITECTURES),
    *(detr.loss(each._replace(layers=2, queries=26), (2, 0, 5)) for each in detr.MODELS),
    detection.task_aligned("small", 96, (2, 9)),
    detection.focal_loss(20, torch.float32),
    rotated.matrix("small", 40, 3000),
    rotated.assignment(40, 3000),
    rotated.loss(50),
    rotated.suppression(2000),
    graphs.summed("uniform", False, 4, torch.float32, 9, 200),
    graphs.summed("power-law", True, 4, torch.float32, 9, 200),
    *(
        dataclasses.replace(each("power-law", 9, 200, 16), judged_by_cpu_path=False)
        for each in graph_layers.LAYERS
    ),
    *IN_TRITON,
    boxes._from_lists("small", FEW_ANCHORS, 3, own_anchors=True),
    *(
        each
        for dtype in (torch.float32, torch.bfloat16)
        for each in (
            scatter.summed("small", small_index, 10, 4, dtype),
            scatter.reduced("max", "small", small_index, 10, 4, dtype),
            scatter.reduced("softmax", "small", small_index, 10, 4, dtype),
            scatter.segmented("small", small_index, 10, 4, dtype),
            scatter.sliced("update", "small", small_index, 10, 4, dtype),
            scatter.sliced("add", "small", small_index, 10, 4, dtype),
        )
    ),
]


@pytest.mark.parametrize("workload", SMALL, ids=lambda each: each.key)
def test_rivals_compute_what_we_do(workload):
    """Code that is meant for `torch.compile` runs eagerly here."""
    if workload.needs:
        pytest.importorskip(workload.needs)
    rivals = tuple(
        dataclasses.replace(rival, name="uncompiled") if rival.name == COMPILED else rival
        for rival in workload.rivals
    )
    found = contest.measure(dataclasses.replace(workload, rivals=rivals), BriefBench(), rounds=1)
    assert [each for each in found.timings if each.status not in ("ok", "missing")] == []
    if workload.dtype == torch.float32:  # on the CPU nothing is undefined, so none needs an excuse
        assert [each.note for each in found.timings if each.status == "ok" and each.note] == []


@pytest.mark.kernel
@pytest.mark.parametrize("workload", IN_TRITON, ids=lambda each: each.key)
def test_the_counted_kernels_of_rivals_compute_what_we_do(workload):
    inputs = workload.build("cpu")
    judge, warps = Judge(workload, inputs, BriefBench()), set()
    for rival in workload.rivals[1:]:
        pytest.importorskip(rival.needs)
        function = workload.function(dataclasses.replace(rival, run=rival.emulated))
        with rival.context(), tkernels.testing.execute() as runs:
            result = function(*rival.prepare(*inputs))
        assert judge.difference(workload.observe(result, *inputs)) is None
        warps.add(max(run.compiled.metadata.num_warps for run in runs))
    assert 1 in warps


@pytest.mark.parametrize(
    ("key", "rivals", "target"),
    [
        ("scatter/uniform-16", {}, "no slower than the better of index_add_ and scatter_add_"),
        ("scatter/hot-16", {}, "3x the best of index_add_, scatter_add_ and torch.compile"),
        ("segment_csr/uniform-128", {"index_add_", "scatter_add_"}, "85% of the ceiling"),
        ("scatter_nd_/update-16", {}, "level with the better of index_copy_ and index_put_"),
        ("scatter_nd_/add-16", {"index_put_"}, "level with index_add_"),
        ("scatter_nd_/add-sorted-16", {COMPILED}, "3x index_add_"),
        ("scatter_nd_/add-hot-16", {COMPILED}, "3x index_add_"),
        ("linear_assignment/detr-batch@48", {"torch-linear-assignment"}, "5x SciPy, wall time"),
        ("linear_assignment/batch-300x600", {"SciPy"}, "2x torch-linear-assignment"),
    ],
)
def test_the_fast_rivals_take_part(key, rivals, target):
    each = DECLARED[f"{key}:float32"]
    assert set(rivals) <= {rival.name for rival in each.rivals}
    assert list(map(str, each.goal.targets)) == [target]


@pytest.mark.parametrize(
    "workload",
    [
        *(yolo.loss(model, 160, (2, 0, 5)) for model in yolo.STOCK_OPERATORS),
        yolo.nms("predict", 900, 2, conf_thres=0.25),
        yolo.nms("val", 100, 2, conf_thres=0.001, multi_label=True),
    ],
    ids=lambda each: each.key,
)
def test_yolo_computes_what_we_do(workload, monkeypatch):
    """With the code that a GPU runs, which the CPU would leave to Ultralytics."""
    pytest.importorskip("ultralytics")
    monkeypatch.setattr("tkernels.runtime.mode.cpu_is_ordinary", lambda: False)
    found = contest.measure(workload, BriefBench(), rounds=1)
    assert [(each.status, each.note) for each in found.timings] == [("ok", "")] * 2


def test_deterministic_torch_is_not_charged_for_filling_empty_memory():
    def settings():
        fills = torch.utils.deterministic.fill_uninitialized_memory
        return torch.are_deterministic_algorithms_enabled(), fills

    (rival,) = DECLARED["scatter/deterministic-16:float32"].rivals
    with rival.context():
        assert settings() == (True, False)
    assert settings() == (False, True)


def test_torch_linear_assignment_solves_ragged_problems_by_padding_them(monkeypatch):
    """Where the library is missing, SciPy stands in for it, behind the same interface."""
    solve = pytest.importorskip("scipy.optimize").linear_sum_assignment

    def solve_all(cost):
        return torch.stack([torch.from_numpy(solve(problem)[1]) for problem in cost.numpy()])

    each = DECLARED["linear_assignment/detr-batch@8:float32"]
    rival = each.rivals[1]
    if rival.lacks():
        stand_in = SimpleNamespace(batch_linear_assignment=solve_all)
        monkeypatch.setitem(sys.modules, rival.needs, stand_in)
    inputs = each.build("cpu")
    assert torch.equal(rival.run(*rival.prepare(*inputs)), each.run(*inputs))


def test_no_rival_meets_a_choice_that_a_gpu_makes_differently():
    boxes, scores, _ = DECLARED["nms/one-image@100000:float32"].build("cpu")
    assert len(scores.unique()) == scores.numel()
    assert torch.equal(boxes, boxes.round())

    update = scatter.sliced("update", "small", small_index, 10, 4, torch.float32)
    data, indices, updates = update.build("cpu")
    backwards = update.run(data.clone(), indices.flip(0), updates.flip(0))
    assert torch.equal(update.run(data, indices, updates), backwards)


def test_keys_are_unique():
    assert len(DECLARED) == len(workloads.declared())


def test_every_target_names_rivals_that_its_workloads_have():
    for each in DECLARED.values():
        for target in each.goal.targets if each.goal else ():
            named = {*getattr(target, "rivals", ()), getattr(target, "rival", None)} - {None}
            assert named <= {rival.name for rival in each.rivals}, each.key
            assert named or each.ceiling, each.key


def test_a_quick_run_on_a_gpu_samples_every_goal():
    goals = {each.goal for each in DECLARED.values()}
    assert {each.goal for each in DECLARED.values() if "cuda" in each.quick} == goals


def test_every_elementwise_operator_has_a_workload():
    functions = (getattr(tkernels, name) for name in tkernels.__all__)
    names = {each.__name__ for each in functions if ".elementwise." in each.__module__}
    assert {each.operator for each in DECLARED.values() if each.family == "elementwise"} == names


def test_anchors_are_as_many_as_in_torchvision():
    with torch.device("meta"):
        found = [len(each.anchors()) for each in (scenes.SSD300, scenes.RETINANET, scenes.RPN)]
    assert found == [8732, 201_600, 268_569]


def test_sparse_overlaps_are_mostly_zero_and_dense_ones_never():
    def zeros(case):
        a, b = DECLARED[f"box_iou/{case}-8732:float32"].build("cpu")
        return (tkernels.box_iou(a[:200], b[:200]) == 0).float().mean()

    assert 0.8 < zeros("sparse") < 0.95
    assert zeros("dense") == 0


def test_a_new_shape_is_in_no_memo():
    (shapes,) = workloads.select(list(host.workloads()), patterns=["add/*new*"])[0].build("cpu")
    assert len({next(shapes)[0].shape for _ in range(MEMO_SIZE + 1)}) > MEMO_SIZE


def test_filters():
    def keys(**filters):
        return [each.key for each in workloads.select(list(DECLARED.values()), **filters)]

    assert keys(patterns=["add/row"], dtypes=["int8"]) == ["add/row:int8"]
    assert keys(families=["matching"], patterns=["*all-equal"]) == [
        "bipartite_match/all-equal:float32"
    ]
    with pytest.raises(PerfError, match="no workload matches box_io;"):
        keys(patterns=["nms", "box_io"])
    with pytest.raises(PerfError, match="no workload matches all"):
        keys(families=["scatter"], patterns=["nms"])
