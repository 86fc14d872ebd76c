"""Which sizes and dtypes each case is tried on, and its line in the report."""

import textwrap

import torch

from tkernels.runtime import dtypes
from tkernels.testing.check.cases import CASES, Case
from tkernels.testing.check.verdict import faults

_SMALL, _LARGE = 37, 20_011  # less than a tile, and many tiles with a partial one


def trials_of(case: Case, large: bool, full: bool) -> list[tuple[int, torch.dtype]]:
    """The sizes and dtypes to try a case on.

    Most of the time goes to compiling, so the rarer dtypes are shared out among operators.
    """
    sizes = [_SMALL, min(_LARGE, case.largest)] if large else [_SMALL]
    if full:
        return [(n, dtype) for dtype in case.dtypes for n in sizes]
    usual, *others = case.dtypes
    second = [] if case.form else [(_SMALL, others[CASES.index(case) % len(others)])]
    return [(sizes[-1], usual), *second]


def passes(case: Case, device: torch.device, large: bool, full: bool) -> bool:
    trials = trials_of(case, large, full)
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
