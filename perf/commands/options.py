"""Arguments that several commands take."""

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path

from .. import IS_INSTALLED, PerfError
from ..results import PUBLISHED


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, got {text}")
    return float(text)


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more, got {text}")
        return int(text)

    return integer


def add_rounds(parser: argparse.ArgumentParser, default: int) -> None:
    text = "samples of each contender; default: %(default)s"
    parser.add_argument("--rounds", type=at_least(3), default=default, help=text)


def add_filters(parser: argparse.ArgumentParser) -> None:
    families = "training, boxes, matching, detection, scatter, graphs, elementwise and host"
    for flags, text in (
        (("-f", "--family"), f"any of {families}"),
        (("-w", "--workload"), "an operator, name or key, with wildcards: box_iou, 'add/*row'"),
        (("-d", "--dtype"), "such as float32"),
    ):
        parser.add_argument(*flags, nargs="+", action="extend", default=[], help=text)


def add_results(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="*",
        type=Path,
        default=[PUBLISHED],
        help="result files, or folders of them; default: perf/results",
    )


def require_apart(flag: str, output: Path | None, others: Iterable[Path | None]) -> None:
    """Refuse to write over a file that the command also reads or writes, under any name."""
    for other in others:
        if output and other:
            exist = output.exists() and other.exists()
            if output.samefile(other) if exist else output.resolve() == other.resolve():
                raise PerfError(f"{flag} would overwrite {other}; name another file")


def require_checkout(what: str) -> None:
    if IS_INSTALLED:
        raise PerfError(f"{what} rewrites files of the project, so it needs a checkout")
