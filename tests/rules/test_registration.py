import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import tkernels
from tests.rules.cases import CASES, DEVICES, PLAINEST, each, is_plain, make
from tkernels.testing.check.verdict import outputs


def test_every_public_operator_has_a_case():
    functions = {name for name in tkernels.__all__ if inspect.isroutine(getattr(tkernels, name))}
    assert sorted(case.operator for case in PLAINEST) == sorted(functions - {"explain", "tune"})
    assert len({case.name for case in CASES}) == len(CASES)


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tkernels":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return op(*args, **kwargs or {})


def registered_calls(case, device="cpu"):
    """The torch operators behind a case and its backward pass, with their arguments."""
    inputs = make(case, device=device)
    with OurCalls() as seen:
        outputs(case.run, inputs)
    if case.operator == "scatter_nd_":  # which is another operator when no gradient is needed
        with seen, torch.no_grad():
            case.run(*inputs)
    return seen.calls


def test_the_cases_reach_every_registered_operator():
    reached = {op.name() for case in CASES for op, _ in registered_calls(case)}
    everything = torch._C._dispatch_get_all_op_names()
    assert reached == {name for name in everything if name.startswith("tkernels::")}


@each(quick=is_plain)
@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(case, device):
    calls = registered_calls(case, device)
    assert calls
    for number, (op, args) in enumerate(calls):
        if number == 0 and case.differentiable:
            args = tree_map_only(
                torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()), args
            )
        torch.library.opcheck(op, args)
