"""The arguments of `make gpu`."""

import argparse
import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import tools.gpu
from perf import PerfError
from perf.commands.options import positive
from perf.timing import commit
from tools.gpu import UsageError, folder, runner, summary
from tools.gpu.progress import Progress
from tools.gpu.runner import Runner
from tools.gpu.stages import CALL_SECONDS, STAGES

_UNFINISHED = 3
_DESCRIBE = """
import sys, torch, triton
gpu = torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "no GPU (a rehearsal)"
print(f"{gpu}, torch {torch.__version__}, Triton {triton.__version__}")
"""


def main(argv: Sequence[str] | None = None, start: float | None = None) -> int:
    """Exits 1 if anything failed, 2 for bad input, and 3 if the rest passed but work is left.

    The call's minutes count from `start`, on the clock of `time.monotonic`.
    """
    start, parser = start or time.monotonic(), _parser()
    args = parser.parse_intermixed_args(argv)
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"no such stage: {', '.join(sorted(unknown))}")
    if args.stages and args.full:
        parser.error("--full runs every stage: name none")
    if 60 * args.minutes <= runner.SHORTEST_TURN:
        parser.error(f"--minutes must allow a stage more than {runner.SHORTEST_TURN:g} seconds")
    work = args.work or commit.ROOT / ".gpu" / ("rehearsal" if args.rehearse else "progress")
    try:
        if args.results.resolve().is_relative_to(work.resolve()):
            raise UsageError("the results cannot go inside the working folder")
        with folder.locked(work):
            return _call(args, work.resolve(), start + 60 * args.minutes)
    except (UsageError, PerfError) as error:
        parser.exit(2, f"make gpu: {error}\n")
    except OSError as error:
        parser.exit(2, f"make gpu: {error.filename or args.results}: {error.strerror}\n")


def describe_machine(rehearse: bool) -> str:
    """The machine's description. It is found in another process, so this one stays off the GPU."""
    command = [sys.executable, "-c", _DESCRIBE, "cpu" if rehearse else "cuda"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:  # without a GPU the tests would all be skipped, and pass
        cause = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"{sys.executable} has no torch that sees a GPU ({cause})")
    return done.stdout.strip().rpartition("\n")[2]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make gpu", description=tools.gpu.__doc__)
    add = parser.add_argument
    add("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: the short plan")
    add("--full", action="store_true", help="every stage, each to its end")
    add("--minutes", type=positive, default=CALL_SECONDS / 60, help="for this call; default: 9.5")
    add("--results", type=Path, default=Path("results"), help="default: %(default)s")
    add("--pack", action="store_true", help=f"leave only the archive, {folder.ARCHIVE}")
    add("--resume", type=Path, metavar="ARCHIVE", help="carry on from another machine's archive")
    add("--again", action="store_true", help="first forget what these stages have done")
    add("--rehearse", action="store_true", help="run each command small, without a GPU")
    add("--work", type=Path, metavar="FOLDER", help="where progress is kept; default: in .gpu")
    return parser


def _call(args: argparse.Namespace, work: Path, deadline: float) -> int:
    fresh = Progress(commit.current(), commit.fingerprint(), describe_machine(args.rehearse))
    last = args.results / folder.ARCHIVE
    archives = [*([args.resume] if args.resume else ()), *([last] if last.exists() else ())]
    progress = folder.restore(work, archives, fresh)
    if progress.commit.startswith("unknown"):
        print("The commit is unknown. Next time, run `make stamp` before copying the checkout.")
    # `python -m autotune` keeps its logs there by default, and knows which records are stale.
    folder.copy_newer(args.results / "autotune", work / "autotune", ["*.jsonl"])

    is_short = not args.stages and not args.full
    names = args.stages or [name for name, stage in STAGES.items() if stage.budget or args.full]
    stages = [STAGES[name] for name in dict.fromkeys(names)]
    loose = [] if args.pack else ["summary.txt", "bench*.json"] if is_short else ["*"]
    call = Runner(stages, progress, work, args.results, loose, deadline, args.rehearse)
    for name in names if args.again else ():
        call.forget(name)
    with _stopping_on_signals(call):
        call.save()
        if is_short:
            call.run_within_budgets()
        else:
            call.run_to_the_end()
    print(call.summary())
    return _conclude(call, is_short)


@contextlib.contextmanager
def _stopping_on_signals(call: Runner) -> Iterator[None]:
    """The handler only makes a note, so a signal cannot interrupt a save."""

    def note(number: int, frame: object) -> None:
        call.signal = number

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield


def _conclude(call: Runner, is_short: bool) -> int:
    statuses = {stage.name: call.progress.of(stage.name) for stage in call.stages}
    unfinished = [name for name, status in statuses.items() if status.is_open]
    if unfinished and is_short and call.budget_left < runner.SHORTEST_TURN:
        print(f'The short plan is over. To finish it: make gpu ARGS="{" ".join(unfinished)}"')
    elif unfinished:
        print("The same command carries on from here.")
    if call.signal:
        return 128 + call.signal
    has_failed = any(status.outcome in ("failed", "timed out") for status in statuses.values())
    if has_failed or any(summary.tally(stage, call.work).failed for stage in call.stages):
        return 1
    return _UNFINISHED if unfinished else 0
