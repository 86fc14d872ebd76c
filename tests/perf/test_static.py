"""The committed budgets hold, and would not if a kernel got worse."""

import dataclasses
import functools
import shutil
from types import SimpleNamespace

import pytest
import torch

import tkernels
from perf import workloads
from perf.commands import main
from perf.static import budgets, census, model
from perf.workload import Contender
from perf.workloads import scenes, yolo
from tests.perf.samples import workload

pytest.importorskip("triton")

from perf.static import atomics, work
from perf.static.analysis import Recording
from perf.static.paths import Flow
from tkernels.runtime.plan import Tracer
from tkernels.testing import MachineCode
from tkernels.tuning.provenance import triton_version

pytestmark = pytest.mark.kernel

DECLARED = {each.key: each for each in workloads.declared() if each.is_counted}
KNOWN = budgets.load_all()
ALWAYS_COMPILED = (
    "box_iou/sparse-8732:float32",
    "box_iou/sparse-8401:float32",
    "assign_boxes/ssd300:float32",
    "scatter/sorted-16:float32",
    "add/contiguous:float32",
    "add/row:float16",
    "add/transposed:int8",
)
ADD = ["static", "-w", "add/contiguous:float32"]


@functools.cache
def recording(key):
    return Recording(DECLARED[key])


@pytest.fixture(scope="module")
def recorded():
    for each in KNOWN:
        if each.triton == triton_version():
            return each.workloads
    pytest.skip(f"Triton {triton_version()} has no budgets")


def test_both_supported_tritons_have_a_budget_for_every_workload():
    assert {"3.6", "3.8"} <= {each.triton for each in KNOWN}
    for each in (*KNOWN, budgets.Rivals.load()):
        assert list(each.workloads) == list(DECLARED), "run `python -m perf static --update`"


def test_launches_syncs_scratch_and_traffic():
    faults = []
    for key, each in DECLARED.items():
        if each.ours.lacks():
            continue
        counts = dataclasses.asdict(recording(key).counts)
        beyond = budgets.beyond_recorded(counts, KNOWN[0].workloads[key].values())
        faults += [(key, fault) for fault in (*budgets.beyond_limits(counts, each.limits), *beyond)]
    assert faults == []


@pytest.mark.sweep
@pytest.mark.parametrize("key", DECLARED)
def test_machine_code(key, recorded, request):
    if key not in ALWAYS_COMPILED and not request.config.getoption("compile_all"):
        pytest.skip("needs --compile-all")
    if lack := DECLARED[key].ours.lacks():
        pytest.skip(lack)
    figures = recording(key).figures()
    assert list(budgets.beyond_limits(figures.values(), DECLARED[key].limits)) == []
    assert list(budgets.beyond_budget(figures, recorded[key])) == []


@pytest.mark.parametrize(
    ("case", "launches"),
    [("retinanet", 3), ("ssd300-lists@8", 5), ("ssd300-lists@64", 5), ("retinanet-lists", 6)],
)
def test_lists_are_counted_with_the_operators_that_pad_them(case, launches):
    counts = recording(f"assign_boxes/{case}:float32").counts
    assert (counts.launches, counts.syncs) == (launches, 0)


def test_a_kernel_that_loses_its_vectors_fails(recorded, monkeypatch, capsys):
    assert main(ADD) == 0
    launch = Tracer.launch

    def misaligned(call, *arguments):
        launch(call, *arguments)
        out, *rest = call.plan.steps[-1].args
        out = out._replace(ptr=dataclasses.replace(out.ptr, aligned=False))
        call.plan.steps[-1] = dataclasses.replace(call.plan.steps[-1], args=(out, *rest))

    monkeypatch.setattr(Tracer, "launch", misaligned)
    assert main(ADD) == 1
    printed = capsys.readouterr().out
    assert "store_bits is 32, and the limit is 128" in printed
    assert "in binary_kernel, store_bits is 32, and the budget is 128" in printed


def test_an_extra_pass_fails():
    plain = DECLARED["add/contiguous:float32"]
    copying = dataclasses.replace(plain, run=lambda a, b: tkernels.add(a.clone(), b))
    counts = dataclasses.asdict(Recording(copying).counts)
    assert counts == {"launches": 2, "syncs": 0, "scratch_bytes": 2**28, "traffic": 1.67}
    assert len(list(budgets.beyond_recorded(counts, KNOWN[0].workloads[plain.key].values()))) == 3


