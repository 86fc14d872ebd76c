import json
import sys

import pytest
import torch

import tkernels
from autotune import calls, cli, shapes
from autotune.record import recording
from tests.autotune.benches import SimulatedBench, shapes_file
from tests.support import assert_equal, meta
from tests.tuning.simulated import FAVOURITE, simulated
from tkernels.tuning import catalog

SCRIPT = """
import sys, torch, tkernels
for n in sys.argv[1:]:
    assert tkernels.add(torch.ones(int(n)), 1).sum() == 2 * int(n)
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda *arguments: cli.main(["record", "train.py", *arguments])


def elements(folder):
    return [case.sizes["elements"] for case in shapes.read(folder / "shapes.json").cases]


def test_from_a_users_script_to_their_cache(record, autotune, tmp_path):
    assert record("1000", "1001", "0") == 0
    assert elements(tmp_path) == [1000]
    assert autotune("sweep", "--shapes", "shapes.json", bench=SimulatedBench()) == 0
    assert autotune("export", "--cache") == 0
    with simulated():
        (choice,) = tkernels.explain(tkernels.add, torch.ones(1001), 1).choices
    assert (choice.source, choice.config) == ("cache", FAVOURITE)


def test_runs_add_up_even_if_the_script_fails(record, tmp_path):
    record("8")
    with pytest.raises(ValueError, match="invalid literal"):
        record("100", "7", "--oops")
    assert elements(tmp_path) == [8, 100]


def test_a_case_is_saved_at_once_beside_those_of_other_processes(tmp_path):
    with recording(tmp_path / "shapes.json"):
        shapes_file(tmp_path / "shapes.json", 500)
        assert_equal(tkernels.add(torch.ones(2), 1), torch.full([2], 2.0))
        assert elements(tmp_path) == [500, 2]


def test_fields_of_a_later_release_survive_more_runs(record, tmp_path):
    record("8")
    document = json.loads((tmp_path / "shapes.json").read_text()) | {"model": "mine"}
    document["cases"][0]["note"] = document["calls"][0]["note"] = "kept"
    (tmp_path / "shapes.json").write_text(json.dumps(document))
    record("7")
    document = json.loads((tmp_path / "shapes.json").read_text())
    (case,), (call,) = document["cases"], document["calls"]
    assert (document["model"], case["note"], call["note"]) == ("mine", "kept", "kept")
    assert call["count"] == 2


def test_the_interpreter_sweeps_real_shapes_at_a_tiny_size(autotune, tmp_path):
    path = shapes_file(tmp_path / "shapes.json", 2708 * 1433, 10**8)
    assert autotune("sweep", "--shapes", path, "--interpret") == 0
    assert [each.subject.case.sizes for each in autotune.records("race")] == [{"elements": 1024}]


def test_another_kind_of_file_is_refused_before_the_script_runs(record, tmp_path, capsys):
    (tmp_path / "shapes.json").write_text("my notes")
    assert record("--oops") == 1
    assert "shapes.json: not valid JSON" in capsys.readouterr().err
    assert (tmp_path / "shapes.json").read_text() == "my notes"


def awkward_calls(n, dtype):
    x, index = meta(n, 37, dtype=dtype), meta(n, dtype=torch.int64)
    for a, b in ((x, x), (x, x[0]), (x[:, :33], x[0, :33]), (x, meta(37, n, dtype=dtype).T)):
        tkernels.eq(a, b)
    if dtype != torch.bool:
        tkernels.scatter(x, index, dim_size=5)
        tkernels.scatter(x[:, 0], index, dim_size=5, reduce="mul")
        tkernels.gather_scatter(x, index, tkernels.sort_index(index, 5))
    if dtype.is_floating_point:
        many, truths = meta(3, n, 4, dtype=dtype).requires_grad_(), meta(3, 7, 4, dtype=dtype)
        tkernels.box_iou(truths, many, out_dtype=dtype)
        iou = tkernels.box_iou(many, many, aligned=True, out_dtype=dtype)
        torch.autograd.grad(iou, many, iou)
        tkernels.assign_boxes(truths, many, force="bipartite")
        classes = meta(3, 7), meta(n, 2), many, meta(3, n, 5, dtype=dtype)
        tkernels.assign_task_aligned(truths, *classes)
        for slots in (1, n, 2 * n):
            tkernels.scatter_max(x, index, dim_size=slots)
            out = tkernels.scatter_softmax(x.detach().requires_grad_(), index, dim_size=slots)
            out.backward(out)
        tkernels.nms(many, meta(3, n, dtype=dtype), 0.5)
        tkernels.argmax_match(x, force="bipartite")
        tkernels.linear_assignment(x)


def test_whatever_is_recorded_can_be_swept(tmp_path):
    with recording(tmp_path / "shapes.json"), tkernels.testing.record(compile=False):
        for n in (1, 2, 1009):
            for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64):
                awkward_calls(n, dtype)
    recorded = shapes.read(tmp_path / "shapes.json").cases
    assert {calls.sketch(case).case.space for case in recorded} == catalog.spaces().keys()
