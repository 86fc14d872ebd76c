"""The loss of each kind of DETR, on given predictions, before and after `accelerate`."""

import copy
import functools
import importlib
import itertools
import pickle
import types

import pytest
import torch

from tests.compat import habits
from tests.compat.habits import edit_source, reloaded
from tests.support import NAN, assert_equal, dtypes
from tkernels.compat.transformers import _log_once, accelerate, restore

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


def before_each_matcher(function):
    """A context in which `function` sees each matcher's arguments, and may return others."""

    def hook(module, args):
        return function(*args) if type(module).__name__.endswith("Matcher") else None

    return torch.nn.modules.module.register_module_forward_pre_hook(hook)


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_gradients_are_the_same(backend, kind):
    plain, inputs = build(kind), batch()
    fast = accelerate(copy.deepcopy(plain))
    actual, shapes = backend(step, fast, *inputs), set()
    with before_each_matcher(lambda layer, targets: shapes.add(layer["logits"].shape)):
        expected = backend(step, plain, *inputs)
    assert expected[0].isfinite()
    compared = 2 if backend.name == "cuda" else 3  # torch's backward adds in no fixed order there
    assert_equal(actual[:compared], expected[:compared])
    if backend.name != "reference":
        # One, except that transformers 5.17 leaves RT-DETR's denoising queries in its last layer.
        assert [each.name for each in backend.launches].count("hungarian_kernel") == len(shapes)


@pytest.mark.parametrize("kind", ["detr", "rt-detr"])
def test_a_batch_with_no_targets(kind):
    plain, inputs = build(kind), batch((0, 0))
    assert_equal(step(accelerate(copy.deepcopy(plain)), *inputs), step(plain, *inputs))


@functools.cache
def losses_of(kind):
    """The stock loss function, the accelerated one, and their configuration."""
    model = build(kind)
    return model.loss_function, accelerate(model).loss_function, model.config


def loss_terms(function, config, logits, boxes, targets):
    """Of `[layers + 1, B, queries, ...]`, in the arguments of each kind of DETR."""
    layers = {"outputs_class": logits[1:], "outputs_coord": boxes[1:]}
    if config.model_type == "rt_detr":
        layers = {name: x.transpose(0, 1) for name, x in layers.items()}
        layers |= {"enc_topk_logits": logits[0], "enc_topk_bboxes": boxes[0]}
    return function(logits[-1], targets, logits.device, boxes[-1], config, **layers)[1]


@pytest.mark.parametrize("kind", ["detr", "deformable", "rt-detr", "rt-detr-softmax"])
@dtypes([torch.float32, torch.float16, torch.bfloat16])
def test_what_users_pass(backend, kind, dtype):
    """Half-precision predictions come from autocast. Their right match is that of their values."""
    stock, ours, config = losses_of(kind)
    forms = itertools.product(habits.EMPTY_BOXES, habits.PLACES)
    for number, (shape, counts) in enumerate(forms):
        if not any(counts) and shape == (0,):
            continue  # transformers takes this form only beside an image that has boxes
        targets = [
            {
                "boxes": habits.centred(habits.awkward_boxes(n)) if n else torch.zeros(shape),
                "class_labels": torch.randint(CLASSES, (n,)),
            }
            for n in counts
        ]
        size = LAYERS + 1, len(counts), QUERIES
        logits = torch.randn(*size, CLASSES + (kind == "detr")) * (2, 12)[number % 2]
        given = logits.to(dtype), (0.05 + 0.9 * torch.rand(*size, 4)).to(dtype), targets
        with torch.autocast(backend.device.type, dtype, enabled=dtype != torch.float32):
            actual = backend(loss_terms, ours, config, *given)
            with before_each_matcher(in_float32):
                assert_equal(actual, backend(loss_terms, stock, config, *given))


def in_float32(layer, targets):
    return {name: layer[name].float() for name in ("logits", "pred_boxes")}, targets


@pytest.mark.parametrize("kind", ["detr", "deformable", "rt-detr"])
def test_a_first_image_whose_boxes_are_a_flat_empty_tensor(backend, kind):
    plain, (pixels, targets) = build(kind), batch((0, 3))
    targets[0]["boxes"] = torch.tensor([])
    models = accelerate(copy.deepcopy(plain)), plain
    assert_equal(*(backend(step, model, pixels, targets)[:2] for model in models))