def test_a_scatter_that_combines_nothing_is_beyond_its_limit():
    runs = DECLARED["scatter/sorted-16:float32"]
    distinct = dataclasses.replace(runs, index=lambda: torch.arange(4096))
    faults = budgets.beyond_limits(Recording(distinct).figures().values(), runs.limits)
    assert list(faults) == ["atomics is 1.0, and the limit is 0.125"]


@pytest.mark.parametrize(
    ("is_sorted", "slabs", "share"), [(False, 1, 1), (False, 2, 1 / 2), (True, 1, 1 / 32)]
)
def test_atomic_bytes_from_a_sample_of_programs(is_sorted, slabs, share, monkeypatch):
    def inputs():
        index = torch.randint(5000, (200_000,))
        return torch.ones(200_000, 32), index.sort().values if is_sorted else index

    def run(src, index):
        return [tkernels.scatter(x, index, 0, 5000) for x in src.chunk(slabs, 1)]

    monkeypatch.setattr(atomics, "_PROGRAMS", 256)
    found = atomics.bytes_at_once(dataclasses.replace(workload(run), inputs=inputs))
    whole = 5000 * 32 * 4
    assert 0 < found <= whole * share if is_sorted else found == whole * share


def test_assignment_that_skips_no_tile_is_beyond_its_limit():
    ordered, shuffled = (DECLARED[f"assign_boxes/retinanet{x}:float32"] for x in ("", "-shuffled"))
    figures = Recording(dataclasses.replace(ordered, inputs=shuffled.inputs)).figures()
    (fault,) = budgets.beyond_limits(figures.values(), ordered.limits)
    assert fault.startswith("issued is ")
    assert any(
        "issued" in x for x in budgets.beyond_budget(figures, KNOWN[0].workloads[ordered.key])
    )


def test_whatever_depends_on_data_is_counted():
    for each in KNOWN:
        for key, figures in each.workloads.items():
            assert figures.work or figures.bound != "depends on data" or DECLARED[key].is_step, key


def test_a_detector_has_a_quarter_of_the_stock_operators_or_for_rcnn_training_half():
    steps = {key: x for key, x in DECLARED.items() if x.is_step and x.family == "detection"}
    assert len(steps) == 14
    for key, each in steps.items():
        stock = budgets.Rivals.load().workloads[key]["stock"].operators
        assert each.limits["launches"] <= stock / (2 if key.startswith("faster-rcnn/train") else 4)


@pytest.mark.parametrize("each", yolo.STOCK_OPERATORS, ids=lambda each: each.name)
def test_a_yolo_loss_has_its_share_of_the_stock_operators_also_without_backward(each):
    stock = budgets.Rivals.load().workloads[f"{each.name}/loss:float32"]["stock"]
    assert stock.operators == yolo.STOCK_OPERATORS[each]
    pytest.importorskip("ultralytics")
    forward = yolo.loss(each, 64, scenes.counts(8), backward=False)
    ours, stock = Recording(forward).counts, census.of_rivals(forward)["stock"]
    assert ours.launches <= each.share * stock.operators
    assert ours.syncs == 1


@pytest.mark.parametrize(("factor", "fails"), [(0.9, False), (1.04, False), (1.06, True)])
@pytest.mark.parametrize("name", ["registers", "code"])
def test_the_leeway_is_five_percent_for_each_kernel(name, factor, fails):
    budget = KNOWN[0].workloads["assign_boxes/retinanet:float32"]
    least = min(budget.kernels, key=lambda kernel: getattr(kernel, name))
    changed = dataclasses.replace(least, **{name: getattr(least, name) * factor})
    kernels = [changed if kernel is least else kernel for kernel in budget.kernels]
    figures = dataclasses.replace(budget, kernels=kernels)
    assert bool(list(budgets.beyond_budget(figures, budget))) == fails


def test_updating_changes_only_the_chosen_budget_and_no_limit(recorded, tmp_path, monkeypatch):
    shutil.copytree(budgets.FOLDER, tmp_path, dirs_exist_ok=True)
    folder, key = ["--budgets", str(tmp_path)], ADD[-1]
    tighter = {**recorded, key: dataclasses.replace(recorded[key], instructions=1.0)}
    budgets.Budgets(triton_version(), tighter).save(tmp_path)
    assert main([*ADD, *folder]) == 1
    assert main([*ADD, *folder, "--update"]) == 0
    assert main([*ADD, *folder]) == 0
    (updated,) = (each for each in budgets.load_all(tmp_path) if each.triton == triton_version())
    assert updated.workloads | {key: None} == recorded | {key: None}

    strict = dataclasses.replace(DECLARED[key], limits={"instructions": 1})
    monkeypatch.setattr(workloads, "declared", lambda: [strict])
    assert main([*ADD, *folder, "--update"]) == 1


