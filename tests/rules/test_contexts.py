import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from tests.rules.cases import CASES, DEVICES, PLAINEST, assert_agrees, each, make, share
from tkernels.testing.check.verdict import differences, outputs

pytestmark = pytest.mark.parametrize("device", DEVICES)
DIFFERENTIABLE = [case for case in CASES if case.differentiable]


@each(share(0, 3))
def test_autocast_changes_nothing(case, device):
    def run(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return case.run(*inputs)

    assert_agrees(case, run, make(case, device=device))


@each(share(1, 3))
def test_inference_mode(case, device):
    def run(*inputs):
        with torch.inference_mode():
            return case.run(*(x.clone() for x in inputs))

    assert_agrees(case, run, make(case, device=device, gradients=False))


@each()
def test_meta_tensors_describe_results_and_gradients(case, device):
    def layouts(on):
        found = outputs(case.run, make(case, device=on))
        assert all(x.device.type == on for x in found.values())
        return {name: (x.shape, x.dtype, x.stride()) for name, x in found.items()}

    assert layouts("meta") == layouts(device)


@each()
def test_gradients_flow_only_where_promised(case, device):
    inputs = make(case._replace(differentiable=True), device=device)
    if case.form in ("out", "into"):
        with pytest.raises(RuntimeError, match="gradient"):
            case.run(*inputs)
    else:
        assert tree_leaves(case.run(*inputs))[0].requires_grad == case.differentiable


@each(share(2, 3))
def test_other_defaults_for_new_tensors_change_nothing(case, device):
    def run(*inputs):
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                return case.run(*inputs)
        finally:
            torch.set_default_dtype(torch.float32)

    assert_agrees(case, run, make(case, device=device))


def test_threads_call_at_once(device):
    work = [[(case, make(case, n, device)) for case in PLAINEST] for n in (13, 13, 14, 15)]
    together = threading.Barrier(len(work))

    def run(calls):
        together.wait()
        return [outputs(case.run, inputs) for case, inputs in calls]

    with ThreadPoolExecutor(len(work)) as pool:
        results = list(pool.map(run, work))
    for calls, found in zip(work, results, strict=True):
        for (case, inputs), actual in zip(calls, found, strict=True):
            assert not list(differences(case, actual, outputs(case.run, inputs)))


def of_the_first(case, device):
    """A float64 input, and the case's first result as a function of it."""
    x, *rest = make(case, 5, device, gradients=False, dtype=torch.float64)
    return x, lambda x: tree_leaves(case.run(x, *rest))[0]


def is_product(case):
    return case.operator.startswith("scatter") and case.form == "mul"


def right_or_refused(refusal, attempt, expected):
    """Refused with these words, or right if there are none."""
    if refusal:
        with pytest.raises(NotImplementedError, match=refusal):
            attempt()
    else:
        torch.testing.assert_close(attempt(), expected())


@each(share(0, 3, DIFFERENTIABLE))
def test_forward_mode_is_refused(case, device):
    x, fn = of_the_first(case, device)
    refusal = "forward-mode differentiation is not supported"
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match=refusal):
        fn(forward_ad.make_dual(x, torch.rand_like(x)))
    with pytest.raises(NotImplementedError, match=refusal):
        torch.func.jvp(fn, (x,), (torch.rand_like(x),))


@each(DIFFERENTIABLE)
def test_func_grad_is_right_or_refused(case, device):
    x, fn = of_the_first(case, device)
    right_or_refused(
        is_product(case) and "no second derivative",
        lambda: torch.func.grad(lambda x: fn(x).square().sum())(x),
        lambda: torch.autograd.grad(fn(x.requires_grad_()).square().sum(), x)[0],
    )


@each(DIFFERENTIABLE)
def test_second_derivatives_are_right_or_refused(case, device):
    x, fn = of_the_first(case, device)
    x, direction = (x + torch.rand_like(x) / 8).requires_grad_(), torch.rand_like(x)  # no ties

    def slope(x, **options):
        return torch.autograd.grad(fn(x).square().sum(), x, **options)[0]

    def curvature():
        first = slope(x, create_graph=True)
        return torch.autograd.grad(first, x, direction)[0] if first.requires_grad else 0 * x

    def by_differences():
        return (slope(x + 1e-6 * direction) - slope(x - 1e-6 * direction)) / 2e-6

    refusal = is_product(case) and "no second derivative"
    if case.operator.startswith("box_iou"):
        refusal = "second derivatives are not supported"
    right_or_refused(refusal, lambda: curvature().float(), lambda: by_differences().float())


@each([case for case in CASES if case.form not in ("out", "into")])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(case, device):
    batch = [make(case, device=device, gradients=False) for _ in range(3)]
    stacked = [torch.stack(each) for each in zip(*batch, strict=True)]
    one_by_one = zip(*(tree_leaves(case.run(*inputs)) for inputs in batch), strict=True)
    torch.testing.assert_close(
        tree_leaves(torch.vmap(case.run)(*stacked)), [torch.stack(each) for each in one_by_one]
    )
