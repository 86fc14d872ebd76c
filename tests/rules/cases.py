"""The calls that `tkernels check` makes, as test parameters."""

import pytest
import torch

import tkernels

pytest.importorskip("triton")

from tkernels.testing.check.cases import CASES
from tkernels.testing.check.verdict import differences, differentiable_inputs, outputs

THOROUGH = pytest.mark.thorough
PLAINEST = [case for case in CASES if not case.form]
DEVICES = ["cpu", *[pytest.param("cuda", marks=pytest.mark.cuda)] * torch.cuda.is_available()]


def is_typical(case):
    """All the other elementwise operators are registered and planned as these are."""
    module = getattr(tkernels, case.operator).__module__
    return "elementwise" not in module or case.operator in ("sub", "gt", "quantized_compare")


def is_plain(case):
    return not case.form and is_typical(case)


def share(number, out_of, cases=CASES):
    """The plain cases, and a share of the other forms: `out_of` like tests divide those up."""
    others = [case for case in cases if not is_plain(case)][number::out_of]
    return [case for case in cases if is_plain(case) or case in others]


def each(cases=CASES, quick=lambda case: True):
    """Those that are not `quick` are marked thorough."""
    marked = [pytest.param(x, id=x.name, marks=[] if quick(x) else [THOROUGH]) for x in cases]
    return pytest.mark.parametrize("case", marked)


def make(case, n=13, device="cpu", gradients=True, dtype=None):
    inputs = tuple(x.to(device) for x in case.inputs(n, dtype or case.dtypes[0]))
    return differentiable_inputs(case, inputs) if gradients else inputs


def assert_agrees(case, run, inputs):
    """`run` gives the results and gradients of a plain call."""
    actual, expected = outputs(run, inputs), outputs(case.run, inputs)
    assert actual.keys() == expected.keys()
    assert not list(differences(case, actual, expected))


class Model(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, *inputs):
        return self.case.run(*inputs)
