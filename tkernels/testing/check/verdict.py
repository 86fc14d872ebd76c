"""Runs a case through the kernels and through the reference, and says how they differ."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import dtypes, mode
from tkernels.testing.check.cases import Case
from tkernels.testing.check.inputs import Inputs
from tkernels.tuning.agreement import largest

Outputs = dict[str, Tensor]


def differentiable_inputs(case: Case, inputs: Inputs) -> Inputs:
    return tuple(
        x.detach().requires_grad_(case.differentiable and x.is_floating_point()) for x in inputs
    )


def outputs(run: Callable[..., Any], inputs: Inputs) -> Outputs:
    """The results by name, and the gradient of each input that requires one."""
    result = run(*inputs)
    named = result._asdict() if isinstance(result, tuple) else {"result": result}  # type: ignore[attr-defined]
    first = next(iter(named.values()))
    if wanted := {f"gradient {i}": x for i, x in enumerate(inputs) if x.requires_grad}:
        weights = torch.arange(first.numel(), device=first.device) % 5 - 1.5
        gradients = torch.autograd.grad(first, [*wanted.values()], weights.view_as(first).to(first))
        named.update(zip(wanted, gradients, strict=True))
    return {name: x.detach() for name, x in named.items()}


def differences(case: Case, actual: Outputs, expected: Outputs) -> Iterator[str]:
    """Inexact floats may differ by a few roundings of the largest value in their tensor."""
    for name, theirs in expected.items():
        allowed = 0.0
        inexact = not case.exact or name.startswith("gradient")
        if inexact and theirs.is_floating_point():
            roundings = 2 if theirs.dtype in dtypes.HALVES else 64
            allowed = roundings * torch.finfo(theirs.dtype).eps * largest(theirs)
        try:
            torch.testing.assert_close(
                actual[name].cpu(), theirs.cpu(), rtol=0, atol=allowed, equal_nan=True
            )
        except AssertionError as error:
            yield f"{name}: " + " ".join(str(error).split())


def seeded_inputs(case: Case, n: int, dtype: torch.dtype) -> Inputs:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(n)
        return case.inputs(n, dtype)


def faults(case: Case, n: int, dtype: torch.dtype, device: torch.device) -> list[str]:
    """What is wrong with a case on `device`, in the current mode."""
    inputs = seeded_inputs(case, n, dtype)
    with mode.use(mode.ORDINARY):
        expected = outputs(case.run, differentiable_inputs(case, inputs))
    moved = tuple(x.to(device, copy=True) for x in inputs)
    try:
        actual = outputs(case.run, differentiable_inputs(case, moved))
        pairs = enumerate(zip(moved, inputs, strict=True))
        modified = [f"input {i} was modified" for i, (x, y) in pairs if not x.cpu().equal(y)]
        return [*differences(case, actual, expected), *modified]
    except Exception as error:  # whatever it is, the report should hold it
        return [f"{type(error).__name__}: {error}"]
