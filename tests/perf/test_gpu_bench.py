"""The GPU's branch of the benchmarks, with only `torch.cuda` and the device swapped."""

import csv
import operator

import pytest
import torch

from perf import documents, workloads
from perf.commands import main
from perf.commands import run as run_command
from perf.results import Run
from perf.timing import contest
from perf.timing.benches import GpuBench
from perf.workload import Contender
from tests.gpu.stages import STAGES
from tests.perf.samples import workload
from tests.perf.simulated_gpu import SimulatedBench


@pytest.fixture
def bench():
    return SimulatedBench()


def costing(bench, seconds, also=lambda x: None):
    def run(x):
        also(x)
        bench.cuda.work(seconds)
        return -x

    return run


def test_device_time_is_that_of_one_call_in_a_graph(bench):
    rival = Contender("torch", costing(bench, 6e-4))
    found = contest.measure(workload(costing(bench, 2e-4), rival), bench, rounds=3)
    assert [each.timer for each in found.timings] == ["graph", "graph"]
    assert found.ours.device == pytest.approx([2e-4] * 3)
    assert found.speedup(found.best_rival) == pytest.approx(3)
    assert len(found.ours.host) == len(found.ours.wall) == 3


def test_each_call_in_a_graph_has_inputs_of_its_own(bench):
    captured = []

    def note(x):
        if bench.cuda.capturing is not None:
            captured.append(x.data_ptr())

    contest.measure(workload(costing(bench, 1e-5, note)), bench, rounds=3)
    assert len(set(captured)) == len(captured) == bench.burst_calls


def test_the_cache_is_cleared_before_each_sample(bench):
    timer = bench.device_timer(torch.neg, (torch.ones(4),), 1e-5, 32, graph=True)
    bench._clock._filler.fill_(1)
    timer.sample()
    assert not bench._clock._filler.any()


def test_a_rival_that_waits_is_never_captured_and_is_met_in_wall_time(bench):
    rival = Contender("torch", costing(bench, 6e-4, lambda x: bench.cuda.synchronize()))
    found = contest.measure(workload(costing(bench, 2e-4), rival), bench, rounds=3)
    ours, theirs = found.timings
    assert (theirs.timer, bench.cuda.sync_mode) == ("events", "default")
    assert theirs.device == pytest.approx([6e-4] * 3)
    assert found.ratios(theirs) == [*map(operator.truediv, theirs.wall, ours.wall)]


def test_a_failed_capture_falls_back_to_events(bench):
    def refuse(x):
        if bench.cuda.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")

    found = contest.measure(workload(costing(bench, 2e-4, refuse)), bench, rounds=3)
    assert (found.ours.timer, bench.cuda.current_stream) == ("events", None)
    assert found.ours.device == pytest.approx([2e-4] * 3)


def test_a_workload_can_forbid_graphs(bench):
    found = contest.measure(workload(capturable=False), bench, rounds=3)
    assert {each.timer for each in found.timings} == {"events"}


def test_peak_memory_leaves_out_what_was_held_before(bench):
    bench.cuda.allocated, bench.cuda.peak = 100, 9000

    def call():
        bench.cuda.peak = max(bench.cuda.peak, 130)

    assert bench.peak_bytes(call) == 30


def test_the_whole_command(bench, monkeypatch, tmp_path, capsys):
    pytest.importorskip("torchvision")
    monkeypatch.setattr(run_command, "open_bench", lambda device: bench)
    out, table = tmp_path / "gpu.json", tmp_path / "gpu.csv"
    chosen = ["-w", "box_iou_loss/*@2000:*", "scatter/gcn-edges@200:*", "--no-compile"]
    files = ["--out", str(out), "--csv", str(table)]
    assert main(["run", "--quick", *chosen, "--rounds", "3", *files]) == 0
    run = documents.load(out, Run)
    assert (run.environment.gpu, set(run.ceilings)) == ("Simulated GPU", {"copy", "fill"})
    assert [each.ours.timer for each in run.measurements] == ["graph", "graph"]
    rows = list(csv.DictReader(table.open(encoding="utf-8-sig")))
    assert all(float(row["device_seconds"]) for row in rows if row["status"] == "ok")
    assert "8x torchvision, wall time" in capsys.readouterr().out


def test_the_stages_of_make_gpu_reach_every_target(capsys):
    for arguments in STAGES.values():
        if arguments[:2] == ["-m", "perf"]:
            assert main([*arguments[2:], "--list"]) == 0
    listed = set(capsys.readouterr().out.split())
    assert listed >= {each.key for each in workloads.declared() if each.goal}


@pytest.mark.cuda
def test_on_a_real_gpu():
    bench = GpuBench(torch.device("cuda", torch.cuda.current_device()))
    waits = Contender("waits", lambda x: -x if x.sum() > 0 else x)
    found = contest.measure(workload(torch.neg, waits), bench, rounds=3)
    assert [(each.status, each.timer) for each in found.timings] == [
        ("ok", "graph"),
        ("ok", "events"),
    ]
    assert found.ours.peak_bytes >= 256
