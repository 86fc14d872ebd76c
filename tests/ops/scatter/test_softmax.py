"""`scatter_softmax`, `scatter_log_softmax` and `scatter_logsumexp`, against torch on each slot."""

import pytest
import torch

import tkernels
from tests.ops.scatter import serial
from tests.ops.scatter.serial import with_gradients
from tests.sampling import partly_compiled
from tests.support import FLOATS, INF, NAN

FORMS = ["softmax", "log_softmax", "logsumexp"]
forms = pytest.mark.parametrize("form", FORMS)


def ours(form):
    return getattr(tkernels, f"scatter_{form}")


def in_torch(src, index, size, form):
    """In float64, rounded once."""

    def logsumexp(rows):
        return rows.logsumexp(0) if len(rows) else rows.sum(0)

    if form == "logsumexp":
        return serial.per_slot(logsumexp, src.double(), index, size).to(src.dtype)
    return serial.within_slots(getattr(torch, form), src.double(), index).to(src.dtype)


@forms
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_values_and_gradients(backend, form, deterministic):
    src, index = torch.randn(30, 4), torch.randint(6, (30,))
    actual = backend(with_gradients(ours(form)), src, index, 0, 7, deterministic=deterministic)
    torch.testing.assert_close(actual, with_gradients(in_torch)(src, index, 7, form))


@pytest.mark.sweep
@partly_compiled(3, form=FORMS, dtype=FLOATS)
def test_dtypes_along_the_last_axis(backend, form, dtype):
    src, index = (torch.randn(3, 30) * 3 + 1000).to(dtype), torch.randint(6, (30,))
    torch.testing.assert_close(
        backend(ours(form), src, index, -1, 7), in_torch(src.T, index, 7, form).T
    )


@pytest.mark.sweep
def test_a_coarse_logsumexp_still_has_a_fine_gradient(backend):
    src, index = torch.full((3, 4), 512, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.long)
    actual = backend(with_gradients(tkernels.scatter_logsumexp), src, index, 0, 2)
    torch.testing.assert_close(actual, with_gradients(in_torch)(src, index, 2, "logsumexp"))


@forms
def test_extreme_values(backend, form):
    pairs = [[1e30, 1e30], [-1e30, 0], [-INF, 2], [-INF, -INF], [INF, 1], [NAN, 1]]
    src, index = torch.tensor(pairs).view(-1, 1).repeat(1, 4), torch.arange(12) // 2
    expected = in_torch(src, index, 7, form)
    torch.testing.assert_close(backend(ours(form), src, index, 0, 7), expected, equal_nan=True)


def test_minus_infinity_gets_no_gradient_from_logsumexp(backend):
    src = torch.tensor([[-INF], [-INF], [3]]).repeat(1, 4)
    _, grad = backend(with_gradients(tkernels.scatter_logsumexp), src, torch.tensor([0, 1, 1]))
    assert grad.tolist() == [[0] * 4, [0] * 4, [2, 3, 4, -2]]


@pytest.mark.sweep
def test_empty_and_zero_dimensional(backend):
    nothing = torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), 0, 2
    assert backend(tkernels.scatter_softmax, *nothing).shape == (0, 4)
    assert backend(tkernels.scatter_logsumexp, *nothing).tolist() == [[0] * 4] * 2
    assert backend(tkernels.scatter_softmax, torch.tensor(3.0), torch.tensor(1)).tolist() == 1


@forms
def test_second_derivatives(form):
    src, index = torch.randn(2, 5, 2).double().requires_grad_(), torch.randint(3, (2, 5, 1))
    assert torch.autograd.gradcheck(lambda x: ours(form)(x, index, 1, 4), src)
    assert torch.autograd.gradgradcheck(lambda x: ours(form)(x, index, 1, 4), src)


@forms
def test_bad_input(host, form):
    with pytest.raises(TypeError, match=f"scatter_{form}: src must have one of"):
        ours(form)(torch.arange(3), torch.arange(3))
    with pytest.raises(IndexError, match="range"):
        ours(form)(torch.zeros(3), torch.arange(3), 0, 2)


@pytest.mark.interpreted
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("name", "if_skipped"), [("softmax", 0), ("log_softmax", -INF), ("logsumexp", None)]
)
def test_a_skipped_entry_takes_no_part(backend, name, if_skipped, create_graph):
    fn, index = getattr(tkernels, f"scatter_{name}"), torch.tensor([0, -1, 2, 0, 3, 2])
    src, kept = torch.randn(6, 4), torch.tensor([0, 2, 3, 5])
    src[1], src[4] = NAN, INF

    def run(src, index):
        src = src.detach().requires_grad_()
        out = fn(src, index, 0, 3, out_of_range="skip")
        grad = torch.linspace(-1, 2, 4).to(src.device).expand_as(out) * out.detach().exp()
        return out, *torch.autograd.grad(out, src, grad + 1, create_graph=create_graph)

    (out, grad), expected = backend(run, src, index), backend(run, src[kept], index[kept])
    torch.testing.assert_close((out if if_skipped is None else out[kept], grad[kept]), expected)
    assert not grad[[1, 4]].any()
    assert if_skipped is None or (out[[1, 4]] == if_skipped).all()
