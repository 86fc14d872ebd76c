"""Time workloads against their rivals.

Exits 1 if tkernels fails or gives a wrong result. A missed target is reported, and is no failure.
"""

import argparse
import math
import shlex
import time
from pathlib import Path

import torch

from perf import PerfError, documents, results, workloads
from perf.commands import options
from perf.report import spreadsheet, tables, terminal, units
from perf.timing import environment, session
from perf.timing.benches import Bench, GpuBench
from perf.workload import Workload
from perf.workloads import files

_QUICK_MINUTES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filters(parser)
    options.add_rounds(parser, 25)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu times the CPU path")
    add("--quick", action="store_true", help=f"a sample, stopped after {_QUICK_MINUTES} minutes")
    add("--minutes", type=options.positive, help="start no workload after this long")
    add("--targets", action="store_true", help="only the workloads that have a speed target")
    add("--threads", type=options.at_least(1), default=1, help="for torch on the CPU; default: 1")
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--boxes", type=Path, metavar="FILE", help="run on these boxes: COCO JSON or MOT text")
    add("--graph", type=Path, metavar="FILE", help="run on this graph: two node ids a line")
    add("--out", type=Path, metavar="FILE", help="default: results/DEVICE-DATE.json")
    add("--csv", type=Path, metavar="FILE", help="write a table of medians too")
    add("--commit", help="what to record where there is no git checkout")
    add("--publish", action="store_true", help="then do `python -m perf publish` with the result")
    add("--list", action="store_true", help="list the workloads, and time nothing")


def open_bench(device: str) -> Bench:
    if device == "cpu":
        return Bench()
    if not torch.cuda.is_available():
        raise PerfError("torch sees no GPU; try --device cpu, or `python -m perf static`")
    return GpuBench(torch.device("cuda", torch.cuda.current_device()))


def _chosen(args: argparse.Namespace) -> list[Workload]:
    """Those with a target come first, in case time runs out."""
    own = [*(files.on_boxes(args.boxes) if args.boxes else ())]
    own += files.on_graph(args.graph) if args.graph else ()
    pool = own or [w for w in workloads.declared() if not args.quick or args.device in w.quick]
    pool = [workload for workload in pool if workload.goal or not args.targets]
    chosen = workloads.select(pool, args.family, args.workload, args.dtype)
    return sorted(chosen, key=lambda workload: workload.goal is None)


def _require_results(path: Path) -> None:
    try:
        documents.load(path, results.Run)
    except PerfError as error:
        raise PerfError(f"--out replaces only a results file, and {error}") from None


def _report(run: results.Run, chosen: list[Workload]) -> None:
    hardware = run.environment.hardware
    rows = (
        {"Workload": each.key if timing is each.ours else ""} | tables.timing_row(run, each, timing)
        for each in run.measurements
        for timing in each.timings
    )
    rates = ", ".join(f"{name} {units.rate(rate)}" for name, rate in run.ceilings.items())
    terminal.show(rows, f"{hardware}: {rates}")
    judged = tables.judge(chosen, results.latest([run])[hardware])
    terminal.show(tables.target_rows(judged), "Targets")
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

    def compiles(workload: Workload) -> bool:
        """A curve would need one compilation for each of its points."""
        return not args.no_compile and not (args.quick and workload.size is not None)

    torch.set_num_threads(args.threads)
    bench = open_bench(args.device)
    where = environment.describe(bench, f"python -m perf {shlex.join(args.argv)}", args.commit)
    path = args.out or Path("results", f"{args.device}-{where.stamp}.json")
    if path.exists():
        _require_results(path)
    result = session.begin(bench, where, args.rounds)
    measurements = session.measure_all(
        result, chosen, bench, path, rounds=args.rounds, deadline=deadline, compiles=compiles
    )
    broken = [each.key for each in terminal.track(measurements, keys) if each.is_broken]
    _report(result, chosen)
    print(f"Wrote {path}")
    if args.csv:
        spreadsheet.write(result, args.csv)
    if broken:
        print("tkernels failed or was wrong on", ", ".join(broken))
    elif args.publish:
        from perf.commands.publish import publish

        publish([result])
    return 1 if broken else 0
