"""Run every operator and its gradient on the GPU against the reference, and print a report.

Without a GPU the same kernels run on small inputs in Triton's interpreter. With --compiled
their compiled code runs on the CPU, on large inputs too.
"""

import argparse
import fnmatch
import textwrap
import time
from collections.abc import Sequence

import torch

from tkernels.cli import CommandError, add_compiled_flag, environment, kernel_backend
from tkernels.cli.check.cases import CASES, Case
from tkernels.cli.check.verdict import faults
from tkernels.runtime import dtypes

_SMALL, _LARGE = 37, 20_011  # less than a tile, and many tiles with a partial one


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators", nargs="*", metavar="OPERATOR", help="names, with wildcards; default: all"
    )
    parser.add_argument(
        "--full", action="store_true", help="every dtype of every form, which takes far longer"
    )
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    add_compiled_flag(parser)


def run(args: argparse.Namespace) -> int:
    cases, start = _select(args.operators), time.monotonic()
    with kernel_backend(args.compiled) as (device, description, is_fast, _):
        if description is None:
            raise CommandError("Triton is not installed, so there are no kernels to check")
        print(*environment.versions(), *environment.gpus(), sep="\n")
        print(f"\nChecking on {description}\n", flush=True)
        large = is_fast and not args.small
        failed = [case.name for case in cases if not _passes(case, device, large, args.full)]
    print(
        f"\n{len(cases) - len(failed)} of {len(cases)} passed in {time.monotonic() - start:.0f} s"
    )
    if failed:
        print(f"Failed: {', '.join(failed)}")
        if device.type != "cpu":
            print("A CUDA error fails all that follow it: check those again by name.")
    return 1 if failed else 0


def _select(patterns: Sequence[str]) -> list[Case]:
    operators = list(dict.fromkeys(case.operator for case in CASES))
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (matched := fnmatch.filter(operators, pattern)):
            raise CommandError(f"no operator matches {pattern!r}; they are {', '.join(operators)}")
        chosen.update(matched)
    return [case for case in CASES if case.operator in chosen]


def _trials(case: Case, large: bool, full: bool) -> list[tuple[int, torch.dtype]]:
    """Most of the time goes to compiling, so the lesser dtypes are shared out among operators."""
    sizes = [_SMALL, min(_LARGE, case.largest)] if large else [_SMALL]
    if full:
        return [(n, dtype) for dtype in case.dtypes for n in sizes]
    usual, *others = case.dtypes
    second = [] if case.form else [(_SMALL, others[CASES.index(case) % len(others)])]
    return [(sizes[-1], usual), *second]


def _passes(case: Case, device: torch.device, large: bool, full: bool) -> bool:
    trials = _trials(case, large, full)
    names = ", ".join(dict.fromkeys(dtypes.name(dtype) for _, dtype in trials))
    print(f"{case.name:<26}", end="", flush=True)  # a crash or a hang then shows where
    found = [
        f"{dtypes.name(dtype)}, n = {n}: {fault}"
        for n, dtype in trials
        for fault in faults(case, n, dtype, device)
    ]
    print(f"{'FAILED' if found else 'ok':<8}{names}", flush=True)
    for fault in found:
        print(textwrap.indent(fault, "    "))
    return not found
