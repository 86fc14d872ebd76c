"""Count what each workload would do on an H100, and hold it to its budget. Needs no GPU.

Exits 1 if a figure breaks a limit in the workload's declaration, or is worse than its budget.
"""

import argparse
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tkernels.tuning.provenance import triton_version

from .. import PerfError, workloads
from ..report import tables, terminal
from ..static import budgets, census, work
from ..static.analysis import Recording
from ..static.budgets import Budgets, Rivals
from ..static.figures import Figures
from ..workload import Workload
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filters(parser)
    add = parser.add_argument
    add("--update", action="store_true", help="make the figures this Triton's budgets")
    add("--recount", action="store_true", help="count the rivals again; default: as recorded")
    add("--budgets", type=Path, default=budgets.FOLDER, metavar="FOLDER", help="perf/budgets")


def _beyond_budget(key: str, figures: Figures, recorded: Budgets) -> Iterator[str]:
    if (budget := recorded.workloads.get(key)) is None:
        yield "has no budget: run `python -m perf static --update`"
    elif recorded.triton == triton_version():
        yield from budgets.beyond_budget(figures, budget)
    else:
        yield from budgets.beyond_recorded(asdict(figures.counts), budget.values())


def _of_declared(by_key: dict[str, Any], declared: list[Workload]) -> dict[str, Any]:
    """In the order of declaration, and without the workloads that no longer exist."""
    return {each.key: by_key[each.key] for each in declared if each.key in by_key}


def run(args: argparse.Namespace) -> int:
    if args.update and args.budgets == budgets.FOLDER:
        options.require_checkout("--update without --budgets")
    declared = [workload for workload in workloads.declared() if workload.is_counted]
    chosen = workloads.select(declared, args.family, args.workload, args.dtype)
    triton, rivals = triton_version(), Rivals.load(args.budgets)
    known = budgets.load_all(args.budgets)
    if not known and not args.update:
        raise PerfError(f"{args.budgets} holds no budgets; --update writes them")
    fallback = Budgets(triton, {}) if args.update else known[0]
    recorded = next((each for each in known if each.triton == triton), fallback)

    found, problems, rival_work = {}, [], dict(recorded.rival_work)
    for workload in terminal.track(chosen, [workload.key for workload in chosen]):
        key = workload.key
        if lack := workload.ours.lacks():
            print(f"{key} is left out: it {lack}")
            continue
        figures = found[key] = Recording(workload).figures()
        if args.recount or key not in rivals.workloads:
            rivals.workloads[key] = census.of_rivals(workload)
        if (args.recount or key not in rival_work) and (theirs := work.of_rivals(workload)):
            rival_work[key] = rival_work.get(key, {}) | theirs
        faults = [*budgets.beyond_limits(figures.values(), workload.limits)]
        faults += () if args.update else _beyond_budget(key, figures, recorded)
        problems += [f"{key}: {fault}" for fault in faults]

    rows = (tables.static_row(key, figures, rivals) for key, figures in found.items())
    terminal.show(rows, f"Compiled for an H100 by Triton {triton}. Counts and a model; no timings.")
    if counted_work := [tables.work_row(key, x.work) for key, x in found.items() if x.work]:
        terminal.show(counted_work, "Work done by the compiled kernels, counted on the CPU.")
    if compared := [*tables.compared_work_rows(found, rival_work)]:
        terminal.show(compared, "Beside the rivals that are written in Triton.")
    if args.update:
        ours = _of_declared(recorded.workloads | found, declared)
        Budgets(triton, ours, _of_declared(rival_work, declared)).save(args.budgets)
        Rivals(_of_declared(rivals.workloads, declared)).save(args.budgets)
        print(f"Wrote {args.budgets}. `python -m perf publish` brings the docs up to date.")
    elif recorded.triton != triton:
        print(f"Triton {triton} has no budgets, so its machine code was held to the limits only.")
    print(*problems or [f"All {len(found)} are within their limits and budgets."], sep="\n")
    return 1 if problems else 0
