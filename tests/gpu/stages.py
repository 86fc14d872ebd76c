"""Everything to run on a machine with a GPU, in stages of under 8 minutes each.

A stage that fails or overruns does not stop the others. Nothing is installed or downloaded.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 470

_PYTEST = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
_PARALLEL = [*_PYTEST, "-n", str(min(os.cpu_count() or 1, 12)), "--dist", "worksteal"]
_TUNING = ["--results", "{results}/autotune"]
_TIMING = [*_TUNING, "--require-gpu", "--budget", "400"]


def _benchmark(name, *options):
    files = ["--out", f"{{results}}/{name}.json", "--csv", f"{{results}}/{name}.csv"]
    return {name: ["-m", "perf", "run", *options, *files]}


def _targets(name, filters):
    """Few enough that `torch.compile` has time for them all."""
    return _benchmark(f"bench-{name}", "--targets", "--minutes", "6", *filters.split())


# Arguments to Python. {results} is the folder for logs and other output.
STAGES = {
    "check": ["-m", "tkernels", "check"],
    "suite": [*_PARALLEL, "-m", "cuda and not sweep and not stress", "--ignore", "tests/rules"],
    "rules": [*_PARALLEL, "-m", "cuda", "tests/rules"],
    "sweeps": [*_PARALLEL, "-m", "cuda and sweep"],
    "demo": ["-m", "tkernels", "demo", "--images", "64"],
    "stress": [*_PYTEST, "-m", "stress"],
    **_benchmark("bench", "--quick"),
    **_targets("detection", "-f boxes matching"),
    **_targets("sums", "-w scatter segment_csr"),
    **_targets("scatter", "-w scatter_*"),
    **_targets("floats", "-f elementwise -d *float*"),
    **_targets("integers", "-f elementwise -d *int* bool"),
    "memcheck": ["-m", "tests.gpu.sanitize", "memcheck"],
    "racecheck": ["-m", "tests.gpu.sanitize", "racecheck"],
    "tuning": ["-m", "autotune", "sweep", *_TIMING],
    "tuning-report": ["-m", "autotune", "report", *_TUNING],
    "tuning-verify": ["-m", "autotune", "verify", *_TIMING],
}


def run_stage(arguments, log, time_limit):
    """Returns "passed", "failed" or "timed out"."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return "passed" if process.wait(time_limit) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
                process.wait()


def run(stages, results, time_limit=TIME_LIMIT):
    """Run every stage, and return whether all passed."""
    results.mkdir(parents=True, exist_ok=True)
    passed = True
    for name, arguments in stages.items():
        log, start = results / f"{name}.log", time.monotonic()
        arguments = [each.replace("{results}", str(results.resolve())) for each in arguments]
        outcome = run_stage(arguments, log, time_limit)
        line = f"{name}: {outcome} in {time.monotonic() - start:.0f} s"
        with (results / "summary.txt").open("a") as summary:
            print(line, file=summary)
        print(*log.read_text(errors="replace").splitlines()[-15:], line, "", sep="\n", flush=True)
        passed &= outcome == "passed"
    return passed


def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def main(argv=None):
    parser = argparse.ArgumentParser(prog="make gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--pack", action="store_true", help="leave one archive, results.tar.gz")
    args = parser.parse_args(argv)
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    if not has_gpu():  # the tests would all be skipped, and pass
        parser.exit(2, f"make gpu: {sys.executable} has no torch that sees a GPU\n")
    stages = {name: STAGES[name] for name in args.stages or STAGES}
    if not args.pack:
        return 0 if run(stages, args.results) else 1
    with tempfile.TemporaryDirectory() as folder:
        try:
            return 0 if run(stages, Path(folder)) else 1
        finally:
            shutil.make_archive(str(args.results.resolve() / "results"), "gztar", folder)


if __name__ == "__main__":
    sys.exit(main())
