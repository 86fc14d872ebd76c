import pytest
import torch
from torchvision.ops import sigmoid_focal_loss

from tests.support import FLOATS, INF, NAN, assert_equal, dtypes, meta, meta_indices
from tkernels import focal_loss


def by_torchvision(logits, labels, **rule):
    targets = labels[..., None] == torch.arange(logits.shape[-1])
    losses = sigmoid_focal_loss(logits, targets.to(logits.dtype), **rule)
    return (losses * (labels != -2)[..., None]).sum((-2, -1))


def both_ways(fn, logits, labels, **rule):
    loss = fn(logits := logits.detach().requires_grad_(), labels, **rule)
    weights = torch.arange(1, loss.numel() + 1).view_as(loss).to(loss)
    return loss.detach(), *torch.autograd.grad(loss, logits, weights)


def check(backend, logits, labels, **rule):
    loss, gradient = backend(both_ways, focal_loss, logits, labels, **rule)
    expected = both_ways(by_torchvision, logits.double(), labels, **rule)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    torch.testing.assert_close(loss, expected[0].to(loss.dtype))
    torch.testing.assert_close(gradient, expected[1].to(logits.dtype))


@pytest.mark.parametrize("shape", [(2, 801, 91), (3, 2000, 1), (1, 2, 3001)])
@pytest.mark.parametrize(
    "rule", [{}, {"alpha": -1, "gamma": 0}, {"alpha": 1, "gamma": 1.5}], ids=str
)
def test_equals_torchvision(backend, shape, rule):
    check(backend, torch.randn(shape) * 3, torch.randint(-2, shape[-1], shape[:-1]), **rule)


@pytest.mark.sweep
@dtypes(FLOATS)
def test_dtypes(backend, dtype):
    check(
        backend, torch.randn(2, 40, 8).to(dtype), torch.randint(-2, 8, (2, 40), dtype=torch.int32)
    )


@pytest.mark.interpreted
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_any_batch_and_classes_first(backend, batch):
    check(backend, torch.randn(*batch, 5, 30).mT, torch.randint(-2, 5, (*batch, 30)))


def test_sure_predictions_keep_their_digits(backend):
    logits = torch.tensor([-20.0, -9, 9, 20, 200]).view(5, 1, 1)
    found = backend(both_ways, focal_loss, logits, torch.full((5, 1), -1))
    x = logits.double().flatten().requires_grad_()
    exact = 0.75 * x.sigmoid() ** 2 * torch.logaddexp(x, 0 * x)
    expected = exact.detach(), *torch.autograd.grad(exact, x, torch.arange(1.0, 6))
    for actual, wanted in zip(found, expected, strict=True):
        torch.testing.assert_close(actual.flatten(), wanted.float(), rtol=1e-6, atol=0)


@pytest.mark.may_launch_nothing
def test_no_classes(backend):
    logits, labels = torch.empty(2, 3, 0), torch.tensor([[-1, -2, -1]] * 2)
    check(backend, logits, labels)
    loss = focal_loss(logits.requires_grad_(), labels)
    assert torch.autograd.grad(loss.sum(), logits, create_graph=True)[0].shape == (2, 3, 0)


def test_an_anchor_that_is_left_out_may_predict_anything(backend):
    logits, labels = torch.tensor([[[NAN, INF, -INF]], [[NAN, 0, 0]]]), torch.tensor([[-2], [1]])
    loss, gradient = backend(both_ways, focal_loss, logits, labels)
    assert_equal((loss, gradient[0]), (torch.tensor([0, NAN]), torch.zeros(1, 3)))


@pytest.mark.parametrize("label", [3, -3])
def test_a_label_that_is_no_class_fails(host, label):
    with pytest.raises((IndexError, RuntimeError), match="focal_loss: labels must be"):
        focal_loss(torch.zeros(2, 2, 3), torch.tensor([[0, 0], [0, label]]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": meta(7)}, ValueError, r"logits must have shape \[..., A, classes\]"),
        ({"logits": meta_indices(9, 7)}, TypeError, "logits must have one of the dtypes"),
        ({"labels": meta(9)}, TypeError, "labels must have one of the dtypes int32, int64"),
        ({"labels": meta_indices(9, 7)}, ValueError, r"labels must have shape \[9\]"),
        ({"alpha": 2}, ValueError, "alpha must be from 0 to 1, or -1, got 2"),
        ({"gamma": NAN}, ValueError, "gamma must be finite and at least 0, got nan"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=f"^focal_loss: {message}"):
        focal_loss(**{"logits": meta(9, 7), "labels": meta_indices(9)} | change)
