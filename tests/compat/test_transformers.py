"""The loss of each kind of DETR, on given predictions, before and after `accelerate`."""

import copy
import pickle
import types

import pytest
import torch

from tests.support import NAN, assert_equal
from tkernels.compat.transformers import accelerate, restore

transformers = pytest.importorskip("transformers")

LAYERS, QUERIES, CLASSES = 3, 12, 5
SMALL = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": LAYERS,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "num_queries": QUERIES,
    "num_labels": CLASSES,
    "auxiliary_loss": True,
}
KINDS = {
    "detr": ("Detr", {"class_cost": 2}),
    "detr-last-layer": ("Detr", {"auxiliary_loss": False}),
    "deformable": ("DeformableDetr", {}),
    "rt-detr": ("RTDetr", {"matcher_alpha": 0.4, "num_denoising": 8}),
    "rt-detr-softmax": ("RTDetr", {"use_focal_loss": False}),
}


def build(kind):
    name, options = KINDS[kind]
    stages = {
        "embedding_size": 8,
        "hidden_sizes": [8] * 4,
        "depths": [1] * 4,
        "layer_type": "basic",
    }
    backbone = transformers.ResNetConfig(**stages, out_indices=[2, 3, 4])
    if name == "RTDetr":
        options = {**options, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    config = getattr(transformers, f"{name}Config")(backbone_config=backbone, **SMALL | options)
    model = getattr(transformers, f"{name}ForObjectDetection")(config)
    for each in model.parameters():  # fresh heads predict one box for all queries, which would tie
        each.data += torch.randn_like(each) / 10
    return model


def batch(counts=(3, 0, QUERIES + 2)):
    targets = [
        {"boxes": 0.1 + torch.rand(n, 4) / 2, "class_labels": torch.randint(CLASSES, (n,))}
        for n in counts
    ]
    return torch.randn(len(counts), 3, 64, 64), targets


def step(model, pixels, targets):
    torch.manual_seed(0)  # dropout and denoising draw
    found = model.to(pixels.device)(pixels, labels=targets)
    weights = [each for each in model.parameters() if each.requires_grad]
    return (
        found.loss,
        found.loss_dict,
        torch.autograd.grad(found.loss, weights, materialize_grads=True),
    )


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_gradients_are_the_same(backend, kind):
    plain, inputs = build(kind), batch()
    fast = accelerate(copy.deepcopy(plain))
    actual, expected = (backend(step, model, *inputs) for model in (fast, plain))
    assert expected[0].isfinite()
    compared = 2 if backend.name == "cuda" else 3  # torch's backward adds in no fixed order there
    assert_equal(actual[:compared], expected[:compared])
    if backend.name != "reference":
        assert [each.name for each in backend.launches].count("hungarian_kernel") == 1


@pytest.mark.parametrize("kind", ["detr", "rt-detr"])
def test_a_batch_with_no_targets(kind):
    plain, inputs = build(kind), batch((0, 0))
    assert_equal(step(accelerate(copy.deepcopy(plain)), *inputs), step(plain, *inputs))


@pytest.mark.parametrize("switch", [restore, accelerate])
def test_nan_is_noticed_as_it_was(switch):
    model, (_, targets) = switch(build("detr-last-layer")), batch((2, 3))

    def loss(logits, boxes):
        return model.loss_function(logits, targets, "cpu", boxes, model.config)[0]

    logits, boxes = torch.randn(2, QUERIES, CLASSES + 1), torch.rand(2, QUERIES, 4)
    assert loss(logits.index_fill(0, torch.tensor(1), NAN), boxes).isnan()
    boxes[1, 7, 0] = NAN  # one query, which the optimum could do without
    with pytest.raises(ValueError, match="corner"):
        loss(logits, boxes)


@pytest.mark.parametrize("name", ["ForSegmentationLoss", "DeformableDetrForSegmentationLoss"])
def test_segmentation_losses_whose_matchers_are_both_the_plain_one(name):
    model, (_, targets) = build("detr-last-layer"), batch((4, 7))
    model.loss_function = stock = getattr(transformers.loss.loss_utils, name)
    model.config.focal_alpha = 0.25
    for each in targets:
        each["masks"] = torch.rand(len(each["boxes"]), 8, 8)
    logits, boxes = torch.randn(2, QUERIES, CLASSES + 1) * 3, torch.rand(2, QUERIES, 4)
    given = logits, targets, "cpu", boxes, torch.randn(2, QUERIES, 8, 8), model.config
    assert_equal(accelerate(model).loss_function(*given)[:2], stock(*given)[:2])
    assert restore(model).loss_function is stock


def test_a_matcher_that_has_been_patched_is_still_used(monkeypatch):
    def in_order(matcher, outputs, targets):
        return [(torch.arange(len(each["boxes"])),) * 2 for each in targets]

    plain, inputs = build("detr"), batch((2, 3))
    fast = accelerate(copy.deepcopy(plain))
    stock = transformers.loss.loss_for_object_detection.HungarianMatcher
    monkeypatch.setattr(stock, "forward", in_order)
    assert_equal(step(fast, *inputs), step(plain, *inputs))


def test_copies_stay_accelerated_and_restore_undoes_it():
    plain = build("deformable")
    fast = accelerate(torch.nn.Sequential(accelerate(copy.deepcopy(plain))))[0]
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert type(twin.loss_function) is type(fast.loss_function) is not type(plain.loss_function)
        assert_equal(twin.state_dict(), plain.state_dict())
        assert restore(twin).loss_function is plain.loss_function
        assert vars(twin).keys() == vars(plain).keys()


def test_refusals():
    with pytest.raises(TypeError, match="DETR or RT-DETR, got Linear"):
        accelerate(torch.nn.Linear(1, 1))
    model = build("detr")
    stock = model.loss_function
    model.loss_function = torch.nn.functional.l1_loss
    with pytest.raises(TypeError, match="got DetrForObjectDetection with the loss l1_loss"):
        accelerate(model)

    rewritten = types.FunctionType(
        (lambda logits: None).__code__, stock.__globals__, stock.__name__
    )
    model.loss_function = rewritten
    with pytest.raises(TypeError, match=r"release of transformers, \w+ must use ImageLoss"):
        accelerate(model)
    assert model.loss_function is rewritten
