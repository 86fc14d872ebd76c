"""`run` and `host`, end to end on the CPU."""

import pytest
import torch

from perf import documents, workloads
from perf.commands import main
from perf.commands import run as run_command
from perf.results import Run
from perf.timing import session
from tests.perf.samples import BriefBench, run, workload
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
    options = {"rounds": 3, "deadline": 0, "compiles": bool}
    assert not list(session.measure_all(run(), [workload()], BriefBench(), out, **options))
    assert documents.load(out, Run).left_out == ["op/case:float32"]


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
    assert main(["host", "add", "--rounds", "3"]) == 0
    printed = capsys.readouterr().out
    for text in ("add/tensors-repeated", "add/tensors-new-shape", "within 4x of torch.add"):
        assert text in printed
    assert "not measured" not in printed
