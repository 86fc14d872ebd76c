"""Add runs to perf/results, and rewrite docs/performance.md and its figures from all of them."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from perf import documents, results, workloads
from perf.report import pages
from perf.report.curves import all_curves, slug
from perf.results import PUBLISHED, Run
from tkernels.tuning import files

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="*", type=Path, help="result files, or folders of them")


def publish(new: Iterable[Run]) -> None:
    for run in new:
        device = slug(run.environment.gpu or "cpu")
        documents.save(PUBLISHED / f"{device}-{run.environment.stamp}.json", run)
    runs, figures = results.load_all([PUBLISHED]), PUBLISHED / "figures"
    drawn = {curve.save(figures, "svg") for curve in all_curves(runs)}
    for stale in set(figures.glob("*.svg")) - drawn:
        stale.unlink()
    files.replace(PAGE, pages.performance(runs, workloads.declared()))
    print(f"Wrote {PAGE}")


def run(args: argparse.Namespace) -> int:
    publish(results.load_all(args.results))
    return 0
