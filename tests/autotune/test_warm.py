"""What `record` notes of calls, and `tkernels warm`."""

import json
import os
import subprocess
import sys

import pytest
import torch

import tkernels
from autotune import shapes
from autotune.record import recording
from tests.rules.cases import CASES, each, is_typical, make
from tkernels import cli
from tkernels.testing.check.verdict import outputs
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.gpus import stand_in

SCRIPT = """
import torch, tkernels
x = torch.ones(100, 8, requires_grad=True)
tkernels.scatter(x[:, 1:5], torch.zeros(100).long(), 0, 9).sum().backward()
"""


def signatures(plans):
    return {launch.signature for plan in plans for launch in plan.launches}


@each(filter(is_typical, CASES))
def test_the_noted_calls_have_the_kernels_of_the_real_ones(case, tmp_path):
    with recording(tmp_path / "shapes.json"), tkernels.testing.record(compile=False) as launches:
        for n in (13, 16, 300):
            outputs(case.run, make(case, n))
    noted = shapes.calls_in(tmp_path / "shapes.json")
    assert signatures(x.call.plan(stand_in(90)) for x in noted) == signatures(launches.plans)
    assert sum(x.count for x in noted) == len(launches.plans)


def test_counts_add_up_over_runs_and_like_sizes_share_one(tmp_path):
    for _ in range(2):
        with recording(tmp_path / "shapes.json"):
            for n in (101, 103, 105):
                tkernels.mul(torch.ones(n), 1 / n)
    (noted,) = shapes.calls_in(tmp_path / "shapes.json")
    assert (noted.count, noted.call.arguments[0]) == (6, "float32[103]")


def test_the_calls_of_a_loaders_workers_are_counted(tmp_path):
    def collate(batch):
        return tkernels.mul(torch.ones(5), 2)

    options = {"num_workers": 2, "collate_fn": collate, "multiprocessing_context": "fork"}
    with recording(tmp_path / "shapes.json"):
        collate(None), collate(None)
        assert len([*torch.utils.data.DataLoader(range(9), **options)]) == 9
    assert [each.count for each in shapes.calls_in(tmp_path / "shapes.json")] == [11]


def test_layouts_and_odd_numbers_survive():
    args = torch.ones(9, 8)[1:, 1::2].requires_grad_(), None, -float("inf"), None, "add", torch.half
    call = StoredCall.of("arithmetic", args)
    assert call.arguments[0] == "float32[8, 4] strides [8, 2] misaligned grad"
    assert StoredCall.of("arithmetic", call.on_meta()[1]) == call


def test_after_warm_a_script_compiles_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    with recording(tmp_path / "shapes.json"):
        exec(SCRIPT, {})
    assert cli.main(["warm", str(tmp_path / "shapes.json"), "--arch", "90", "--jobs", "1"]) == 0
    assert "2 are in Triton's cache" in capsys.readouterr().out
    before = set(cache.rglob("*.cubin"))
    compiling = f"import tkernels\nwith tkernels.testing.record(): exec({SCRIPT!r})"
    subprocess.run([sys.executable, "-c", compiling], check=True, env=os.environ)
    assert set(cache.rglob("*.cubin")) == before
    assert len(before) == 2


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([], "has no calls"),
        ([("later", [])], "no operator 'later'"),
        ([("sort_index", ["int64[3", "2", "'error'"])], "cannot read the argument"),
        ([("sort_index", ["int64[3, 3]", "2", "'error'"])], "index must have"),
        ([("sort_index", ["print(1)"])], "cannot read the argument"),
        ([("sort_index", [])], "cannot be made"),
    ],
)
def test_refusals(tmp_path, capsys, calls, message):
    listed = [{"call": {"operator": name, "arguments": args}} for name, args in calls]
    (tmp_path / "shapes.json").write_text(json.dumps({"format": 1, "cases": [], "calls": listed}))
    assert cli.main(["warm", str(tmp_path / "shapes.json"), "--arch", "90"]) == 1
    assert message in capsys.readouterr().err
