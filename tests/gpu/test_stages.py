"""`make gpu` on made-up stages: deadlines, budgets, carrying on, signals and what is left."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time

import pytest

from perf.timing import commit
from tools.gpu import cli, folder, runner, stages
from tools.gpu.stages import Stage

NOTE = "import pathlib, sys, time; here = pathlib.Path(sys.argv[1]); print('ran');"
HANG = "time.sleep(9999)"


def stage(name, code="", budget=999, **rest):
    return Stage(name, ["-c", f"{NOTE}\n{code}", "{results}"], budget, **rest)


class Machine:
    """`machine(*arguments)` is the exit status of a call, with a new results folder each time."""

    def __init__(self, root, monkeypatch):
        self.root, self.work, self.calls = root, root / "work", 0
        self.gpu, self.code, self._monkeypatch = "Made-up GPU", "0" * 12, monkeypatch
        monkeypatch.setattr(cli, "describe_machine", lambda rehearse: self.gpu)
        monkeypatch.setattr(commit, "fingerprint", lambda: self.code)
        monkeypatch.setattr(commit, "current", lambda: "abc1234")
        monkeypatch.setattr(runner, "SHORTEST_TURN", 0.3)

    def plan(self, *planned):
        for module in (cli, runner):
            self._monkeypatch.setattr(module, "STAGES", {each.name: each for each in planned})

    def __call__(self, *arguments):
        self.calls += 1
        self.results = self.root / f"results-{self.calls}"
        self.archive = self.results / folder.ARCHIVE
        return cli.main([*map(str, ["--work", self.work, "--results", self.results, *arguments])])

    def read(self, name):
        return read(self.archive, name)

    @property
    def outcomes(self):
        lines = self.read("summary.txt").splitlines()[1:]
        return [line.partition(" in ")[0] for line in lines if not line.startswith(" ")]


def read(archive, name):
    with tarfile.open(archive) as packed:
        return packed.extractfile(f"./{name}").read().decode()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_the_short_plan_fits_in_two_calls_and_twenty_minutes():
    short = {name: each.budget for name, each in stages.STAGES.items() if each.budget}
    assert sum(short.values()) <= 2 * stages.CALL_SECONDS < 20 * 60
    assert list(short)[:5] == ["check", "bench-training", "bench-detection", "bench-steps", "suite"]
    assert sum(name.startswith("bench") for name in short) + 2 <= 8  # files left in the results


def test_a_failure_stops_nothing(machine):
    machine.plan(stage("bad", "1 / 0"), stage("good"), stage("extra", budget=0))
    assert machine() == 1
    assert machine.outcomes == ["bad: failed", "good: passed"]
    assert "ZeroDivisionError" in machine.read("bad.log")
    assert machine.read("summary.txt").startswith("Commit abc1234 on Made-up GPU\n")
    assert machine("--full") == 1
    assert machine.outcomes == ["bad: failed", "good: passed", "extra: passed"]


@pytest.mark.parametrize(
    ("arguments", "loose"),
    [
        ([], {"summary.txt", "bench.json"}),
        (["good"], {"summary.txt", "bench.json", "good.log", "progress.json"}),
        (["good", "--pack"], set()),
    ],
)
def test_what_is_left_beside_the_archive(machine, arguments, loose):
    machine.plan(stage("good", "(here / 'bench.json').touch()"))
    assert machine(*arguments) == 0
    assert {path.name for path in machine.results.iterdir()} == {folder.ARCHIVE, *loose}
    assert machine.read("good.log") == "ran\n"


def test_a_stage_over_its_budget_makes_way_and_then_gets_what_is_left(machine):
    waits = "while not (here / 'made').exists(): time.sleep(0.05)"
    machine.plan(stage("slow", waits, budget=1), stage("quick", "(here / 'made').touch()"))
    assert machine() == 0


def test_the_budget_is_for_all_calls_together(machine, capsys):
    machine.plan(stage("slow", HANG, budget=1))
    assert machine() == 3
    assert "slow: running" in capsys.readouterr().out
    assert machine() == 3
    printed = capsys.readouterr().out
    assert "slow: running" not in printed
    assert 'The short plan is over. To finish it: make gpu ARGS="slow"' in printed


def test_nothing_starts_after_the_calls_deadline(machine, capsys):
    machine.plan(stage("slow", HANG), stage("next"))
    assert machine("--minutes", 0.03) == 3
    assert machine.outcomes[1] == "next: not started"
    assert "The same command carries on" in capsys.readouterr().out


def test_a_command_that_hangs_does_not_fill_every_call(machine, monkeypatch):
    monkeypatch.setattr(runner, "COMMAND_LIMIT", 0.5)
    machine.plan(stage("slow", HANG))
    assert machine("--full") == 1
    assert machine.outcomes == ["slow: timed out"]


@pytest.mark.parametrize("is_fresh", [False, True], ids=["same machine", "fresh machine"])
@pytest.mark.parametrize("change", [None, "code", "gpu"])
def test_progress_counts_for_the_same_code_and_gpu(machine, capsys, is_fresh, change):
    machine.plan(stage("first", "(here / 'made').touch()"), stage("second"))
    assert machine("first") == 0
    if is_fresh:
        shutil.rmtree(machine.work)
    if change:
        setattr(machine, change, "other")
    assert machine("second", *(["--resume", machine.archive] if is_fresh else [])) == 0
    assert ("first: passed" in machine.outcomes) == (change is None)
    assert (machine.results / "made").exists() == (change is None)
    assert ("Not carrying on" in capsys.readouterr().out) == (change is not None)
    assert machine() == 0
    assert machine.read("first.log") == machine.read("second.log") == "ran\n"


def test_an_older_archive_does_not_undo_progress(machine):
    machine.plan(stage("first"), stage("second"), stage("third"))
    machine("first")
    older = machine.archive
    machine("second")
    assert machine("third", "--resume", older) == 0
    assert "second: passed" in machine.outcomes


def test_again_repeats_a_stage_and_those_that_read_it(machine):
    machine.plan(stage("sweep"), stage("report", reads="sweep"), stage("other"))
    assert machine() == 0
    assert machine("sweep", "--again") == 0
    assert machine.outcomes == ["sweep: passed", "other: passed"]


def test_a_sweep_in_the_results_folder_is_carried_on(machine, tmp_path):
    log = tmp_path / "mine/autotune/sweep.jsonl"
    log.parent.mkdir(parents=True)
    log.write_text("earlier\n")
    os.utime(log, (0, 0))
    machine.plan(stage("tuning", "print('later', file=open(here / 'autotune/sweep.jsonl', 'a'))"))
    assert machine("tuning", "--results", tmp_path / "mine") == 0
    assert log.read_text() == "earlier\nlater\n"


def test_bad_input_is_refused_and_nothing_is_deleted(machine, tmp_path, capsys):
    def refusal(*arguments):
        with pytest.raises(SystemExit, match="2"):
            machine(*arguments)
        return capsys.readouterr().err

    machine.plan(stage("good"))
    notes = tmp_path / "mine/notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    with tarfile.open(tmp_path / "other.tar", "w") as packed:
        packed.add(notes, "../notes.txt")
    assert "no such stage: goood" in refusal("goood")
    assert "--full runs every stage" in refusal("good", "--full")
    assert "--minutes must allow" in refusal("--minutes", 0.001)
    assert "holds other files" in refusal("--work", notes.parent)
    assert "cannot go inside" in refusal("--results", machine.work / "results")
    assert "notes.txt is not an archive of results" in refusal("--resume", notes)
    assert "it holds ../notes.txt" in refusal("--resume", tmp_path / "other.tar")
    assert "No such file" in refusal("--resume", tmp_path / "missing.tar.gz")
    with folder.locked(machine.work):
        assert "another call is working" in refusal()
    assert notes.read_text() == "mine"


def test_no_gpu_is_not_a_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["--results", str(tmp_path / "results"), "--work", str(tmp_path / "work")])
    assert "no torch that sees a GPU" in capsys.readouterr().err


# A test takes the lock and leaves a process that shares it. It is free once both have died.
TESTS = """
import fcntl, pathlib, subprocess, time
here = pathlib.Path(__file__).parent

