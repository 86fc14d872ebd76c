"""Time workloads against their rivals.

Exits 1 if tkernels fails or gives a wrong result. A missed target is reported, and is no failure.
"""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import PerfError, documents, results, tensors, workloads
from ..report import spreadsheet, tables, terminal, units, verdicts
from ..timing import session
from ..timing.benches import Bench, GpuBench
from ..workload import Workload
from ..workloads import files, recorded
from . import options

if TYPE_CHECKING:
    from ..timing.isolation import IsolatedSession

_QUICK_MINUTES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filters(parser)
    options.add_rounds(parser, 25)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu times the CPU path")
    add("--quick", action="store_true", help=f"a sample, stopped after {_QUICK_MINUTES} minutes")
    add("--minutes", type=options.positive, help="start no workload after this long")
    add("--targets", action=argparse.BooleanOptionalAction, help="only those with a speed target")
    add("--smallest", type=options.at_least(1), metavar="N", help="the N with the least input")
    add("--threads", type=options.at_least(1), default=1, help="for torch on the CPU; default: 1")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--boxes", type=Path, metavar="FILE", help="run on these boxes: COCO JSON or MOT text")
    add("--graph", type=Path, metavar="FILE", help="run on this graph: two node ids a line")
    add("--shapes", type=Path, metavar="FILE", help="run the calls that `autotune record` noted")
    add("--out", type=Path, metavar="FILE", help="default: results/DEVICE-DATE.json")
    add("--resume", action="store_true", help="keep what --out holds, and time only the rest")
    add(
        "--isolate",
        action=argparse.BooleanOptionalAction,
        help="time in a second process, which is replaced after a fault; default: on a GPU",
    )
    add(
        "--timeout",
        type=options.positive,
        default=600,
        metavar="SECONDS",
        help="an isolated workload fails after this long; default: %(default)s",
    )
    add(
        "--jobs",
        type=options.at_least(1),
        help="processes that compile before anything is timed; default: by the cores, on a GPU",
    )
    add("--csv", type=Path, metavar="FILE", help="write a table of medians too")
    add("--commit", help="what to record; default: git's, or that of `make stamp`")
    add("--publish", action="store_true", help="then do `perf publish` with the result")
    add("--list", action="store_true", help="list the workloads, and time nothing")


def open_bench(device: str) -> Bench:
    if device == "cpu":
        return Bench()
    if not torch.cuda.is_available():
        raise PerfError("torch sees no GPU; try --device cpu, or `perf static`")
    return GpuBench(torch.device("cuda", torch.cuda.current_device()))


def _chosen(args: argparse.Namespace) -> list[Workload]:
    """The workloads to time. Those with a target come first, in case time runs out."""
    own = [*(files.on_boxes(args.boxes) if args.boxes else ())]
    own += files.on_graph(args.graph) if args.graph else ()
    own += recorded.workloads(args.shapes) if args.shapes else ()
    pool = own or [w for w in workloads.declared() if not args.quick or args.device in w.quick]
    pool = [workload for workload in pool if workload.goal or not args.targets]
    chosen = workloads.select(pool, args.family, args.workload, args.dtype)
    if args.smallest:
        chosen = sorted(chosen, key=lambda x: tensors.nbytes(x.build("meta")))[: args.smallest]
    return sorted(chosen, key=lambda workload: workload.goal is None)


def _open_session(args: argparse.Namespace) -> session.Session:
    def compiles(workload: Workload) -> bool:
        """`--quick` leaves torch.compile out of curves, where it compiles for every size."""
        return not args.no_compile and not (args.quick and workload.size is not None)

    session.prepare_process(args.threads)
    return session.Session(open_bench(args.device), _chosen(args), args.rounds, compiles)


@contextlib.contextmanager
def _session(
    args: argparse.Namespace, chosen: list[Workload]
) -> Iterator["session.Session | IsolatedSession"]:
    on_gpu = args.device == "cuda" and torch.cuda.is_available()
    if not (on_gpu if args.isolate is None else args.isolate):
        yield _open_session(args)
        return
    from ..timing.isolation import IsolatedSession  # needs a Unix

    isolated = IsolatedSession(functools.partial(_open_session, args), chosen, args.timeout)
    with contextlib.closing(isolated):
        yield isolated


