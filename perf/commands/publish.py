"""Add runs to perf/results, and rewrite docs/performance.md and its picture from all of them."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from tkernels.tuning import files

from .. import documents, results, workloads
from ..report import pages, steps
from ..report.curves import slug
from ..results import PUBLISHED, Run
from . import options

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="*", type=Path, help="result files, or folders of them")


def publish(new: Iterable[Run]) -> None:
    for run in new:
        device = slug(run.environment.gpu or "cpu")
        documents.save(PUBLISHED / f"{device}-{run.environment.stamp}.json", run)
    runs = results.load_all([PUBLISHED])
    files.replace(PAGE, pages.performance(runs, workloads.declared()))
    PAGE.with_name("steps.svg").write_bytes(steps.picture(pages.step_rows(workloads.declared())))
    print(f"Wrote {PAGE}")


def run(args: argparse.Namespace) -> int:
    options.require_checkout("publish")
    publish(results.load_all(args.results))
    return 0
