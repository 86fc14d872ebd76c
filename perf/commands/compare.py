"""Compare two runs on the same hardware. Exits 1 on a regression."""

import argparse
import collections
from pathlib import Path

from perf import documents
from perf.commands import options
from perf.comparison import compare
from perf.report import terminal, units
from perf.results import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--threshold",
        type=options.positive,
        metavar="PERCENT",
        help="the smallest change that matters; default: 5 on a GPU, 10 on a CPU",
    )


def run(args: argparse.Namespace) -> int:
    old, new = documents.load(args.old, Run), documents.load(args.new, Run)
    threshold = args.threshold or (5 if new.environment.gpu else 10)
    changes = list(compare(old, new, threshold / 100))
    rows = (
        {
            "Workload": change.key,
            "Clock": units.plain(change.clock),
            "New over old": units.times(change.ratio),
            "Against the rivals": units.times(change.against_rivals),
            "Verdict": change.outcome,
        }
        for change in changes
    )
    before, after = old.environment, new.environment
    terminal.show(rows, f"{after.hardware}: from {before.commit} to {after.commit}")
    if before.versions != after.versions:
        print("Library versions differ, so the rivals may have changed too.")
    counts = collections.Counter(change.outcome for change in changes)
    regressed = any(change.is_regression for change in changes)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    finding = "Regression" if regressed else "No regression shown"
    print(f"{finding} beyond {threshold:g}%: {tally}.")
    if counts["too noisy"] or counts["drift"]:
        print("Noise or drift can hide a change. Time those again: quieter, or with more --rounds.")
    return 1 if regressed else 0
