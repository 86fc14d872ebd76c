"""Draw throughput curves, with the rivals and the ceiling, as PNG and SVG."""

import argparse
from pathlib import Path

from .. import PerfError, results
from ..report.curves import all_curves
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_results(parser)
    parser.add_argument(
        "--out", type=Path, default=Path("results/plots"), help="a folder; default: %(default)s"
    )


def run(args: argparse.Namespace) -> int:
    if not (curves := all_curves(results.load_all(args.results))):
        raise PerfError("these results hold no workload timed at two sizes or more")
    for curve in curves:
        for extension in ("png", "svg"):
            print(curve.save(args.out, extension))
    return 0