def _earlier(path: Path) -> results.Run | None:
    try:
        return documents.load(path, results.Run) if path.exists() else None
    except PerfError as error:
        raise PerfError(f"--out replaces only a results file, and {error}") from None


def _require_same(path: Path, then: results.Environment, now: results.Environment) -> None:
    """A file records one environment for all its timings, so a resumed run must have it too."""
    for name in ("hardware", "versions", "commit"):
        if (old := getattr(then, name)) != (new := getattr(now, name)):
            raise PerfError(f"cannot resume {path}: it has {name} {old}, and this run has {new}")


def _is_noisy(measurement: results.Measurement) -> bool:
    return any(
        timing.is_noisy(clock) or measurement.is_speedup_noisy(timing, clock)
        for timing in measurement.timings
        for clock in ("device", "wall")
    )


def _report(run: results.Run, chosen: list[Workload]) -> None:
    hardware = run.environment.hardware
    rows = (
        {"Workload": each.key if timing is each.ours else ""} | tables.timing_row(run, each, timing)
        for each in run.measurements
        for timing in each.timings
    )
    rates = ", ".join(f"{name} {units.rate(rate)}" for name, rate in run.ceilings.items())
    terminal.show(rows, f"{hardware}: {rates}")
    measured = results.latest([run])[hardware]
    goals = {workload.goal for workload in chosen}
    targets = verdicts.on_targets((x for x in workloads.declared() if x.goal in goals), measured)
    terminal.show((each.row() for each in targets), "Targets")
    terminal.show(tables.training_rows(measured), "Training steps, in wall time")
    terminal.show(tables.script_rows(run.measurements), "The script's calls, added up in wall time")
    if noisy := [each.key for each in run.measurements if _is_noisy(each)]:
        print(f"Too noisy, with a spread above {results.MAX_SPREAD:.0%}: {', '.join(noisy)}.")
        print("Time those again when the machine is quieter.")
    if run.left_out:
        print(f"Time ran out before {len(run.left_out)} of {len(chosen)} workloads.")


def run(args: argparse.Namespace) -> int:
    minutes = args.minutes or (_QUICK_MINUTES if args.quick else math.inf)
    deadline = time.monotonic() + 60 * minutes
    chosen = _chosen(args)
    keys = [workload.key for workload in chosen]
    if args.list:
        print(*keys, sep="\n")
        return 0
    options.require_apart("--csv", args.csv, [args.boxes, args.graph, args.shapes, args.out])
    if args.publish:
        options.require_checkout("--publish")
    if args.resume and not args.out:
        raise PerfError("--resume needs --out, the file to carry on with")

    with _session(args, chosen) as opened:
        environment = opened.describe(args.command_line, args.commit)
        path = args.out or Path("results", f"{args.device}-{environment.stamp}.json")
        result = _earlier(path)
        if result and args.resume:
            _require_same(path, result.environment, environment)
        else:
            result = results.Run(environment, opened.ceilings(), [], [])
        timed = {each.key for each in result.measurements}
        result.left_out = [key for key in keys if key not in timed]
        documents.save(path, result)
        if args.jobs or (args.device == "cuda" and torch.cuda.is_available()):
            from ..timing.ahead import compile_ahead  # needs a Unix

            opener = functools.partial(_open_session, args)
            compile_ahead(opener, result.left_out, args.jobs, args.timeout, deadline)
        measurements = session.measure_all(result, opened, path, deadline)
        for _ in terminal.track(measurements, list(result.left_out)):
            pass
    broken = [each.key for each in result.measurements if each.is_broken]
    _report(result, chosen)
    print(f"Wrote {path}; `tkernels perf dashboard {path}` makes a page of it")
    if args.csv:
        spreadsheet.write(result, args.csv)
    if broken:
        print("tkernels failed or was wrong on", ", ".join(broken))
    elif args.publish:
        from .publish import publish

        publish([result])
    return 1 if broken else 0
