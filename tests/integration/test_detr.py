"""A pretrained DETR has the same loss with its SciPy matcher swapped for ours."""

import functools
import json

import pytest
import torch

from tests.compat.detrs import assert_same
from tkernels.compat.transformers import accelerate, restore

MODEL = "facebook/detr-resnet-50"
SIDE = 192


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    try:
        model = transformers.DetrForObjectDetection.from_pretrained(MODEL, auxiliary_loss=True)
    except (OSError, ImportError) as error:
        pytest.skip(f"needs the model {MODEL}: {error}")
    model.model.requires_grad_(False)
    return model.eval()


@pytest.fixture(scope="module")
def batch(data):
    """COCO boxes, from none to the most crowded image's, painted on blank pictures."""
    coco = json.loads((data / "coco_boxes.json").read_text())
    targets = []
    for image in coco["images"]:
        found = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
        box = torch.tensor([each["bbox"] for each in found]).view(-1, 4)
        box = box / torch.tensor([image["width"], image["height"]] * 2)
        box[:, :2] += box[:, 2:] / 2
        labels = torch.tensor([each["category_id"] for each in found]).long()
        targets.append({"boxes": box, "class_labels": labels})
    targets.sort(key=lambda each: len(each["boxes"]))
    nothing = {name: value[:0] for name, value in targets[0].items()}
    targets = [targets[len(targets) // 2], nothing, targets[-1]]

    pixels, colours = torch.zeros(len(targets), 3, SIDE, SIDE), torch.Generator().manual_seed(0)
    for picture, target in zip(pixels, targets, strict=True):
        for x, y, w, h in (target["boxes"] * SIDE).tolist():
            rows, cols = (
                slice(round(y - h / 2), round(y + h / 2)),
                slice(round(x - w / 2), round(x + w / 2)),
            )
            picture[:, rows, cols] = torch.randn(3, 1, 1, generator=colours)
    return pixels, targets


def losses_and_gradients(model, pixels, targets):
    """The gradients are those of both heads, which serve every decoder layer."""
    found = model.to(pixels.device)(pixels, labels=targets)
    heads = [*model.class_labels_classifier.parameters(), *model.bbox_predictor.parameters()]
    return found.loss, found.loss_dict, torch.autograd.grad(found.loss, heads)


@pytest.fixture(scope="module")
def expected(model, batch):
    return losses_and_gradients(model, *batch)


def test_the_losses_and_gradients_are_unchanged(backend, batch, model, expected):
    step = functools.partial(backend, losses_and_gradients, model, *batch)
    try:
        before = step() if backend.name == "cuda" else expected
        accelerate(model)
        after = step()
    finally:
        restore(model).cpu()
    assert before[0].isfinite()
    assert len(before[1]) == 4 * model.config.decoder_layers
    assert_same(after, before)
