"""A pretrained DETR has the same loss with its SciPy matcher swapped for ours."""

import json

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tkernels
from tests.support import assert_equal

MODEL = "facebook/detr-resnet-50"
SIDE = 192


def match(matcher, outputs, targets):
    """Each padded target's query. The counts are shapes, so nothing waits for the GPU."""
    box = pad_sequence([each["boxes"] for each in targets], True)
    labels = pad_sequence([each["class_labels"] for each in targets], True)
    real = pad_sequence([torch.ones_like(each["class_labels"]).bool() for each in targets], True)
    queries = outputs["pred_boxes"]
    cost = (
        matcher.bbox_cost * torch.cdist(box, queries, p=1)
        - matcher.class_cost * outputs["logits"].softmax(-1).mT.take_along_dim(labels[..., None], 1)
        - matcher.giou_cost * tkernels.box_iou(box, queries, "cxcywh", mode="giou")
    )
    return tkernels.linear_assignment(cost, row_mask=real).row_to_col


@pytest.fixture(scope="module")
def model():
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    try:
        return transformers.DetrForObjectDetection.from_pretrained(
            MODEL, auxiliary_loss=True
        ).eval()
    except (OSError, ImportError) as error:
        pytest.skip(f"needs the model {MODEL}: {error}")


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


@pytest.fixture(scope="module")
def expected(model, batch):
    with torch.no_grad():
        return model(batch[0], labels=batch[1])


def test_the_loss_is_unchanged(backend, batch, model, expected, monkeypatch):
    from transformers.loss.loss_for_object_detection import HungarianMatcher

    calls = []

    def forward(matcher, outputs, targets):
        calls.append(outputs)
        predictions = {name: outputs[name] for name in ("logits", "pred_boxes")}
        queries = backend(match, matcher, predictions, targets)
        # Pairs in order of query, as SciPy gives them, so that the loss adds in the same order.
        return [
            row[: len(each["boxes"])].sort() for row, each in zip(queries, targets, strict=True)
        ]

    monkeypatch.setattr(HungarianMatcher, "forward", forward)
    with torch.no_grad():
        ours = model(batch[0], labels=batch[1])
    assert len(calls) == model.config.decoder_layers
    assert expected.loss.isfinite()
    assert_equal((ours.loss, ours.loss_dict), (expected.loss, expected.loss_dict))
