import functools

import pytest
import torch
from torchvision import ops

import tkernels
from tests.ops.boxes.definition import overlap
from tests.ops.boxes.test_overlap import MODES, TORCHVISION
from tests.sampling import partly_compiled
from tests.support import assert_equal, boxes

LOSSES = {
    "giou": ops.generalized_box_iou_loss,
    "diou": ops.distance_box_iou_loss,
    "ciou": ops.complete_box_iou_loss,
}


def differentiate(fn, *inputs):
    """The value, and the gradients under an upstream one that differs for every element."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = fn(*inputs)
    upstream = torch.arange(value.numel(), device="cpu").cos().view(value.shape).to(value)
    return value, *torch.autograd.grad(value, inputs, upstream)


def assert_like(backend, ours, theirs, *inputs, **tolerance):
    actual = backend(differentiate, ours, *inputs)
    torch.testing.assert_close(actual, differentiate(theirs, *inputs), **tolerance)


def on_a_grid(n):
    """Boxes with many equal coordinates, touching sides and duplicates: all the kinks."""
    return (torch.randint(0, 3, (n, 2, 2)) + torch.tensor([[0], [1]])).cumsum(1).flatten(1).double()


@pytest.mark.parametrize("mode", TORCHVISION)
def test_pairwise_equals_torchvision(backend, mode):
    ours = functools.partial(tkernels.box_iou, mode=mode)
    # Boxes that only touch are left out: there, torchvision's gradient varies with the version.
    wider = torch.tensor([0, 0, 0.5, 0.5])
    ties = on_a_grid(9) + wider, on_a_grid(70) + wider
    for a, b in [(boxes(9).double(), boxes(70).double()), ties]:
        assert_like(backend, ours, TORCHVISION[mode], a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("mode", LOSSES)
def test_loss_equals_torchvision(backend, mode):
    for a, b in [(boxes(200).double(), boxes(200).double()), (on_a_grid(200), on_a_grid(200))]:
        for scale in (1, 1e-4):  # on tiny boxes eps matters
            ours = functools.partial(tkernels.box_iou_loss, mode=mode)
            assert_like(backend, ours, LOSSES[mode], a * scale, b * scale, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_loss_reductions_in_float32(backend, reduction):
    ours = functools.partial(tkernels.box_iou_loss, reduction=reduction)
    theirs = functools.partial(ops.generalized_box_iou_loss, reduction=reduction)
    assert_like(backend, ours, theirs, boxes(3, 50), boxes(3, 50))


@pytest.mark.parametrize(
    ("mode", "fmt", "offset", "aligned"),
    [
        ("iof", "xyxy", 0, False),
        ("iof", "xywh", 1, True),
        ("giou", "cxcywh", 1, False),
        ("diou", "xywh", 0, True),
    ],
)
def test_against_finite_differences(backend, mode, fmt, offset, aligned):
    inputs = [
        backend.put(ops.box_convert(boxes(4).double(), "xyxy", fmt)).requires_grad_() for _ in "ab"
    ]
    ours = functools.partial(tkernels.box_iou, fmt=fmt, mode=mode, offset=offset, aligned=aligned)
    assert torch.autograd.gradcheck(ours, inputs, fast_mode=True, atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize(
    ("first", "second"), [((2, 1, 3), (2, 5)), ((2,), (1100,)), ((300,), (33,)), ((1,), (1,))]
)
def test_sums_over_broadcast_batches_and_split_partners(backend, first, second):
    assert_like(backend, tkernels.box_iou, ops.box_iou, boxes(*first), boxes(*second))


def test_aligned_broadcast(backend):
    theirs = lambda a, b: ops.generalized_box_iou_loss(a, b.expand_as(a))  # noqa: E731
    assert_like(backend, tkernels.box_iou_loss, theirs, boxes(3, 5), boxes(5))


def test_half_precision_gradients_are_rounded_once(backend):
    a, b = boxes(2).bfloat16(), boxes(1100).bfloat16()
    _, grad, _ = backend(differentiate, tkernels.box_iou, a, b)
    exact = differentiate(tkernels.box_iou, a.float(), b.float())[1]
    assert_equal(grad, exact.bfloat16())


@pytest.mark.parametrize("aligned", [False, True])
def test_only_the_wanted_gradient(backend, aligned):
    a, b = backend.put(boxes(5)).requires_grad_(), backend.put(boxes(5).long())
    tkernels.box_iou(b, a, aligned=aligned).sum().backward()
    matrix = ops.box_iou(b.cpu().float(), a.cpu())
    (expected,) = torch.autograd.grad(matrix.trace() if aligned else matrix.sum(), a)
    torch.testing.assert_close(a.grad, expected)


@pytest.mark.parametrize("mode", MODES)
def test_degenerate_boxes_have_the_same_finite_gradients_everywhere(backend, mode):
    a = torch.tensor([[5.0, 5, 5, 5], [0, 4, 4, 0], [1, 2, 7, 9], [0, 3, 6, 3], [9, 9, 2, 2]])
    ours = functools.partial(tkernels.box_iou, mode=mode, aligned=True)
    pairs = a.repeat(5, 1), a.repeat_interleave(5, 0)
    results = backend(differentiate, ours, *pairs)
    assert all(each.isfinite().all() for each in results)
    torch.testing.assert_close(results, differentiate(lambda a, b: overlap(a, b, mode), *pairs))


@pytest.mark.may_launch_nothing
def test_no_boxes(backend):
    _, grad_a, grad_b = backend(differentiate, tkernels.box_iou, boxes(3), boxes(0))
    assert_equal((grad_a, grad_b), (torch.zeros(3, 4), torch.zeros(0, 4)))
    assert backend(tkernels.box_iou_loss, boxes(0), boxes(0), reduction="mean") == 0


def test_loss_errors():
    with pytest.raises(ValueError, match=r"box_iou_loss: reduction must be one of .* got 'avg'"):
        tkernels.box_iou_loss(boxes(2), boxes(2), reduction="avg")
    with pytest.raises(ValueError, match=r"box_iou_loss: target .* target\[\.\.\., :4\]"):
        tkernels.box_iou_loss(boxes(2), torch.ones(2, 5))


def test_a_vanishing_prediction(backend):
    pred, target = torch.tensor([[0, 0, 1e-20, 1e-20], [1, 1, 9, 9]])
    loss = functools.partial(tkernels.box_iou_loss, mode="ciou")
    expected = torch.tensor([0.0034, 0.0034, -0.0309, -0.0309])
    torch.testing.assert_close(
        backend(differentiate, loss, pred, target)[1], expected, atol=1e-4, rtol=0
    )


@partly_compiled(2, mode=MODES, dtype=[torch.float32, torch.float64])
def test_gradients_are_finite_for_sides_of_every_power_of_ten(backend, mode, dtype):
    lowest = -45 if dtype == torch.float32 else -323
    side = (10 ** torch.arange(lowest, 1, dtype=torch.float64)).to(dtype)[:, None]
    tiny = side * torch.tensor([0, 0, 1, 2])
    others = [side * torch.tensor([0, 0, 3, 1]), torch.tensor([0, 0, 9, 5]).expand_as(tiny)]
    a, b = torch.cat([tiny, tiny]), torch.cat(others)
    for fn in (functools.partial(tkernels.box_iou, aligned=True), tkernels.box_iou_loss):
        found = backend(differentiate, lambda a, b, fn=fn: 65536 * fn(a, b, mode=mode), a, b)
        assert all(x.isfinite().all() for x in found)
