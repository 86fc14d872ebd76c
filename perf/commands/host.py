"""Time what a call costs in Python, with the launch stubbed. Needs no GPU.

The yardstick is `torch.add` on 16 CPU elements, timed in the same rounds. Exits 1 if a call fails.
"""

import argparse

import torch

from perf import workloads
from perf.commands import options
from perf.report import tables, terminal, units
from perf.results import Run
from perf.timing import contest, environment
from perf.timing.benches import Bench
from perf.workloads import host


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calls", nargs="*", help="such as add or '*-repeated'; default: all")
    options.add_rounds(parser, 100)


def run(args: argparse.Namespace) -> int:
    chosen = workloads.select(list(host.workloads()), patterns=args.calls)
    torch.set_num_threads(1)
    bench, names = Bench(), [workload.name for workload in chosen]
    found = [contest.measure(each, bench, args.rounds) for each in terminal.track(chosen, names)]
    rows = (
        {
            "Call": each.name,
            "tkernels": units.seconds(each.ours.median()),
            "Spread": units.percent(each.ours.spread()),
            host.YARDSTICK.name: units.seconds(each.rivals[0].median()),
            "Ratio": units.times((speedup := each.speedup(each.rivals[0])) and 1 / speedup),
            "Note": each.ours.note,
        }
        for each in found
    )
    result = Run(environment.describe(bench, "python -m perf host"), {}, [], found)
    terminal.show(rows, f"Host cost of one call on {result.environment.cpu}")
    judged = tables.judge(chosen, {each.key: (result, each) for each in found})
    terminal.show(tables.target_rows(judged), "Targets")
    return 1 if any(each.is_broken for each in found) else 0
