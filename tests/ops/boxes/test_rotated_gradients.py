import pytest
import torch

from tests.ops.boxes.polygons import FIVE, FORMATS, PARTNERS, hard_pairs, in_format, scattered
from tests.ops.boxes.test_rotated import MEASURES
from tests.support import boxes
from tkernels import box_iou, box_iou_loss
from tkernels.runtime import mode as modes

EVERY = [*MEASURES, *((fmt, "probiou") for fmt in FIVE)]


def gradients(fn, a, b, *args, **options):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = fn(a, b, *args, **options)
    weights = torch.arange(out.numel(), device=out.device).view_as(out) % 3 + 1
    return torch.autograd.grad(out, (a, b), weights.to(out))


def near(fmt, *shapes, dtype=torch.float64):
    pair = [in_format(scattered(*shape, extent=20), fmt, dtype) for shape in shapes]
    return [*map(disordered, pair)] if fmt == "xyxyxyxy" else pair


def disordered(rectangles):
    """With their corners moved a little and shuffled. One in three has a corner inside its hull."""
    corners = (rectangles + torch.rand_like(rectangles)).view(-1, 4, 2)
    corners[::3, 0] = corners[::3, 1:].mean(1)
    order = torch.rand(len(corners), 4, 1).argsort(1)
    return corners.take_along_dim(order, 1).view_as(rectangles)


@pytest.mark.parametrize(("fmt", "mode"), EVERY)
def test_against_finite_differences(fmt, mode):
    pair = [x.requires_grad_() for x in near(fmt, (12,), (12,))]
    assert box_iou(*pair, fmt, aligned=True).count_nonzero() > 6
    assert torch.autograd.gradcheck(lambda *x: box_iou_loss(*x, fmt, mode=mode, eps=0.1), pair)
    assert torch.autograd.gradcheck(lambda a, b: box_iou(a[:2], b[:3], fmt, mode=mode), pair)


def compare(kernels, a, b, *args, fn=box_iou, **options):
    with modes.use(modes.ORDINARY):
        expected = gradients(fn, a, b, *args, **options)
    assert all(x.any() for x in expected)
    torch.testing.assert_close(kernels(gradients, fn, a, b, *args, **options), expected)


@pytest.mark.parametrize(("fmt", "mode"), [("xywhr", "iou"), ("cxcywha", "probiou")])
def test_the_kernel_of_a_loss(kernels, fmt, mode):
    compare(kernels, *near(fmt, (70,), (70,), dtype=torch.float32), fmt, fn=box_iou_loss, mode=mode)


@pytest.mark.sweep
@pytest.mark.parametrize(("fmt", "mode"), EVERY)
def test_every_kernel_of_pairs(kernels, fmt, mode):
    compare(kernels, *near(fmt, (37,), (37,)), fmt, mode=mode, aligned=True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fmt", "mode"), [("cxcywhr", "iof"), ("xyxyxyxy", "iou"), ("xywhr", "probiou")]
)
def test_a_box_with_many_partners(kernels, fmt, mode):
    compare(kernels, *near(fmt, (2, 3), (11,), dtype=torch.float32), fmt, mode=mode)


@pytest.mark.interpreted
@pytest.mark.parametrize(("fmt", "mode"), EVERY)
def test_hard_pairs_have_finite_gradients_and_a_copy_has_none(backend, fmt, mode):
    for grad in backend(gradients, box_iou_loss, *hard_pairs(1, fmt), fmt, mode=mode, eps=0):
        assert grad.isfinite().all()
        if mode != "iof":
            assert grad[:, [*PARTNERS].index("copy")].abs().max() <= 1e-6


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_at_angle_0_they_are_the_upright_ones_ties_included(mode):
    a, b = (boxes(2, 300).double() / 20).round()
    a, b = (torch.cat([x[:, :2], x[:, 2:] - x[:, :2]], 1) for x in (a, b))
    expected = gradients(box_iou, a, b, "xywh", mode=mode, aligned=True)
    a, b = (torch.nn.functional.pad(x, (0, 1)) for x in (a, b))
    actual = gradients(box_iou, a, b, "xywhr", mode=mode, aligned=True)
    torch.testing.assert_close([x[:, :4] for x in actual], expected)


@pytest.mark.parametrize("fmt", FORMATS)
def test_descent_finds_the_target(fmt):
    target = scattered(20)
    guess = target + torch.randn_like(target) * torch.tensor([1, 1, 0.5, 0.5, 0.1])
    guess, target = in_format(guess, fmt).requires_grad_(), in_format(target, fmt)
    optimizer = torch.optim.Adam([guess], 0.3 if fmt != "cxcywha" else 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := box_iou_loss(guess, target, fmt, mode="iou", reduction="mean")).backward()
        optimizer.step()
        schedule.step()
    assert loss < 0.02
