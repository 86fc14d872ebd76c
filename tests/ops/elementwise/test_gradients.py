import pytest
import torch

import tkernels
from tests.ops.boxes.test_gradients import differentiate
from tests.ops.elementwise.test_values import OTHERS, function
from tests.support import assert_equal

DIFFERENTIABLE = [*OTHERS, "div:trunc", "div:floor", "remainder", "fmod"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_torchs(backend, name):
    """Broadcast both ways, with ties, zeros and negative values."""
    a, b = torch.tensor([[0.0], [2], [-3], [0.7]]), torch.tensor([0.0, 2, -1.5]).double()
    ours, theirs = function(tkernels, name), function(torch, name)
    if name == "atan2":
        a[0] = 1  # at the origin, torch's gradient varies with the version
    torch.testing.assert_close(
        backend(differentiate, ours, a, b), differentiate(theirs, a, b), equal_nan=True
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "pow"])
def test_numbers_on_either_side(backend, name):
    x, ours, theirs = torch.rand(5) + 0.5, getattr(tkernels, name), getattr(torch, name)
    torch.testing.assert_close(
        backend(differentiate, lambda x: ours(x, 2), x), differentiate(lambda x: theirs(x, 2), x)
    )
    torch.testing.assert_close(
        backend(differentiate, lambda x: ours(2, x), x), differentiate(lambda x: theirs(2, x), x)
    )


def test_alpha_and_half_precision(backend):
    a, b = torch.rand(4, 3).bfloat16(), torch.rand(3).bfloat16()
    _, *actual = backend(differentiate, lambda a, b: tkernels.sub(a, b, alpha=2), a, b)
    torch.testing.assert_close(actual, differentiate(lambda a, b: a.sub(b, alpha=2), a, b)[1:])


@pytest.mark.parametrize("name", ["mul", "div"])
def test_second_derivatives(backend, name):
    inputs = [backend.put(torch.rand(2).double() + 1).requires_grad_() for _ in "ab"]
    assert torch.autograd.gradgradcheck(getattr(tkernels, name), inputs, fast_mode=True)


def test_no_more_is_saved_than_torch_saves(backend):
    x = backend.put(torch.ones(2)).requires_grad_()
    y = x * 1
    result = tkernels.add(tkernels.mul(y, 3), y)
    y.add_(1)
    result.sum().backward()
    assert_equal(x.grad, torch.full_like(x, 4))
