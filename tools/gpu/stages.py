"""What is run, most valuable first."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

CALL_SECONDS = 570
"""With the stop and the archive, a call ends within 10 minutes. The budgets add up to two calls."""


@dataclass(frozen=True)
class Stage:
    """One command.

    Args:
        arguments: For Python. {results} is the folder for its files.
        budget: Its seconds in the short plan: an allowance, not a timing. 0 leaves it out.
        kind: How it carries on after a stop. A plain command starts again.
        rehearsal: Further arguments that make it small, and let it run without a GPU.
        reads: The stage whose files it reads. When that one runs again, so does this.
    """

    name: str
    arguments: Sequence[str]
    budget: float = 0
    kind: Literal["command", "tests", "benchmark", "tuning"] = "command"
    rehearsal: Sequence[str] = ()
    reads: str | None = None


def pytest_stage(name: str, budget: float, workers: int, timeout: int, *selection: str) -> Stage:
    arguments = [
        *("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"),
        *("-p", "tools.gpu.plugin", f"--journal={{results}}/{name}.jsonl"),
        # Even one worker is run through xdist, which replaces it after a fault.
        *("-n", str(workers), "--dist", "worksteal", "--max-worker-restart", "1000"),
        # A signal does not interrupt a wait for a hung kernel. A thread ends the worker.
        *("--timeout", str(timeout), "--timeout-method", "thread"),
        *("-o", f"faulthandler_timeout={0.9 * timeout:g}"),
        *("--continue-on-collection-errors", *selection),
    ]
    return Stage(name, arguments, budget, "tests", ["-p", "tools.gpu.rehearsal", "-n", "0"])


def _benchmark(name: str, budget: float, selection: str, rehearsal: str = "") -> Stage:
    files = ["--out", f"{{results}}/{name}.json", "--csv", f"{{results}}/{name}.csv"]
    arguments = ["-m", "perf", "run", *selection.split(), *files, "--resume", "--timeout", "120"]
    small = ["--device", "cpu", "--smallest", "1", "--rounds", "3", "--no-compile"]
    return Stage(name, arguments, budget, "benchmark", [*small, *rehearsal.split()])


def _tuning(name: str, command: str, reads: str | None = None) -> Stage:
    """A stage of `autotune`.

    Its `--budget` is never reached, so it ends only when all its cases are done.
    """
    arguments = ["-m", "autotune", command, *_TUNING_LOGS, "--budget", "86400"]
    return Stage(name, arguments, 0, "tuning", _SMALL_SWEEP, reads)


_WORKERS = min(os.cpu_count() or 1, 16)
_SUITE = ("-m", "cuda and not sweep and not stress", "--ignore", "tests/rules")
_TUNING_LOGS = ("--results", "{results}/autotune")
_SMALL_SWEEP = ("--interpret", "--spaces", "elementwise_flat", "--dtypes", "float32")

_IN_ORDER = (
    Stage("check", ["-m", "tkernels", "check"], 120, rehearsal=["box_iou"]),
    _benchmark("bench-training", 90, "-f training --rounds 12"),
    _benchmark("bench-detection", 140, "--targets -f boxes matching"),
    # The smallest step is DETR's, which needs transformers, which is optional.
    _benchmark("bench-steps", 80, "--targets -f detection yolo", rehearsal="-w ssdlite/training"),
    pytest_stage("suite", 240, _WORKERS, 180, *_SUITE),
    _benchmark("bench-sums", 80, "--targets -w scatter segment_csr"),
    _benchmark("bench-scatter", 60, "--targets -w scatter_*"),
    # On a CPU, PyG needs minutes and gigabytes for any graph that has a target.
    _benchmark("bench-graphs", 90, "--targets -f graphs", rehearsal="--no-targets"),
    pytest_stage("stress", 120, 1, 90, "-m", "stress", "tests/gpu"),
    Stage("demo", ["-m", "tkernels", "demo", "--images", "64"], 30, rehearsal=["--images", "1"]),
    pytest_stage("rules", 90, _WORKERS, 420, "-m", "cuda", "tests/rules"),
    _benchmark("bench", 0, "--quick"),
    pytest_stage("sweeps", 0, _WORKERS, 420, "-m", "cuda and sweep"),
    _benchmark("bench-floats", 0, "--targets -f elementwise -d *float*"),
    _benchmark("bench-integers", 0, "--targets -f elementwise -d *int* bool"),
    Stage("memcheck", ["-m", "tools.gpu.sanitize", "memcheck"], rehearsal=["add"]),
    Stage("racecheck", ["-m", "tools.gpu.sanitize", "racecheck"], rehearsal=["add"]),
    _tuning("tuning", "sweep"),
    Stage("tuning-report", ["-m", "autotune", "report", *_TUNING_LOGS], reads="tuning"),
    _tuning("tuning-verify", "verify", reads="tuning"),
)
STAGES = {stage.name: stage for stage in _IN_ORDER}
