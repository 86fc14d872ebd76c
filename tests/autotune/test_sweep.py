import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import tkernels
from autotune import cli, log
from autotune.grid import GRIDS
from tests.autotune.benches import FLAT, SimulatedBench, shapes_file, wait_for
from tests.gpu.stages import STAGES
from tests.tuning.simulated import FAVOURITE, NAME, simulated
from tkernels.tuning import catalog, store
from tkernels.tuning.space import spell

HEURISTIC = {"COLS": 1024, "num_warps": 4}
CANDIDATES = catalog.spaces()["elementwise_flat"].candidates()


def configs(outcomes):
    return sorted(spell(outcome.config) for outcome in outcomes)


def test_from_a_sweep_to_a_call_that_uses_its_table(autotune):
    bench = SimulatedBench()
    assert autotune("sweep", *FLAT, bench=bench) == 0
    assert "[1/1, " in autotune.out
    assert f"on {NAME}: {spell(FAVOURITE)}, 5.0 us, 2.00x as fast as the heuristic" in autotune.out
    assert configs(autotune.outcomes(log.SCREEN)) == sorted(map(spell, CANDIDATES))

    assert autotune("verify", *FLAT, bench=bench) == 1
    rows = [line.split()[:8] for line in autotune.out.splitlines()[-4:]]
    assert [" ".join(row) for row in rows] == [
        "heuristic swept 1.10x 0 of 1 2.000x 2.000x",
        "heuristic between 1.10x 0 of 1 2.000x 2.000x",
        "table swept 1.02x 1 of 1 1.000x 1.000x",
        "table between 1.02x 1 of 1 1.000x 1.000x",
    ]
    assert autotune("verify", *FLAT, "--shipped", bench=bench) == 1
    assert "table      between     1.02x     0 of 2" in autotune.out

    assert autotune("export") == 0
    with simulated() as gpu:
        tkernels.add(torch.ones(1000), 1)
    assert gpu.ran == [FAVOURITE]


def slightly_favouring(config):
    return 9.5 if config == FAVOURITE else 10.0


def test_a_verification_passes_when_both_targets_are_met(autotune):
    bench = SimulatedBench(slightly_favouring)
    assert [autotune(command, *FLAT, bench=bench) for command in ("sweep", "verify")] == [0, 0]
    assert "1.053x" in autotune.out


def test_the_gpu_stages_follow_on_from_each_other_and_need_no_extra(tmp_path, monkeypatch, capsys):
    for package in ("ray", "matplotlib"):
        monkeypatch.setitem(sys.modules, package, None)
    stages = [each[2:] for each in STAGES.values() if each[1] == "autotune"]
    assert [each[0] for each in stages] == ["sweep", "report", "verify"]
    for stage in stages:
        arguments = [each.replace("{results}", str(tmp_path)) for each in stage]
        fewer = [] if stage[0] == "report" else [*FLAT, "--jobs", "0"]
        assert cli.main([*arguments, *fewer], SimulatedBench(slightly_favouring)) == 0
    assert "No plot: matplotlib is not installed" in capsys.readouterr().out


def test_candidates_that_do_not_load_crash_or_hang_are_passed_over_for_good(autotune):
    broken = [spell(config) for config in CANDIDATES[:3]]
    bench = SimulatedBench(
        faults=dict(zip(broken, ["does not load", "crashes", "hangs"], strict=True))
    )
    assert autotune("sweep", *FLAT, "--timeout", 10, bench=bench) == 0
    failures = [each.failure for each in autotune.outcomes(log.SCREEN) if each.failure]
    assert failures == [
        "RuntimeError: out of resources",
        "crashed with exit code -9",
        "hung: no answer in 10 s",
    ]
    assert f"{broken[1]} failed: crashed" in autotune.out
    assert f"{spell(FAVOURITE)}, 5.0 us" in autotune.out
    assert autotune("sweep", *FLAT, bench=bench) == 0
    assert "done earlier" in autotune.out


def test_a_wrong_result_never_wins_and_fails_the_sweep(autotune):
    assert autotune("sweep", *FLAT, bench=SimulatedBench(faults={spell(FAVOURITE): "wrong"})) == 1
    assert "Candidates with a wrong result: 1" in autotune.out
    assert spell(FAVOURITE) not in configs(autotune.outcomes(log.RACE))
    autotune("export")
    assert [entry.config for entry in store.shipped(NAME)] == [HEURISTIC]


def test_a_case_whose_heuristic_fails_is_tried_again_next_time(autotune, tmp_path):
    shapes = shapes_file(tmp_path / "shapes.json", 64)
    bench = SimulatedBench(faults={spell(HEURISTIC): "runs out of memory"})
    assert autotune("sweep", "--shapes", shapes, bench=bench) == 1
    assert "FAILED: the heuristic failed: OutOfMemoryError" in autotune.out
    assert autotune("sweep", "--shapes", shapes, bench=SimulatedBench()) == 0
    assert len(autotune.records(log.RACE)) == 1


