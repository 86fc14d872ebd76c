"""Write one HTML page that opens offline: where we stand, what is behind, what changed."""

import argparse
from pathlib import Path

from tkernels.tuning import files

from .. import results, workloads
from ..report import dashboard
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_results(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("results/dashboard.html"), help="default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    options.require_apart("--out", args.out, results.files_in(args.results))
    runs = results.load_all(args.results)
    files.replace(args.out, dashboard.page(runs, workloads.declared()))
    print(args.out)
    return 0