def test_the_census_of_a_rival():
    def rival(x):
        doubled = (x * 2).view(8, 8)
        return doubled[doubled > 0].sum()

    (found,) = census.of_rivals(workload(torch.neg, Contender("torch", rival))).values()
    assert dataclasses.astuple(found) == (4, 1, 256 + 64 + 256)


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_rival_is_counted_on_the_branch_that_it_takes_on_a_gpu(reads_values):
    def rival(x):
        if reads_values:
            x[0].item()
        if x.is_cpu or not x.is_cuda or x.device.type != "cuda":
            return torch.stack([-each for each in x])
        result = torch.zeros(64, device=x.device).sub_(x)
        result[torch.zeros(64, dtype=torch.bool, device=x.device)] = 1
        return result

    (found,) = census.of_rivals(workload(torch.neg, Contender("torch", rival))).values()
    assert (found.operators, found.syncs) == (4, reads_values)


@pytest.mark.parametrize(
    ("name", "operators", "syncs"),
    [
        ("nms/retinanet", 112, 16),
        ("nms/one-image@20000", 7, 1),
        ("assign_boxes/ssd300", 768, 0),
        ("assign_boxes/retinanet-lists", 216, 8),
    ],
)
def test_torchvision_is_published_as_it_runs_on_a_gpu(name, operators, syncs):
    pytest.importorskip("torchvision")
    key = f"{name}:float32"
    for figures in (census.of_rivals(DECLARED[key]), budgets.Rivals.load().workloads[key]):
        found = figures["torchvision"]
        assert (found.operators, found.syncs) == (operators, syncs)


def test_every_rival_that_was_counted_is_still_declared():
    for key, counted in budgets.Rivals.load().workloads.items():
        assert set(counted) <= {rival.name for rival in DECLARED[key].rivals}, "use --recount"


@pytest.mark.parametrize("name", ["graph_attention/uniform", "linear_assignment/batch-300x100"])
def test_the_published_work_of_rivals_is_what_their_kernels_do(name, recorded):
    each = DECLARED[f"{name}:float32"]
    pytest.importorskip(each.rivals[-1].needs)
    (published,) = (x.rival_work[each.key] for x in KNOWN if x.triton == triton_version())
    assert work.of_rivals(each) == published, "use --recount"


def test_the_model_names_the_largest_cost():
    assert model.binding(1, 10**3, 10**3) == "launch"
    assert model.binding(1, 10**9, 10**9) == "memory"
    assert model.binding(1, 10**9, 10**11) == "instructions"
    assert model.binding(1, 10**9, None) == "depends on data"


def flow(listing):
    code = MachineCode(SimpleNamespace(asm={"cubin": b""}))
    lines = (line.strip() for line in listing.strip().splitlines())
    code.sass = "\n".join(x if x.startswith(".L") else f"/*0000*/ {x} ;" for x in lines)
    return Flow(code)


def test_the_main_path_takes_the_wide_stores_and_skips_slow_paths():
    found = flow("""
        @P0 BRA `(.L_x_1)
        @P1 BRA `(.L_x_0)
        FMUL R0, R0, R0
        FMUL R0, R0, R0
        .L_x_0:
        STG.E.128 [R2], R0
        EXIT
        .L_x_1:
        STG.E [R2], R0
        EXIT
    """)
    assert not found.has_loop
    assert found.whole() == (4, 128)


def test_the_main_path_leaves_out_a_costly_extra_write():
    found = flow("""
        @P0 BRA `(.L_x_0)
        FADD R0, R0, R0
        FADD R0, R0, R0
        REDG.E.ADD.F32 [R4], R0
        .L_x_0:
        @P1 BRA `(.L_x_1)
        REDG.E.ADD.F32 [R2], R0
        .L_x_1:
        REDG.E.ADD.F32 [R6], R0
        EXIT
    """)
    assert found.whole() == (5, 64)


def test_one_trip_of_a_loop():
    found = flow("""
        MOV R0, RZ
        .L_x_0:
        FADD R0, R0, R0
        STG.E.128 [R2], R0
        STG.E.128 [R4], R0
        @P0 BRA `(.L_x_0)
        EXIT
    """)
    assert found.has_loop
    assert found.writing_loop() == (4, 256)
