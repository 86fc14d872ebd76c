"""Sequences of calls whose sizes wander: the kernels' path gives the CPU's values, or its refusal.

A call leaves templates and memos behind for the next, so faults can hide in the order of calls.
`TKERNELS_WALKS=20` makes twenty full walks of each form. After the first, a call's other sizes are
also near constants, 0 and 1 among them.
"""

import inspect
import os
import random
from collections.abc import Iterator
from typing import NamedTuple

import pytest
import torch

import tkernels
from tests.rules.forms import FORMS, Arguments, Form, constants
from tkernels.runtime import mode
from tkernels.testing.check.verdict import Outputs, differences

WALKS = int(os.environ.get("TKERNELS_WALKS", "1"))
ORDINARY = (2, 3, 5, 6, 7)
each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)


class Refusal(NamedTuple):
    kind: type[Exception]
    message: str


Outcome = Outputs | Refusal


def walk(form: Form, seed: int) -> list[list[int]]:
    """Each size in turn is at each constant, and on either side of it, in a shuffled order."""
    rng = random.Random(f"{form.name} {seed}")
    near = sorted({n + step for n in constants(form.case.operator) for step in (-1, 0, 1)} - {-1})
    others = ORDINARY if seed == 0 else [n for n in near if n <= 17]
    steps = []
    for axis, largest in enumerate(form.largest):
        for size in (n for n in near if n <= largest + 1):
            steps.append([rng.choice(others) for _ in form.largest])
            steps[-1][axis] = size
    rng.shuffle(steps)
    return steps


def misfits(arguments: Arguments) -> Iterator[Arguments]:
    """With one axis of one tensor a little longer or shorter, or with one axis more."""
    for name, x in arguments.items():
        if torch.is_tensor(x) and x.numel():
            for axis, n in enumerate(x.shape):
                for size in (n - 1, n + 1):
                    yield {**arguments, name: x.index_select(axis, torch.arange(size) % n)}
            yield {**arguments, name: torch.stack([x, x], -1)}


def outcome(form: Form, arguments: Arguments, backward: bool, device: torch.device) -> Outcome:
    """The results and gradients by name, from copies of the tensors on `device`."""
    tensors = {
        name: x.to(device, copy=True).requires_grad_(backward and x.is_floating_point())
        for name, x in arguments.items()
        if torch.is_tensor(x)
    }
    written = {"data": tensors["data"].clone()} if form.case.operator == "scatter_nd_" else {}
    try:
        result = getattr(tkernels, form.case.operator)(**arguments | tensors | written)
    except (TypeError, ValueError, IndexError) as error:
        return Refusal(type(error), str(error))
    found = result._asdict() if isinstance(result, tuple) else {"result": result}
    if leaves := {f"gradient of {name}": x for name, x in tensors.items() if x.requires_grad}:
        first = next(iter(found.values()))
        # Not periodic: a softmax's gradient is only noise if each column has one weight.
        weights = torch.randint(-4, 5, first.shape, generator=torch.Generator().manual_seed(0))
        gradients = torch.autograd.grad(first, [*leaves.values()], (weights + 0.5).to(first))
        found.update(zip(leaves, gradients, strict=True))
    return {name: x.detach() for name, x in found.items()}


def compare(kernels, form: Form, arguments: Arguments, backward: bool, compute: bool) -> bool:
    """Whether the CPU refuses the call. Unless `compute`, only then is the other path tried."""
    with mode.use(mode.ORDINARY):
        expected = outcome(form, arguments, backward, torch.device("cpu"))
    is_refused = isinstance(expected, Refusal)
    if is_refused and expected.kind is IndexError:  # a GPU finds a bad index later, and fatally
        return False
    if is_refused or compute:
        call = {name: getattr(x, "shape", x) for name, x in arguments.items()}, backward
        actual = outcome(form, arguments, backward, kernels.device)
        if is_refused or isinstance(actual, Refusal):
            assert (actual if isinstance(actual, Refusal) else "accepted") == expected, call
        else:
            assert actual.keys() == expected.keys(), call
            assert not list(differences(form.case, actual, expected)), call
    return is_refused


def wander(kernels, form: Form, seed: int, computed: int | None) -> None:
    """Computes the first `computed` steps, or all. Every step has misfits, which cost little."""
    torch.manual_seed(seed)
    refused = []
    for number, sizes in enumerate(walk(form, seed)):
        arguments, compute = form.arguments(*sizes), computed is None or number < computed
        for backward in (False, True)[: 1 + form.case.differentiable]:
            refused.append(compare(kernels, form, arguments, backward, compute))
            for misfit in misfits(arguments):
                compare(kernels, form, misfit, backward, compute=False)
    assert sum(refused) < len(refused) / 4, "the form's own calls are refused"


@each_form
def test_a_short_walk(kernels, form):
    wander(kernels, form, seed=0, computed=4)


@pytest.mark.thorough
@each_form
@pytest.mark.parametrize("seed", range(WALKS))
def test_every_constant(kernels, form, seed):
    wander(kernels, form, seed, computed=None)


def test_every_public_operator_has_a_form():
    functions = {name for name in tkernels.__all__ if inspect.isroutine(getattr(tkernels, name))}
    assert {form.case.operator for form in FORMS} == functions - {"explain", "tune"}


def test_constants_are_found_however_they_are_written():
    assert {16, 256} <= constants("add")  # named
    assert {32, 4096, 8192} <= constants("linear_assignment")  # in a tuple, and imported
    assert 512 in constants("gather_scatter")  # in the family that launches it
