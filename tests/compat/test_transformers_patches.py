"""A part of a DETR's loss that the user has changed runs as it was written, and the log says so."""

import functools
import logging
import re

import pytest
import torch

from perf.workloads.detr import evaluate, with_gradients
from tests.compat.detrs import arguments, assert_same, batch, build, step, stock_and_ours
from tests.compat.habits import edit_source
from tkernels.compat.transformers import accelerate, parts

pytest.importorskip("transformers")

from transformers import image_transforms
from transformers.loss import loss_d_fine as d_fine
from transformers.loss import loss_deformable_detr as deformable
from transformers.loss import loss_for_object_detection as detr
from transformers.loss import loss_grounding_dino as grounding_dino
from transformers.loss import loss_lw_detr as rf_detr
from transformers.loss import loss_rt_detr as rt_detr
from transformers.loss import loss_utils

COUNTS = 9, 0, 7, 11


@pytest.fixture
def left(caplog):
    """A function that gives the parts which the log last named as not switched."""
    parts._logged.clear()
    caplog.set_level(logging.INFO, "tkernels.compat.transformers")
    return lambda: re.findall(r"; left (.*)", caplog.text)[-1]


def in_order(matcher, outputs, targets):
    return [(torch.arange(len(each["boxes"])),) * 2 for each in targets]


