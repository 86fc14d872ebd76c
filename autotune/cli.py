"""The arguments of `tkernels autotune`."""

import argparse
import math
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from tkernels.tuning import store
from tkernels.tuning.pool import spare_cores

from . import SUMMARY, UsageError, commands
from .bench import Bench
from .grid import GRIDS

BUDGET = 420
"""Seconds. With start-up and one last candidate's timeout, a default sweep ends in 8 minutes."""


def main(
    argv: Sequence[str] | None = None, bench: Bench | None = None, prog: str = "python -m autotune"
) -> int:
    """`bench` replaces the device that is timed."""
    args = _parser(prog).parse_args(argv, argparse.Namespace(bench=bench))
    try:
        return args.run(args)
    except UsageError as error:
        message = str(error)
    except OSError as error:
        if args.run is commands.record:  # the script's own
            raise
        message = f"{error.filename or vars(args).get('results', '')}: {store.cause(error)}"
    except KeyboardInterrupt:
        message = "interrupted; what was finished is saved"
    print(f"autotune {args.command}: {message}", file=sys.stderr)
    return 1


def _parser(prog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=SUMMARY)
    subparsers = parser.add_subparsers(dest="command", required=True)

    def command(name: str) -> argparse.ArgumentParser:
        run = getattr(commands, name)
        each = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        each.set_defaults(run=run)
        return each

    names = "record", "prune", "sweep", "verify", "report", "export", "retune", "merge", "warm"
    record, prune, sweep, verify, report, export, retune, merge, warm = map(command, names)
    record.add_argument(
        "-o", "--output", type=Path, default=Path("shapes.json"), help="default: %(default)s"
    )
    record.add_argument("script", type=Path, help="a Python program that calls tkernels")
    record.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    for each in (prune, sweep, verify, report, export, retune):
        each.add_argument(
            "--results",
            type=Path,
            default=Path("results/autotune"),
            help="the folder for logs and plots (default: %(default)s)",
        )
    _add_work(prune, budget=24 * 3600, timeout=120)
    prune.add_argument("--arch", type=_arch, default=90, help="such as 90 (default) or gfx942")
    prune.add_argument("--interpret", action="store_true", help="the interpreter's tiny cases")
    for each in (sweep, verify):
        _add_work(each, BUDGET, timeout=30)
        _add_device(each)
    verify.add_argument("--shipped", action="store_true", help="judge the shipped table instead")
    where = export.add_mutually_exclusive_group().add_argument
    where("--tables", type=Path, default=store.TABLES, help="default: the package's own folder")
    where("--cache", action="store_true", help="put each case's winner in your own cache instead")
    _add_limits(retune, BUDGET, timeout=30)
    retune.add_argument("--interpret", action="store_true", help="the interpreter's entries")
    retune.set_defaults(ray=None, require_gpu=True)
    merge.add_argument("caches", nargs="+", type=Path, help="cache files, or folders of them")
    merge.add_argument("--into", type=Path, metavar="FOLDER", help="default: your cache")
    warm.add_argument("shapes", type=Path, help="a file from `record`")
    warm.add_argument(
        "--arch", type=_arch, help="such as 90 or gfx942; default: this machine's GPU"
    )
    _add_jobs(warm)
    return parser


def _add_work(parser: argparse.ArgumentParser, budget: int, timeout: int) -> None:
    add = parser.add_argument
    add("--shapes", type=Path, help="a file from `record`, in place of the grid")
    add("--spaces", nargs="+", choices=GRIDS, metavar="SPACE", help="any of %(choices)s")
    add("--dtypes", nargs="+", metavar="DTYPE", help="only the cases with these, such as float32")
    _add_limits(parser, budget, timeout)


def _add_limits(parser: argparse.ArgumentParser, budget: int, timeout: int) -> None:
    add = parser.add_argument
    add("--budget", type=_seconds, default=budget, help="seconds in all (default: %(default)s)")
    add("--timeout", type=_seconds, default=timeout, help="for a candidate (default: %(default)s)")
    _add_jobs(parser)


def _add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--jobs", type=_count, default=spare_cores(), help="compilers (default: %(default)s)"
    )


def _add_device(parser: argparse.ArgumentParser) -> None:
    device = parser.add_mutually_exclusive_group().add_argument
    device("--interpret", action="store_true", help="time the interpreter; default with no GPU")
    device("--require-gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument(
        "--ray",
        nargs="?",
        const="local",
        type=_ray_address,
        metavar="ADDRESS",
        help="run on the Ray cluster at ADDRESS, or on a new one over this machine's GPUs",
    )


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return min(seconds, 2e6)  # the most that the operating system will wait for
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected seconds above 0, got {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _ray_address(text: str) -> str:
    """Ray reads "auto" as RAY_ADDRESS, and gives any address with a scheme to Ray Client."""
    address = os.environ.get("RAY_ADDRESS", text) if text == "auto" else text
    if "://" in address:
        raise argparse.ArgumentTypeError(
            f"{address} is a Ray Client address, which cannot stream a task's results; "
            "run this on a node of the cluster, with the head's HOST:PORT"
        )
    return text


def _arch(text: str) -> int | str:
    capability = r"5[023]|6[012]|7[025]|8[06789]|90|1[0-2]\d"
    if match := re.fullmatch(rf"(?:sm_?)?({capability})|gfx[0-9a-f]{{3,4}}", text):
        return int(match[1]) if match[1] else text
    raise argparse.ArgumentTypeError(f"expected an architecture such as 90 or gfx942, got {text!r}")
