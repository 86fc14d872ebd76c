"""Write one HTML page that opens from disk: targets, timings, curves, history, static figures."""

import argparse
from pathlib import Path

from perf import results, workloads
from perf.commands import options
from perf.report import pages
from tkernels.tuning import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_results(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("results/dashboard.html"), help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    options.require_apart("--out", args.out, results.files_in(args.results))
    runs = results.load_all(args.results)
    files.replace(args.out, pages.dashboard(runs, workloads.declared()))
    print(args.out)
    return 0
