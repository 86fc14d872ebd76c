"""Files that the release wrote are still read. Its kernels have moved, so its timings are stale."""

import json
import shutil

import pytest
import triton

import tkernels
from tests.released import calls
from tests.released.interface import DATA, run_module
from tkernels.tuning import TuningWarning

TRITON = ".".join(triton.__version__.split(".")[:2])
ENTRIES = [
    entry
    for entry in json.loads((DATA / "interpreter.json").read_text())["entries"]
    if entry["triton"] == TRITON
]

same_triton = pytest.mark.skipif(not ENTRIES, reason="timings hold only for their own Triton")


@same_triton
def test_the_tuning_cache_opens_and_is_stale(cache):
    shutil.copy(DATA / "interpreter.json", cache)
    with tkernels.testing.interpret(), pytest.warns(TuningWarning, match="retune") as told:
        explanation = tkernels.explain(calls.reach_every_space)
    assert len(told) == 1
    assert not [choice for choice in explanation.choices if choice.source == "cache"]
    stale = {
        x.space.name for x in explanation.choices if "kernel has changed" in str(x.passed_over)
    }
    assert stale == {entry["space"] for entry in ENTRIES}


@same_triton
def test_a_sweep_of_the_shapes_file_times_again_and_keeps_the_log(tmp_path):
    shutil.copy(DATA / "sweep.jsonl", tmp_path)
    chosen = "--shapes", DATA / "shapes.json", "--spaces", "elementwise_flat"
    options = "--interpret", "--jobs", 1, "--results", tmp_path
    assert run_module("autotune", "sweep", *chosen, *options) == 0
    before, after = ((folder / "sweep.jsonl").read_text() for folder in (DATA, tmp_path))
    assert after.startswith(before)
    assert "elementwise.kernels.binary:binary_kernel" in after.removeprefix(before)


@same_triton
def test_the_sweep_log_is_read_and_has_nothing_current_to_report(tmp_path, capsys):
    shutil.copy(DATA / "sweep.jsonl", tmp_path)
    assert run_module("autotune", "report", "--results", tmp_path) == 1
    assert "no finished results for today's kernels" in capsys.readouterr().err


def test_benchmark_results_are_compared(capsys):
    assert run_module("perf", "compare", DATA / "benchmark.json", DATA / "benchmark.json") == 0
    assert "add/transposed@65536:float32" in capsys.readouterr().out


def test_the_shapes_file_gives_workloads(capsys):
    assert run_module("perf", "run", "--shapes", DATA / "shapes.json", "--list") == 0
    assert "nms/" in capsys.readouterr().out


def test_benchmark_results_make_a_dashboard(tmp_path):
    assert run_module("perf", "dashboard", DATA / "benchmark.json", "--out", tmp_path / "page") == 0
    assert "add/transposed@65536:float32" in (tmp_path / "page").read_text(encoding="utf-8")
