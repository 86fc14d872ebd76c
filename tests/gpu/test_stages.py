import subprocess
import sys
import tarfile

import pytest

from tests.gpu import stages

PASSES = ["-c", "import sys; open(sys.argv[1], 'w'); print('fine')", "{results}/made"]


def test_a_failure_or_an_overrun_stops_nothing(tmp_path):
    work = {"bad": ["-c", "1 / 0"], "slow": ["-c", "import time; time.sleep(99)"], "good": PASSES}
    assert not stages.run(work, tmp_path, time_limit=3)
    summary = [line.rpartition(" in ")[0] for line in (tmp_path / "summary.txt").open()]
    assert summary == ["bad: failed", "slow: timed out", "good: passed"]
    assert "ZeroDivisionError" in (tmp_path / "bad.log").read_text()
    assert (tmp_path / "made").exists()


def test_chosen_stages_are_packed_into_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "has_gpu", lambda: True)
    monkeypatch.setattr(stages, "STAGES", {"good": PASSES, "bad": ["-c", "1 / 0"]})
    assert stages.main(["good", "--pack", "--results", str(tmp_path / "new")]) == 0
    (archive,) = (tmp_path / "new").iterdir()
    with tarfile.open(archive) as packed:
        assert sorted(packed.getnames()) == [".", "./good.log", "./made", "./summary.txt"]


def test_no_gpu_is_not_a_pass(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stages, "has_gpu", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        stages.main(["--results", str(tmp_path)])
    assert "no torch that sees a GPU" in capsys.readouterr().err


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_wraps_the_check_and_passes_on_its_verdict(tmp_path, tool):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\necho "$PYTORCH_NO_CUDA_MEMORY_CACHING $@"\nexit 9\n')
    stand_in.chmod(0o755)
    command = [sys.executable, *stages.STAGES[tool]]
    options = {"cwd": stages.ROOT, "capture_output": True, "text": True}
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, **options)
    assert done.returncode == 9
    assert done.stdout.startswith(f"1 --tool {tool} --error-exitcode 1 ")
    assert done.stdout.endswith("-m tkernels check --small\n")

    done = subprocess.run(command, env={"PATH": "", "CUDA_HOME": str(tmp_path)}, **options)
    assert done.returncode == 1
    assert "compute-sanitizer is not on PATH" in done.stderr
