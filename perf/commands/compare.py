"""Compare two runs on the same hardware. Exits 1 on a regression.

With --strict it exits 3 if there is none, but noise or drift could have hidden one.
"""

import argparse
import collections
from pathlib import Path

from .. import documents
from ..comparison import compare, usual_threshold
from ..report import terminal, units
from ..results import Run
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument(
        "--threshold",
        type=options.positive,
        metavar="PERCENT",
        help="the smallest change that matters; default: 5 on a GPU, 10 on a CPU",
    )
    parser.add_argument("--strict", action="store_true", help="exit 3 if it is too noisy to say")


def run(args: argparse.Namespace) -> int:
    old, new = documents.load(args.old, Run), documents.load(args.new, Run)
    threshold = args.threshold or 100 * usual_threshold(new)
    changes = list(compare(old, new, threshold / 100))
    rows = (
        {
            "Workload": change.key,
            "Clock": change.clock or units.ABSENT,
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
    is_undecided = any(change.is_undecided for change in changes)
    finding = (
        "Regression"
        if regressed
        else "Too noisy to rule out a regression"
        if is_undecided
        else "No regression"
    )
    print(f"{finding} beyond {threshold:g}%: {tally}.")
    if is_undecided:
        print("Noise or drift can hide a change. Time those again: quieter, or with more --rounds.")
    return 1 if regressed else 3 if is_undecided and args.strict else 0