def one_query_for_several(matcher, outputs, targets, group_detr=1):
    rows = (torch.arange(len(each["boxes"])) for each in targets)
    return [(each // 2, each) for each in rows]


def with_the_first_target_only(criterion, outputs, targets):
    first = [{key: x[:1] for key, x in each.items()} for each in targets]
    return criterion.loss_boxes(outputs, first, criterion.matcher(outputs, first), 1)


def with_edits_between_calls(criterion, outputs, targets):
    indices = criterion.matcher(outputs, targets)
    before = criterion.loss_boxes(outputs, targets, indices, 1)
    indices[0] = indices[0][0].flip(0), indices[0][1]
    return before | {"loss_giou": criterion.loss_boxes(outputs, targets, indices, 1)["loss_giou"]}


def on_the_host(criterion, outputs, targets, indices, num_boxes):
    """It relies on what the stock criterion passes."""
    assert type(num_boxes) is float
    total = sum(int((queries.numpy() * rows.numpy()).sum()) for queries, rows in indices)
    return {"loss_ce": outputs["logits"].mean() * total / num_boxes}


def matching_again(criterion, outputs, targets, indices, num_boxes):
    indices = criterion.matcher(outputs, targets, 1)
    return {"loss_ce": criterion.loss_boxes(outputs, targets, indices, 3)["loss_giou"]}


def with_cooler_logits(criterion, loss, outputs, targets, indices, num_boxes):
    outputs = outputs | {"logits": outputs["logits"] / 2}
    return getattr(criterion, f"loss_{loss}")(outputs, targets, indices, num_boxes)


def with_another_temperature(criterion, loss, *given):
    if loss == "local":
        return criterion.loss_local(*given, T=2)
    return rt_detr.RTDetrLoss.get_loss(criterion, loss, *given)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def backwards(criterion, indices):
    images = [torch.full_like(queries, image) for image, (queries, _) in enumerate(indices)]
    return torch.cat(images), torch.cat([queries.flip(0) for queries, _ in indices])


def first_group_only(meta, targets):
    counts = (len(each["boxes"]) for each in targets)
    return [(x[:n], torch.arange(n)) for x, n in zip(meta["dn_positive_idx"], counts, strict=True)]


class WithItsOwnMatching(detr.ImageLoss):
    def __init__(self, **options):
        super().__init__(**options)
        self.matcher.forward = functools.partial(in_order, None)


OTHER_MATCHER = deformable.DeformableDetrHungarianMatcher.forward
WORST = functools.partial(detr.linear_sum_assignment, maximize=True)
OVERLAPS = "matcher, loss_boxes"

# The loss, the patch, and what must then be left to the stock code.
PATCHES = {
    "matcher": ("detr", (detr.HungarianMatcher, "forward", in_order), "matcher"),
    "other matcher": ("detr", (detr.HungarianMatcher, "forward", OTHER_MATCHER), "matcher"),
    "solver": ("detr", (detr, "linear_sum_assignment", WORST), "matcher"),
    "subclass": ("detr", (detr, "ImageLoss", WithItsOwnMatching), "matcher"),
    "loop": ("detr", (detr.ImageLoss, "forward", with_the_first_target_only), "matcher"),
    "editing loop": ("detr", (detr.ImageLoss, "forward", with_edits_between_calls), "matcher"),
    "get_loss": ("detr", (detr.ImageLoss, "get_loss", with_cooler_logits), "matcher"),
    "temperature": ("d-fine", (d_fine.DFineLoss, "get_loss", with_another_temperature), "matcher"),
    "overlap": ("detr", (detr, "generalized_box_iou", doubled(detr.generalized_box_iou)), OVERLAPS),
    "area": ("detr", (detr, "box_area", lambda boxes: 1 + 9 * boxes[:, 0]), OVERLAPS),
    "format": (
        "detr",
        (image_transforms, "_center_to_corners_format_torch", lambda x: x.sort(-1).values),
        OVERLAPS,
    ),
    "term": ("detr", (detr.ImageLoss, "loss_labels", on_the_host), "loss_labels"),
    "term that matches": (
        "rf-detr",
        (rf_detr.LwDetrImageLoss, "loss_labels", matching_again),
        "loss_labels",
    ),
    "torch's loss": (
        "detr",
        (torch.nn.functional, "cross_entropy", doubled(torch.nn.functional.cross_entropy)),
        "loss_labels",
    ),
    "focal": (
        "deformable-detr",
        (deformable, "sigmoid_focal_loss", doubled(deformable.sigmoid_focal_loss)),
        "loss_labels",
    ),
    "helper": (
        "grounding-dino",
        (detr.ImageLoss, "_get_source_permutation_idx", backwards),
        "loss_labels, loss_boxes",
    ),
    "bins": (
        "d-fine",
        (d_fine, "weighting_function", doubled(d_fine.weighting_function)),
        "loss_local",
    ),
    "denoising": (
        "rt-detr",
        (rt_detr.RTDetrLoss, "get_cdn_matched_indices", staticmethod(first_group_only)),
        "nothing",
    ),
    **{
        f"many to one, {name}": (name, (matcher, "forward", one_query_for_several), "matcher")
        for name, matcher in {
            "d-fine": rt_detr.RTDetrHungarianMatcher,
            "rf-detr": rf_detr.LwDetrHungarianMatcher,
            "grounding-dino": grounding_dino.GroundingDinoHungarianMatcher,
        }.items()
    },
}


@pytest.mark.parametrize("case", PATCHES)
def test_a_patch_after_accelerate_is_honoured(monkeypatch, caplog, left, case):
    name, patch, theirs = PATCHES[case]
    (stock, ours), given = stock_and_ours(name), arguments(name, COUNTS)
    before = evaluate(ours, given)[0]
    assert left() == "nothing"
    monkeypatch.setattr(*patch)
    expected = with_gradients(stock, given)
    assert not expected[0].isclose(before, rtol=1e-4)
    assert_same(with_gradients(ours, given), expected)
    assert left() == theirs
    assert ("has been changed" in caplog.text) == (theirs != "nothing")


@pytest.mark.parametrize(
    ("name", "module", "cls", "old", "new", "theirs"),
    [
        ("deformable-detr", deformable, "DeformableDetrHungarianMatcher", "0.25", "0.5", "matcher"),
        ("detr", detr, "HungarianMatcher", "-generalized_", "-0.5 * generalized_", "matcher"),
        ("deformable-detr", deformable, "DeformableDetrImageLoss", "a=2", "a=3", "loss_labels"),
        ("rf-detr", rf_detr, "LwDetrImageLoss", "prob.pow(g", "prob.detach().pow(g", "loss_labels"),
        ("d-fine", d_fine, "DFineLoss", "T=5", "T=4", "loss_local"),
        (
            "grounding-dino",
            grounding_dino,
            "GroundingDinoImageLoss",
            "i > 0",
            "i > 1",
            "loss_labels",
        ),
        ("rt-detr", rt_detr, "RTDetrLoss", "min=1).item()", "min=99).item()", "nothing"),
    ],
)
def test_an_edit_of_the_source_is_honoured(
    monkeypatch, caplog, left, name, module, cls, old, new, theirs
):
    (stock, ours), given = stock_and_ours(name), arguments(name, COUNTS)
    edit_source(monkeypatch, module, cls, old, new)
    assert_same(with_gradients(ours, given), with_gradients(stock, given))
    assert left() == theirs
    assert ("differs from ours on a trial scene" in caplog.text) == (theirs != "nothing")


@pytest.mark.parametrize("when", ["pre_", ""])
def test_a_hook_on_the_matcher_is_honoured(when):
    def hook(module, args, indices=None):
        if not isinstance(module, detr.HungarianMatcher):
            return None
        if indices:
            return [(queries.flip(0), rows) for queries, rows in indices]
        return args[0] | {"pred_boxes": args[0]["pred_boxes"].flip(1)}, args[1]

    (stock, ours), given = stock_and_ours("detr"), arguments("detr", COUNTS)
    before = evaluate(ours, given)[0]
    with getattr(torch.nn.modules.module, f"register_module_forward_{when}hook")(hook):
        expected = with_gradients(stock, given)
        assert_same(with_gradients(ours, given), expected)
    assert expected[0] > 1.01 * before


def test_indices_beyond_an_images_own_targets_are_refused(monkeypatch):
    def beyond(matcher, outputs, targets):
        return [(torch.tensor([0]), torch.tensor([2]))] * len(targets)

    monkeypatch.setattr(detr.HungarianMatcher, "forward", beyond)
    with pytest.raises(IndexError, match="a matcher's indices must be those of an image's"):
        evaluate(stock_and_ours("detr")[1], arguments("detr", (2, 5)))


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        ("d-fine", "DFineLoss: switched matcher, loss_labels_vfl, loss_boxes, loss_local; left no"),
        ("deimv2", "switched loss_boxes, loss_local; left matcher, loss_labels_mal"),
        ("rf-detr-masks", "loss_boxes, loss_cardinality; left matcher, loss_masks"),
    ],
)
@pytest.mark.usefixtures("left")
def test_the_log_names_the_parts_once(caplog, kind, line):
    model, inputs = accelerate(build(kind)), batch(kind)
    for _ in range(2):
        step(model, inputs)
    (record,) = (x for x in caplog.records if x.name.startswith("tkernels"))
    assert line in record.getMessage()


def test_a_loss_that_is_registered_after_accelerate_is_used(monkeypatch):
    _, ours = stock_and_ours("detr")
    monkeypatch.setitem(loss_utils.LOSS_MAPPING, ours.loss_type, abs)
    assert ours.loss_function(-3) == 3
