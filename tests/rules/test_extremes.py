"""Every operator on seeded inputs with extreme values among them, and on empty ones."""

import pytest
import torch

from tests.rules.cases import CASES, each, is_plain, is_typical, make
from tests.support import INF, NAN
from tkernels.runtime import mode
from tkernels.testing.check.verdict import differences, differentiable_inputs, outputs

EXTREMES = {
    "infinite": (INF, -INF),
    "nan": (NAN,),
    "zero": (0.0, -0.0),
    "denormal": (1e-41, -3e-42),
}


def spoiled(x, values):
    """One value in eight is replaced."""
    if not x.is_floating_point():
        return x
    picks = torch.tensor(values)[torch.randint(len(values), x.shape)]
    return picks.where(torch.rand(x.shape) < 1 / 8, x)


def on_both(kernels, case, inputs):
    inputs = differentiable_inputs(case, inputs)
    with mode.use(mode.ORDINARY):
        expected = outputs(case.run, inputs)
    return kernels(lambda *x: outputs(case.run, x), *inputs), expected


def where_promised(case, kind, actual, expected):
    """Without what the docs leave open."""
    for name, x in actual.items():
        y = expected[name]
        if case.operator == "linear_assignment":  # equal optima
            x, y = (z.nan_to_num(0, 2**20, -(2**20)).sum(-1) for z in (x, y))
            if name != "col_scores":
                continue
        elif "scatter" in case.operator and x.is_floating_point():  # atomic sums flush
            x, y = (z.masked_fill(z.abs() < 1e-38, 0) for z in (x, y))
        elif case.operator.startswith("box_iou") and kind == "infinite" and name != "result":
            x, y = (z.masked_fill(x.isnan() | y.isnan(), 0) for z in (x, y))
        yield (name, x), (name, y)


@each([case for case in CASES if case.dtypes[0].is_floating_point and is_typical(case)], is_plain)
@pytest.mark.parametrize("kind", EXTREMES)
def test_kernels_agree_with_the_cpu_path(kernels, case, kind):
    for seed in range(3):
        torch.manual_seed(seed)
        inputs = tuple(spoiled(x, EXTREMES[kind]) for x in make(case, gradients=False))
        pairs = where_promised(case, kind, *on_both(kernels, case, inputs))
        actual, expected = map(dict, zip(*pairs, strict=True))
        assert not list(differences(case, actual, expected)), seed


@each([case for case in CASES if is_typical(case)])
@pytest.mark.may_launch_nothing
def test_empty_input_goes_through_backward(kernels, case):
    actual, expected = on_both(kernels, case, make(case, 0, gradients=False))
    with mode.use(mode.ORDINARY):
        assert actual.keys() == outputs(case.run, make(case)).keys()
    assert not list(differences(case, actual, expected))