def test_sizes_that_no_call_has_fail_alone(autotune, tmp_path):
    shapes = shapes_file(tmp_path / "shapes.json", 7, 12, space="elementwise_gathered")
    assert autotune("sweep", "--shapes", shapes, bench=SimulatedBench()) == 1
    assert "elements=7 on Simulated GPU: FAILED: ValueError: no call reaches" in autotune.out
    assert "1 of 2 cases are done, 1 failed" in autotune.out


def test_the_budget_stops_a_sweep_and_the_same_command_carries_on(autotune, monkeypatch):
    path = autotune.results / "sweep.jsonl"
    with monkeypatch.context() as patch:  # an hour passes with the fourth result
        patch.setattr(time, "time", lambda: 3600 * (len(log.read(path)) >= 4))
        assert autotune("sweep", *FLAT, "--budget", 3000, bench=SimulatedBench()) == 0
    assert "The time budget is spent" in autotune.out
    assert len(log.read(path)) == 4
    assert autotune("sweep", *FLAT, bench=SimulatedBench()) == 0
    assert configs(autotune.outcomes(log.SCREEN)) == sorted(map(spell, CANDIDATES))
    assert len(autotune.records(log.RACE)) == 1


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


_KILLED = """
import functools, pathlib, sys
from autotune import cli
from tests.autotune.benches import SimulatedBench, hang_and_tell
fault = functools.partial(hang_and_tell, pathlib.Path(sys.argv[2]))
cli.main(sys.argv[3:], SimulatedBench(faults={sys.argv[1]: fault}))
"""


@pytest.mark.thorough
def test_a_killed_sweep_frees_the_device_and_resumes(autotune, tmp_path):
    told = tmp_path / "worker"
    command = ["sweep", *FLAT, "--jobs", "0", "--timeout", "400", "--results", autotune.results]
    with subprocess.Popen(
        [sys.executable, "-c", _KILLED, spell(CANDIDATES[5]), told, *command],
        cwd=Path(__file__).parents[2],
    ) as process:
        try:
            wait_for(lambda: told.exists() or process.poll() is not None)
            assert autotune("sweep", *FLAT, bench=SimulatedBench()) == 1
            assert "Another process is writing it" in autotune.err
        finally:
            process.send_signal(signal.SIGKILL)
    wait_for(lambda: not is_running(told.read_text()))
    assert configs(autotune.outcomes(log.SCREEN)) == sorted(map(spell, CANDIDATES[:5]))
    with (autotune.results / "sweep.jsonl").open("a") as file:
        file.write('{"format": 1, "subj')
    assert autotune("sweep", *FLAT, bench=SimulatedBench()) == 0
    assert configs(autotune.outcomes(log.SCREEN)) == sorted(map(spell, CANDIDATES))


def test_results_of_another_gpu_or_an_older_kernel_are_not_resumed(autotune):
    autotune("sweep", *FLAT, bench=SimulatedBench())
    autotune("sweep", *FLAT, bench=SimulatedBench(name="Other GPU"))
    path, digest = (
        autotune.results / "sweep.jsonl",
        autotune.records(log.RACE)[0].subject.kernel_hash,
    )
    path.write_text(path.read_text().replace(digest, "0" * 16))
    assert autotune("export") == 1
    assert "no finished results for today's kernels" in autotune.err
    autotune("sweep", *FLAT, bench=SimulatedBench())
    assert [each.subject.gpu for each in autotune.records(log.RACE)] == [NAME, "Other GPU", NAME]


def test_without_a_gpu_the_interpreter_is_timed_labelled_and_not_exported(autotune, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert autotune("sweep", "--require-gpu") == 1
    assert autotune.err == "autotune sweep: there is no GPU to time\n"
    assert autotune("sweep", *FLAT) == 0
    assert "Timing the interpreter, not a GPU" in autotune.out
    assert autotune("report") == 0
    assert "not a GPU: these times say nothing about one" in autotune.out
    for options in ([], ["--cache"]):
        assert autotune("export", *options) == 1
        assert "never exported" in autotune.err
    assert not store.TABLES.exists()
    assert not store.cache_folder().exists()


@pytest.mark.thorough
def test_every_candidate_of_every_space_gives_the_heuristics_result(autotune, monkeypatch):
    for name in [name for name in GRIDS if name.endswith((":sparse", ":hot"))]:
        monkeypatch.delitem(GRIDS, name)  # the same kernels and candidates under another key
    assert autotune("sweep", "--timeout", 400, bench=SimulatedBench()) == 0
    assert [each for each in autotune.outcomes(log.SCREEN) if each.failure] == []
    assert {record.subject.case.space for record in autotune.records(log.RACE)} == set(GRIDS)


@pytest.mark.cuda
def test_on_a_gpu(autotune, tmp_path):
    shapes = shapes_file(tmp_path / "shapes.json", 2**12, 2**24)
    assert autotune("sweep", "--shapes", shapes, "--timeout", 120, jobs=2) == 0
    assert autotune("export") == 0
    x = torch.ones(2**24, device="cuda")
    assert tkernels.explain(tkernels.add, x, x).choices[0].source == "table"
