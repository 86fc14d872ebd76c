"""From a script's calls to a report."""

import dataclasses
import math

import pytest
import torch

import tkernels
from autotune.record import recording
from perf import documents, results
from perf.commands import main
from perf.commands import run as run_command
from perf.results import Run
from perf.timing import contest
from perf.workloads import recorded
from tests.perf.samples import BriefBench
from tests.rules.cases import CASES, each, make
from tests.support import boxes
from tkernels.testing.check.verdict import outputs

WITHOUT_RIVAL = {
    *("box_iou/aligned", "box_iou/rotated", "box_iou_loss/quadrilaterals", "box_iou_loss/probiou"),
    *("assign_boxes/bipartite", "assign_boxes/rotated", "assign_task_aligned", "quantized_compare"),
    "assign_task_aligned/rotated",
    *("bipartite_match/ragged", "linear_assignment/ragged", "linear_assignment/limit"),
    *("argmax_match/ragged", "argmax_match/bipartite"),
    *(f"scatter_nd/{reduce}" for reduce in ("sub", "mul", "max", "min")),
}


@each(CASES)
def test_every_call_is_timed_beside_a_rival_that_agrees(case, tmp_path):
    with recording(tmp_path / "shapes.json"):
        outputs(case.run, make(case, 17))
    workloads = [*recorded.workloads(tmp_path / "shapes.json")]
    assert case.operator.rstrip("_") in [x.operator.rstrip("_") for x in workloads]
    for workload in workloads:
        eager = tuple(x for x in workload.rivals if x.name != "torch.compile")
        found = contest.measure(dataclasses.replace(workload, rivals=eager), BriefBench(), 1)
        assert [x for x in found.timings if x.status not in ("ok", "missing")] == []
        assert bool(found.rivals) == (case.name not in WITHOUT_RIVAL)


def test_the_report_adds_up_the_scripts_calls(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_command, "Bench", BriefBench)
    monkeypatch.setattr(results, "MAX_SPREAD", math.inf)  # or a busy machine would change the sum
    shapes, out = tmp_path / "shapes.json", tmp_path / "run.json"
    with recording(shapes):
        for _ in range(3):
            x = torch.rand(40, 4, requires_grad=True)
            tkernels.scatter(x, torch.arange(40) % 5, 0, 5).sum().backward()
        tkernels.linear_assignment(torch.rand(3, 3), limit=0.5)
    options = "--device", "cpu", "--rounds", "3", "--no-compile", "--out", str(out)
    assert main(["run", "--shapes", str(shapes), *options]) == 0
    found = [(x.name, x.calls) for x in documents.load(out, Run).measurements]
    assert found == [("linear_assignment/3x3", 1), ("scatter/add-40x4-40-into-5-backward", 3)]
    (total,) = (x.split() for x in capsys.readouterr().out.splitlines() if x.startswith(" all "))
    assert (total[1], total[-1]) == ("3", "1")


def test_a_file_of_another_kind_is_refused(tmp_path, capsys):
    (tmp_path / "notes").write_text("my notes")
    assert main(["run", "--shapes", str(tmp_path / "notes"), "--list"]) == 2
    assert "notes: not valid JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    "call",
    [
        lambda: tkernels.nms(boxes(30), torch.rand(30).half(), 0.5),
        lambda: tkernels.nms(boxes(30).half(), torch.rand(30).half(), 0.5),
        lambda: tkernels.assign_boxes(boxes(2, 0), boxes(30)),
        lambda: tkernels.box_iou(boxes(31), boxes(50), out_dtype=torch.float16),
        lambda: tkernels.argmax_match(torch.rand(30, 30).bfloat16(), 0.7, 0.3, force="ties"),
        lambda: tkernels.scatter_nd(
            torch.ones(9, 4), torch.ones(50, 1).int(), torch.ones(50, 4), "add"
        ),
    ],
)
def test_rivals_take_awkward_calls(call, tmp_path):
    with recording(tmp_path / "shapes.json"):
        call()
    (workload,) = recorded.workloads(tmp_path / "shapes.json")
    found = contest.measure(workload, BriefBench(), 1, compiled=False)
    assert {x.status for x in found.timings if x.name != "torch.compile"} == {"ok"}
