"""A simulated CUDA fault, after which every call in that process fails, costs one piece of work."""

import subprocess
import sys

import pytest

from perf import documents
from perf.results import Run
from perf.timing.commit import ROOT
from tools.gpu import journal, stages

TESTS = """
import os, sys, types
import pytest

has_faulted = False

def synchronize():
    if has_faulted:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, rand=lambda *args, **kwargs: None)

@pytest.mark.parametrize("n", range(400))
def test_kernel(n):
    global has_faulted
    synchronize()
    has_faulted = n in (5, 250, 399)
    if n == 100:
        os._exit(9)
    if n != 250:  # this one never waits, and so never hears of its fault
        synchronize()
"""


@pytest.mark.parametrize("workers", [1, 3])
def test_a_fault_costs_one_test(tmp_path, workers):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "pytest.ini").touch()
    selection = "-c", "{results}/pytest.ini", "{results}/test_some.py"
    stage = stages.pytest_stage("suite", 999, workers, 999, *selection)
    arguments = [each.replace("{results}", str(tmp_path)) for each in stage.arguments]
    assert subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode == 1
    found = journal.read(tmp_path / "suite.jsonl")
    failed = {int(test.partition("[")[2][:-1]): why for test, why in found.tests("failed").items()}
    assert (sorted(failed), len(found.tests("passed"))) == ([5, 100, 250, 399], 396)
    assert all("illegal memory access" in failed[n] for n in (5, 250, 399))
    assert "crashed" in failed[100]


def test_a_line_cut_by_a_kill_loses_only_itself(tmp_path):
    path = tmp_path / "suite.jsonl"
    journal.append(path, "passed", ["first"])
    journal.append(path, "passed", ["cut"])
    path.write_text(path.read_text()[:-5])
    journal.append(path, "passed", ["next"])
    assert list(journal.read(path).tests("passed")) == ["first", "next"]


# A worker imports its parent's main module, and so gets the same bench and workloads.
BENCHMARKS = """
import os, sys, torch
from perf import workloads
from perf.commands import main, run
from tests.perf.samples import BriefBench, workload

class Faulting(BriefBench):
    has_faulted = False

    def synchronize(self):
        if self.has_faulted:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

def fault(x):
    Faulting.has_faulted = True
    return -x

calls = [torch.neg, fault, torch.neg, lambda x: os._exit(9), torch.neg]
workloads.declared = lambda: [workload(call, size=n) for n, call in enumerate(calls)]
run.Bench = Faulting
if __name__ == "__main__":
    sys.exit(main(["run", "--device", "cpu", "--rounds", "3", *sys.argv[1:]]))
"""


def benchmark(folder, monkeypatch, *options):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (folder / "benchmarks.py").write_text(BENCHMARKS)
    command = [sys.executable, folder / "benchmarks.py", "--out", folder / "run.json", *options]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    assert (folder / "run.json").exists(), done.stderr
    return done, [each.ours for each in documents.load(folder / "run.json", Run).measurements]


def test_a_fault_or_a_crash_costs_one_workload(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    done, timings = benchmark(tmp_path, monkeypatch, "--isolate")
    assert [each.status for each in timings] == ["ok", "failed", "ok", "failed", "ok"]
    assert "illegal memory access" in timings[1].note
    assert (timings[3].note, done.returncode) == ("crashed with exit code 9", 1)


def test_in_one_process_a_fault_stops_the_run_and_blames_no_other_workload(tmp_path, monkeypatch):
    done, timings = benchmark(tmp_path, monkeypatch, "--no-isolate")
    assert ([each.status for each in timings], done.returncode) == (["ok", "failed"], 2)
    assert "op/case@1:float32 left the device unusable" in done.stderr
