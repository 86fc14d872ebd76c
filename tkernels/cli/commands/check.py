"""Run every operator and its gradient on the GPU against the reference, and print a report.

Without a GPU the same kernels run on small inputs in Triton's interpreter. With --compiled
their compiled code runs on the CPU, on large inputs too.
"""

import argparse
import fnmatch
import sys
import time
from collections.abc import Sequence

from tkernels.cli import CommandError, add_compiled_flag, environment, kernel_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "operators", nargs="*", metavar="OPERATOR", help="names, with wildcards; default: all"
    )
    parser.add_argument(
        "--full", action="store_true", help="every dtype of every form, which takes far longer"
    )
    parser.add_argument("--small", action="store_true", help="leave out the large inputs")
    parser.add_argument(
        "--jobs", type=int, help="processes that compile the kernels first; default: by the cores"
    )
    add_compiled_flag(parser)


def run(args: argparse.Namespace) -> int:
    start = time.monotonic()
    with kernel_backend(args.compiled) as (device, description, is_fast, _):
        if description is None:
            raise CommandError("Triton is not installed, so there are no kernels to check")
        from tkernels.testing.check.cases import CASES
        from tkernels.testing.check.report import passes

        chosen = _select([*dict.fromkeys(case.operator for case in CASES)], args.operators)
        cases = [case for case in CASES if case.operator in chosen]
        print(*environment.versions(), *environment.gpus(), sep="\n")
        print(f"\nChecking on {description}\n", flush=True)
        large = is_fast and not args.small
        if is_fast and sys.platform == "linux":  # the interpreter compiles nothing
            from tkernels.testing.check.ahead import compile_ahead

            compile_ahead(cases, device, large=large, full=args.full, jobs=args.jobs)
        failed = [case.name for case in cases if not passes(case, device, large, args.full)]
    print(
        f"\n{len(cases) - len(failed)} of {len(cases)} passed in {time.monotonic() - start:.0f} s"
    )
    if failed:
        print(f"Failed: {', '.join(failed)}")
        if device.type != "cpu":
            print("A CUDA error fails all that follow it: check those again by name.")
    return 1 if failed else 0


def _select(operators: Sequence[str], patterns: Sequence[str]) -> set[str]:
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (matched := fnmatch.filter(operators, pattern)):
            raise CommandError(f"no operator matches {pattern!r}; they are {', '.join(operators)}")
        chosen.update(matched)
    return chosen
