"""Time what a call costs in Python, with the launch stubbed. Needs no GPU.

The yardstick is `torch.add` on 16 CPU elements, timed in the same rounds. Exits 1 if a call fails.
"""

import argparse

import torch

from tkernels.runtime.mode import has_triton

from .. import workloads
from ..report import tables, terminal, units
from ..timing import contest, environment
from ..timing.benches import Bench
from ..workloads import host
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calls", nargs="*", help="such as add or '*-repeated'; default: all")
    options.add_rounds(parser, 100)
    parser.add_argument(
        "--shapes", type=int, default=20_000, help="how many to watch memory over; 0 for none"
    )


def run(args: argparse.Namespace) -> int:
    chosen = workloads.select(list(host.workloads()), patterns=args.calls)
    torch.set_num_threads(1)
    bench, names = Bench(), [workload.name for workload in chosen]
    found = [contest.measure(each, bench, args.rounds) for each in terminal.track(chosen, names)]
    rows = (
        {
            "Call": each.name,
            "tkernels": tables.host_time(each, found),
            "Spread": units.percent(each.ours.spread()),
            host.YARDSTICK.name: units.seconds(each.rivals[0].median()),
            "Ratio": tables.cost_over(each, each.rivals[0]),
            "Over a repeated shape": "".join(tables.cost_over(each, x) for x in each.rivals[1:]),
            "Note": each.ours.note,
        }
        for each in found
    )
    cpu = environment.describe(bench, args.command_line).cpu
    terminal.show(rows, f"Host cost of one call on {cpu}")
    if args.shapes and has_triton():
        calls = [name for name in host.CALLS if f"{name}-new-shape" in names]
        terminal.show(_growth(calls, args.shapes), f"Left behind by {args.shapes:,} new shapes")
    return 1 if any(each.is_broken for each in found) else 0


def _growth(calls: list[str], shapes: int) -> list[dict[str, str]]:
    from ..timing.stub import Stub

    with Stub().installed():
        found = {name: host.growth(host.CALLS[name], shapes) for name in calls}
    return [
        {"Call": name, "Live objects": f"{objects:+}", "Memory blocks": f"{blocks:+}"}
        for name, (objects, blocks) in found.items()
    ]
