"""Every real command line of `make gpu`, small and without a GPU."""

import os
import subprocess
import sys

import pytest

from perf import documents, results
from perf.timing.commit import ROOT
from tools.gpu import progress, summary
from tools.gpu.stages import STAGES

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(1800)]

# What the extras install beyond the packages that docs/gpu.md asks for.
OPTIONAL = "build expecttest mypy playwright ray ruff timm transformers"


def test_the_full_programme(tmp_path):
    pytest.importorskip("triton")
    hide = f"import sys; sys.modules.update(dict.fromkeys({OPTIONAL.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\nshift 4\nexec "$@"\n')
    sanitizer.chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHONPATH": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }
    out, arguments = tmp_path / "out", f"--rehearse --full --minutes 29 --work {tmp_path}/work"
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"RESULTS={out}", f"ARGS={arguments}"]
    subprocess.run(command, cwd=ROOT, env=environment)

    found = documents.load(out / progress.FILE, progress.Progress)
    outcomes = {name: found.of(name).outcome for name in STAGES}
    del outcomes["tuning-verify"]  # it judges times, and the interpreter's are noise
    assert "worst case" in (out / "tuning-verify.log").read_text()
    assert outcomes == dict.fromkeys(outcomes, "passed")
    for stage in STAGES.values():
        tally = summary.tally(stage, out)
        if stage.kind == "tests":
            assert "needs a GPU" in tally.skipped.values(), stage.name
        if stage.kind == "benchmark":
            run = documents.load(out / f"{stage.name}.json", results.Run)
            assert (tally.passed, run.environment.commit) == (1, found.commit)
            assert [x for x in run.measurements[0].rivals if x.status == "ok"], stage.name