@pytest.mark.parametrize("kind", ["deformable", "rt-detr"])
def test_a_saturated_half_precision_logit_does_not_win_the_match(backend, kind):
    _, ours, config = losses_of(kind)
    target = torch.tensor([[0.3, 0.3, 0.2, 0.2]])
    boxes = torch.tensor([*target.tolist(), [0.8, 0.8, 0.1, 0.1]]).expand(LAYERS + 1, 1, 2, 4)
    logits = torch.tensor([[3.0], [9]]).expand(LAYERS + 1, 1, 2, CLASSES).half()
    targets = [{"boxes": target, "class_labels": torch.tensor([0])}]
    assert backend(loss_terms, ours, config, logits, boxes, targets)["loss_bbox"] == 0


def test_layers_with_other_numbers_of_queries():
    (stock, ours, config), (_, targets) = losses_of("detr"), batch()
    last, earlier = (
        (torch.randn(*size, CLASSES + 1), torch.rand(*size, 4))
        for size in ((3, QUERIES + 5), (LAYERS, 3, QUERIES))
    )
    given = last[0], targets, "cpu", last[1], config, *earlier
    assert_equal(ours(*given)[:2], stock(*given)[:2])


@pytest.mark.parametrize("switch", [restore, accelerate])
def test_nan_is_noticed_as_it_was(switch):
    model, (_, targets) = switch(build("detr-last-layer")), batch((2, 3))

    def loss(logits, boxes):
        return model.loss_function(logits, targets, "cpu", boxes, model.config)[0]

    logits, boxes = torch.randn(2, QUERIES, CLASSES + 1), torch.rand(2, QUERIES, 4)
    if switch is accelerate:  # the stock matcher of transformers 5.17 raises SciPy's error instead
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


def in_order(matcher, outputs, targets):
    return [(torch.arange(len(each["boxes"])),) * 2 for each in targets]


def with_the_first_target_only(criterion, outputs, targets):
    pairs = criterion.matcher(
        outputs, [{key: x[:1] for key, x in each.items()} for each in targets]
    )
    return criterion.loss_boxes(outputs, targets, pairs, 1)


def patched_modules():
    detr, deformable = (
        importlib.import_module(f"transformers.loss.loss_{name}")
        for name in ("for_object_detection", "deformable_detr")
    )
    corners, solve = (
        importlib.import_module("transformers.image_transforms"),
        detr.linear_sum_assignment,
    )
    other_class = deformable.DeformableDetrHungarianMatcher
    return {
        "matcher": (detr.HungarianMatcher, "forward", in_order),
        "other matcher": (detr.HungarianMatcher, "forward", other_class.forward),
        "criterion": (detr.ImageLoss, "forward", with_the_first_target_only),
        "overlap": (detr, "generalized_box_iou", lambda a, b: 9 * detr.box_iou(a, b)[1]),
        "area": (detr, "box_area", lambda boxes: 1 + 9 * boxes[:, 0]),
        "format": (corners, "_center_to_corners_format_torch", lambda x: x.sort(-1).values),
        "solver": (detr, "linear_sum_assignment", functools.partial(solve, maximize=True)),
    }


@pytest.mark.parametrize("patch", list(patched_modules()))
def test_a_patch_after_accelerate_is_honoured(monkeypatch, patch):
    plain, (_, targets) = build("detr-last-layer"), batch((9, 7, 11))
    fast = accelerate(copy.deepcopy(plain))
    logits, boxes = 3 * torch.randn(3, QUERIES, CLASSES + 1), torch.rand(3, QUERIES, 4)
    given = logits, targets, "cpu", boxes, plain.config
    before = fast.loss_function(*given)[0]
    monkeypatch.setattr(*patched_modules()[patch])
    assert fast.loss_function(*given)[0] == plain.loss_function(*given)[0] != before


def test_a_loss_that_is_registered_after_accelerate_is_used(monkeypatch):
    model = accelerate(build("detr-last-layer"))
    monkeypatch.setitem(transformers.loss.loss_utils.LOSS_MAPPING, model.loss_type, abs)
    assert model.loss_function(-3) == 3


@pytest.mark.parametrize(
    ("stock", "edited"), [("0.25", "0.5"), ("-generalized_", "-0.5 * generalized_")]
)
def test_an_edit_of_the_matchers_source_is_honoured(monkeypatch, caplog, stock, edited):
    plain, inputs = build("deformable"), batch((9, 7))
    module = transformers.loss.loss_deformable_detr
    edit_source(monkeypatch, module, "DeformableDetrHungarianMatcher", stock, edited)
    _log_once.cache_clear()
    assert_equal(step(accelerate(copy.deepcopy(plain)), *inputs), step(plain, *inputs))
    assert "other matches than ours on a trial scene" in caplog.text


def test_a_checkpoint_is_the_stock_models():
    plain = build("detr-last-layer")
    assert reloaded(accelerate(copy.deepcopy(plain))).loss_function is plain.loss_function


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