def note(name):
    print(name, file=open(here / "ran", "a"), flush=True)

def test_passes():
    note("passes")

def test_fails():
    note("fails")
    assert 6 * 7 == 43

def test_hangs_once():
    note("hangs")
    if not (here / "lock").exists():
        lock = open(here / "lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.Popen(["sleep", "9999"], stdout=lock)
        time.sleep(9999)
"""

PROGRAM = """
import sys
from tools.gpu import cli, runner, stages
cli.describe_machine = lambda rehearse: "Made-up GPU"
cli.commit.fingerprint = lambda root=None: "0" * 12
runner.SAVE_EVERY = 0.2
stages.STAGES["suite"] = stages.pytest_stage("suite", 999, 1, 999, "-c", sys.argv[2], sys.argv[1])
sys.exit(cli.main(sys.argv[3:]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda x: x.name)
def test_a_stopped_call_leaves_its_failures_and_no_process(tmp_path, number):
    tests, settings = tmp_path / "test_some.py", tmp_path / "pytest.ini"
    tests.write_text(TESTS)
    settings.touch()

    def start(name, *arguments):
        folders = ["--work", tmp_path / f"{name}-work", "--results", tmp_path / name]
        command = [sys.executable, "-c", PROGRAM, tests, settings, "suite", *folders, *arguments]
        return subprocess.Popen(command, cwd=commit.ROOT)

    def is_hanging():
        with contextlib.suppress(FileNotFoundError):
            return "stopped during test_some.py::test_hangs" in read(archive, "summary.txt")

    archive, call = tmp_path / "first" / folder.ARCHIVE, start("first")
    try:
        while not (is_hanging() and (tmp_path / "lock").exists()):
            assert call.poll() is None
            time.sleep(0.1)
    finally:
        call.send_signal(number)
    assert call.wait() == (-number if number == signal.SIGKILL else 128 + number)
    with (tmp_path / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # an orphan would make this test time out
    assert "FAILED test_some.py::test_fails: assert (6 * 7) == 43" in read(archive, "summary.txt")
    assert "in test_fails\n    assert 6 * 7 == 43" in read(archive, "suite.log")

    assert start("second", "--resume", archive).wait() == 1
    assert (tmp_path / "ran").read_text().split() == ["passes", "fails", "hangs", "hangs"]
    assert "2 passed, 1 failed, 0 skipped, 0 left" in (tmp_path / "second/summary.txt").read_text()


@pytest.mark.parametrize(
    ("source", "detail"), [("", "no tests ran"), ("import not_installed", "'not_installed'")]
)
def test_an_empty_selection_or_a_missing_package_fails(machine, tmp_path, source, detail):
    (tmp_path / "test_some.py").write_text(source)
    (tmp_path / "pytest.ini").touch()
    selection = "-c", f"{tmp_path}/pytest.ini", f"{tmp_path}/test_some.py"
    machine.plan(stages.pytest_stage("suite", 999, 1, 999, *selection))
    assert machine() == 1
    assert machine.outcomes == ["suite: failed"]
    assert detail in machine.read("suite.log")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_wraps_the_check_and_passes_on_its_verdict(tmp_path, tool):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $@"\nexit 9\n')
    stand_in.chmod(0o755)
    command = [sys.executable, *stages.STAGES[tool].arguments]
    options = {"cwd": commit.ROOT, "capture_output": True, "text": True}
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, **options)
    assert done.returncode == 9
    assert done.stdout.startswith(f"1 --tool {tool} --error-exitcode 1 ")
    assert done.stdout.endswith("-m tkernels check --small --jobs 1\n")

    done = subprocess.run(command, env={"PATH": "", "CUDA_HOME": str(tmp_path)}, **options)
    assert done.returncode == 1
    assert "compute-sanitizer is not on PATH" in done.stderr
