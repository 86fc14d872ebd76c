"""`run` and `host`, end to end on the CPU."""

import csv
import re

import pytest
import torch

from perf import documents, workloads
from perf.commands import main
from perf.commands import run as run_command
from perf.results import OURS, Run
from perf.targets import Goal, Speedup
from perf.timing import contest, environment
from tests.perf.samples import BriefBench, measurement, noisy, run, timing, workload
from tkernels.runtime import mode


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(run_command, "Bench", BriefBench)
    return tmp_path / "run.json"


def on_cpu(out, *arguments):
    return main(
        ["run", "--device", "cpu", "--rounds", "3", "--no-compile", "--out", str(out), *arguments]
    )


def test_a_run_says_what_it_ran_on(out, capsys):
    assert on_cpu(out, "-w", "add/contiguous@1024:*", "--commit", "abc") == 0
    found = documents.load(out, Run)
    at = found.environment
    assert (at.gpu, at.commit, found.left_out) == (None, "abc", [])
    assert at.versions["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert "add/contiguous@1024" in at.command
    printed = capsys.readouterr().out
    assert "CPU path on" in printed
    assert "not measured" in printed  # the workload's target is a GPU's


@pytest.mark.parametrize(("ours", "is_noisy"), [(timing(OURS, 1), False), (noisy(OURS, 1), True)])
def test_a_run_prints_no_speedup_from_noise(out, monkeypatch, capsys, ours, is_noisy):
    """Neither for a training step, nor for a script's calls."""
    found = measurement(ours, timing("stock", 7), family="training")
    monkeypatch.setattr(workloads, "declared", lambda: [workload(calls=5)])
    monkeypatch.setattr(contest, "measure", lambda *_: found)
    assert on_cpu(out, "--csv", str(out.with_suffix(".csv"))) == 0
    printed = capsys.readouterr().out
    assert printed.count("7.00x") == (0 if is_noisy else 3)
    assert ("Too noisy, with a spread above 25%: op/case:float32." in printed) == is_noisy
    assert ("1.00 s (noisy)" in printed) == is_noisy
    rows = csv.DictReader(out.with_suffix(".csv").open(encoding="utf-8-sig"))
    assert [row["too_noisy"] for row in rows] == [str(is_noisy), "False"]


def test_a_run_of_some_of_a_targets_workloads_does_not_meet_it(out, monkeypatch, capsys):
    goal = Goal("Both sizes", (Speedup(1.5, ("torch",)),))
    on_h100 = run(measurement(size=1)).environment
    monkeypatch.setattr(
        workloads, "declared", lambda: [workload(size=n, goal=goal) for n in (1, 2)]
    )
    monkeypatch.setattr(contest, "measure", lambda *_: measurement(size=1))
    monkeypatch.setattr(environment, "describe", lambda *_: on_h100)
    assert on_cpu(out, "-w", "*@1:*") == 0
    assert re.search("not measured +1 met, 1 not measured", capsys.readouterr().out)


@pytest.mark.thorough
def test_other_processes_call_each_workload_first(out, capsys):
    assert on_cpu(out, "-w", "add/contiguous@1024:*", "add/*@65536:*", "--jobs", "2") == 0
    assert "Compiled 3 of 3 workloads in 2 processes" in capsys.readouterr().out
    assert len(documents.load(out, Run).measurements) == 3


def test_a_run_on_a_graph_from_a_file(out, tmp_path):
    (tmp_path / "ring.txt").write_text("1 2\n2 3\n3 1\n1 3\n")
    assert on_cpu(out, "--graph", str(tmp_path / "ring.txt"), "-w", "scatter") == 0
    (found,) = documents.load(out, Run).measurements
    assert (found.name, found.shapes) == ("scatter/file-ring", "4x64, 4")


def test_a_wrong_result_fails_the_run_after_the_others_are_timed(out, monkeypatch, capsys):
    declared = [
        workload(torch.clone, name="op/wrong"),
        workload(name="op/unbuilt", inputs=lambda: torch.empty(-1)),
        workload(),
    ]
    monkeypatch.setattr(workloads, "declared", lambda: declared)
    assert on_cpu(out) == 1
    found = documents.load(out, Run).measurements
    assert [each.ours.status for each in found] == ["wrong", "failed", "ok"]
    assert "failed or was wrong on op/wrong:float32, op/unbuilt" in capsys.readouterr().out


def test_an_interrupted_run_keeps_what_it_has(out, monkeypatch):
    def interrupt(x):
        raise KeyboardInterrupt

    monkeypatch.setattr(workloads, "declared", lambda: [workload(), workload(interrupt, size=2)])
    assert on_cpu(out) == 130
    found = documents.load(out, Run)
    assert (len(found.measurements), found.left_out) == (1, ["op/case@2:float32"])


def test_nothing_starts_after_the_deadline(out):
    assert on_cpu(out, "-w", "add/contiguous@1024:*", "--minutes", "1e-9") == 0
    found = documents.load(out, Run)
    assert (found.measurements, found.left_out) == ([], ["add/contiguous@1024:float32"])


def test_a_resumed_run_times_only_the_rest_and_remembers_failures(out, monkeypatch):
    declared = [workload(torch.clone, size=1), workload(size=2)]
    monkeypatch.setattr(workloads, "declared", lambda: declared)
    assert on_cpu(out, "-w", "*@1:*", "--resume", "--commit", "abc") == 1
    first = documents.load(out, Run)
    declared[0] = workload(size=1)  # it would now be right, if it were timed again
    assert on_cpu(out, "--resume", "--commit", "abc") == 1
    second = documents.load(out, Run)
    assert [each.ours.status for each in second.measurements] == ["wrong", "ok"]
    assert (second.measurements[0], second.ceilings) == (first.measurements[0], first.ceilings)


@pytest.mark.parametrize(
    ("change", "message"),
    [(["--commit", "new"], "it has commit old"), (["--threads", "2"], "it has hardware CPU path")],
)
def test_a_run_is_not_resumed_elsewhere(out, monkeypatch, capsys, request, change, message):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    monkeypatch.setattr(workloads, "declared", lambda: [workload()])
    assert on_cpu(out, "--commit", "old") == 0
    before = out.read_text()
    assert on_cpu(out, "--commit", "old", "--resume", *change) == 2
    assert message in capsys.readouterr().err
    assert out.read_text() == before


def test_resume_needs_a_file(capsys):
    assert main(["run", "--device", "cpu", "--resume"]) == 2
    assert "--resume needs --out" in capsys.readouterr().err


def test_the_smallest_workloads(monkeypatch, capsys):
    sized = [workload(size=n, inputs=lambda n=n: (torch.rand(n),)) for n in (9, 2, 5)]
    monkeypatch.setattr(workloads, "declared", lambda: sized)
    assert main(["run", "--smallest", "2", "--list"]) == 0
    assert capsys.readouterr().out.split() == ["op/case@2:float32", "op/case@5:float32"]


def test_another_file_is_not_overwritten(out, capsys):
    out.write_text('{"annotations": []}')
    assert on_cpu(out, "-w", "add/contiguous@1024:*") == 2
    assert out.read_text() == '{"annotations": []}'
    assert "--out replaces only a results file" in capsys.readouterr().err


def test_the_interpreter_is_never_timed(out, monkeypatch, capsys):
    with mode.use(mode.Mode()):
        assert on_cpu(out) == 2
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert on_cpu(out) == 2
    assert "interpreter time is not throughput" in capsys.readouterr().err
    assert not out.exists()


def test_no_gpu_is_an_error_and_not_a_cpu_run(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["run"]) == 2
    assert "torch sees no GPU; try --device cpu" in capsys.readouterr().err


@pytest.mark.kernel
def test_host_cost(capsys):
    assert main(["host", "add", "--rounds", "3", "--shapes", "500"]) == 0
    printed = capsys.readouterr().out
    for text in ("add/tensors-repeated", "add/tensors-new-shape", "Left behind by 500 new shapes"):
        assert text in printed
    assert "not measured" not in printed
