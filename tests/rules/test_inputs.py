"""Every operator's kernels on awkward tensors, against the CPU path on ordinary ones."""

import pytest
import torch

from tests.rules.cases import CASES, each, is_plain, is_typical, make
from tkernels.runtime import mode
from tkernels.testing.check.verdict import differences, differentiable_inputs, outputs

pytestmark = pytest.mark.sweep
TYPICAL = [*filter(is_typical, CASES)]


def check(kernels, case, inputs):
    with mode.use(mode.ORDINARY):
        dense = tuple(x.contiguous() for x in inputs)
        expected = outputs(case.run, differentiable_inputs(case, dense))
    actual = outputs(case.run, differentiable_inputs(case, tuple(map(kernels.put, inputs))))
    assert not list(differences(case, actual, expected))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if is_plain(case) else pytest.mark.interpreted)
        for case in TYPICAL
    ],
)
def test_reversed_axes_with_gaps_and_no_alignment(kernels, case):
    def scrambled(x):
        order = list(reversed(range(x.dim())))
        room = torch.empty_permuted([2 * n + 1 for n in x.shape], order, dtype=x.dtype)
        return room[(slice(1, None, 2),) * x.dim()].copy_(x)

    check(kernels, case, [scrambled(x) for x in make(case, gradients=False)])


@pytest.mark.interpreted
@each(TYPICAL)
def test_expanded_values(kernels, case):
    first, *rest = make(case, gradients=False)
    check(kernels, case, [first[:1].expand_as(first), *rest])


@pytest.mark.interpreted
@each(TYPICAL)
def test_next_to_nothing(kernels, case):
    """Nothing at all is in `test_extremes.py`."""
    check(kernels, case, make(case, 1, gradients=False))
