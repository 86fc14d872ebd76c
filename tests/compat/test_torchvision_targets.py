"""Stock against accelerated, over the targets and precisions that users bring."""

import copy
import functools
import itertools

import pytest
import torch
from torchvision import tv_tensors

from tests.compat import detectors, habits
from tests.compat.detectors import CLASSES, FAMILIES, SIZES, assert_close, train
from tests.support import INF, dtypes
from tkernels.compat.torchvision import accelerate

DENSE = ["retinanet", "retinanet_v2", "fcos", "ssd"]
EMPTY = {
    "plain": (torch.zeros(0, 4), torch.zeros(0).long()),
    "from NumPy": (torch.zeros(0, 4).double(), torch.zeros(0).long()),
    "integer boxes": (torch.zeros(0, 4).long(), torch.zeros(0).long()),
    "float labels": (torch.zeros(0, 4), torch.tensor([])),
    "a column of labels": (torch.zeros(0, 4), torch.zeros(0, 1).long()),
    "a spare label": (torch.zeros(0, 4), torch.zeros(1, 1).long()),
}
NOT_IN_TORCHVISION = {
    "retinanet": ["float labels", "a column of labels", "a spare label"],
    "fcos": ["from NumPy", "float labels", "a spare label"],
    "ssd": ["float labels", "a column of labels", "a spare label"],
    "faster_rcnn": ["float labels"],
}


@functools.cache
def pair(name):
    """Accelerated, with torchvision's rule for a box that overlaps no anchor, and stock."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        plain = detectors.build(name)
    return accelerate(copy.deepcopy(plain), force_above=-INF), plain


def targets(counts, empty="plain", boxes=torch.float32, labels=torch.int64):
    return [
        {
            "boxes": (habits.awkward_boxes(n) * torch.tensor([width, height] * 2)).to(boxes),
            "labels": torch.randint(1, CLASSES, (n,), dtype=labels),
        }
        if n
        else dict(zip(("boxes", "labels"), EMPTY[empty], strict=True))
        for n, (height, width) in zip(counts, SIZES, strict=True)
    ]


def compare(name, given):
    """A loss may be narrower than torchvision's, which an empty float64 tensor widens."""
    images = detectors.images()
    with torch.random.fork_rng([]):  # `train` sets the seed
        found = [train(model, images, given) for model in pair(name)]
    assert_close(*(({k: x.float() for k, x in losses.items()}, rest) for losses, rest in found))


@pytest.mark.parametrize(
    ("name", "form"),
    [(x, y) for x, y in itertools.product(FAMILIES, EMPTY) if y not in NOT_IN_TORCHVISION[x]],
)
def test_an_image_without_objects(name, form):
    for counts in habits.PLACES:
        compare(name, targets(counts, form))


@pytest.mark.parametrize("name", FAMILIES)
def test_other_types_of_boxes_and_labels(name):
    counts = 5, 2, 6
    if name != "fcos":  # which takes only boxes of its own dtype
        compare(name, targets(counts, boxes=torch.float64))
    if name in ("retinanet", "fcos"):  # the others take no other labels
        compare(name, targets(counts, labels=torch.int32))
    whole, wrapped = targets(counts), targets(counts)
    for each, other, size in zip(whole, wrapped, SIZES, strict=True):
        each["boxes"] = each["boxes"].long() + torch.tensor([0, 0, 1, 1])
        other["boxes"] = tv_tensors.BoundingBoxes(other["boxes"], format="XYXY", canvas_size=size)
    compare(name, whole)
    compare(name, tuple(wrapped))


@pytest.mark.parametrize("name", ["retinanet", "fcos"])
def test_negative_labels(name):
    given = targets((9, 2, 6))
    given[0]["labels"] -= CLASSES
    compare(name, given)


@pytest.mark.parametrize("name", ["retinanet", "fcos"])
def test_a_label_beyond_the_classes_is_refused(name):
    given = targets((9, 2, 6))
    given[0]["labels"][:] = CLASSES
    with pytest.raises(IndexError, match=f"{CLASSES}"):
        train(pair(name)[0], detectors.images(), given)


def test_fcos_prefers_the_smaller_of_two_float16_boxes():
    """torchvision's own score overflows there, so the right loss is that of float32 boxes."""
    boxes, found = torch.tensor([[4.0, 4, 44, 44], [12, 12, 36, 36]]), []
    images = detectors.images()
    for model, dtype in zip(copy.deepcopy(pair("fcos")), (torch.half, torch.float), strict=True):
        model.transform._skip_resize = True
        found.append(
            model.train()(images, [{"boxes": boxes.to(dtype), "labels": torch.arange(2)}] * 3)
        )
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", DENSE)
@dtypes([torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("spread", [1, 30])
def test_half_precision_and_saturated_logits(name, dtype, spread):
    """The head's outputs are rounded as by autocast. The right loss is that of their values."""

    def losses(model, widened):
        def rounded(head, maps, outputs):
            outputs["cls_logits"] = outputs["cls_logits"] * spread
            return {key: x.to(dtype).to(widened) for key, x in outputs.items()}

        for part in (model.backbone, model.head):  # the CPU is slow at half-precision convolutions
            part.forward = torch.autocast("cpu", enabled=False)(part.forward)
        model.head.register_forward_hook(rounded)
        with torch.autocast("cpu", dtype, enabled=widened != torch.float32):
            return train(model, images, given)

    images, given = detectors.images(), targets((5, 0, 6))
    fast, plain = copy.deepcopy(pair(name))
    (actual, gradients), (expected, _) = losses(fast, dtype), losses(plain, torch.float32)
    error = max(100 * torch.finfo().eps, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual, expected, rtol=error, atol=0)
    assert all(each.isfinite().all() for each in gradients)


@pytest.mark.parametrize("name", ["retinanet", "ssd", "faster_rcnn"])
def test_a_box_that_overlaps_no_anchor_changes_no_match(backend, name):
    plain, images = copy.deepcopy(pair(name)[1]), detectors.images()
    usual = targets((0, 3, 2))
    strayed = copy.deepcopy(usual)
    far = {"boxes": torch.tensor([[5000.0, 5000, 5010, 5010]]), "labels": torch.tensor([1])}
    strayed[2] = {key: torch.cat([usual[2][key], far[key]]) for key in far}

    def loss(model, images, given):
        torch.manual_seed(0)
        losses = model.to(images[0].device).train()(images, given)
        return losses["loss_objectness" if name == "faster_rcnn" else "bbox_regression"]

    right, faulty = (backend(loss, plain, images, given) for given in (usual, strayed))
    torch.testing.assert_close(backend(loss, accelerate(plain), images, strayed), right)
    assert not torch.isclose(faulty, right)
    accelerate(plain, force_above=-INF)
    torch.testing.assert_close(backend(loss, plain, images, strayed), faulty)
