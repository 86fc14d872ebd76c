"""An accelerated detector against the stock one."""

import copy
import inspect
import pickle
import sys
from functools import partial

import pytest
import torch
from torch import distributed
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import _utils, retinanet

import tkernels
from tests.compat import detectors
from tests.compat.detectors import FAMILIES, assert_close, detect, train
from tests.compat.habits import reloaded
from tests.support import INF, NAN, assert_equal, dtypes
from tkernels.compat.torchvision import Matcher, SSDMatcher, accelerate, detections, restore

DENSE = [name for name in detectors.MODELS if "rcnn" not in name]


@pytest.fixture(autouse=True)
def _batched_proposals(monkeypatch):
    """As on a GPU. The differential tests leave them to torchvision, as the CPU does."""
    monkeypatch.setattr(detections, "takes_cpu_path", lambda boxes: False)


def pair(name):
    plain = detectors.build(name)
    return plain, accelerate(copy.deepcopy(plain))


def in_dtype(dtype, models, images, targets):
    targets = [{**each, "boxes": each["boxes"].to(dtype)} for each in targets]
    return [model.to(dtype) for model in models], [x.to(dtype) for x in images], targets


@pytest.mark.parametrize("name", detectors.MODELS)
@dtypes([torch.float32, torch.float64])
def test_losses_and_gradients_are_the_same(data, name, dtype):
    models, *batch = in_dtype(dtype, pair(name), detectors.images(), detectors.targets(data, name))
    expected, actual = (train(model, *batch) for model in models)
    assert list(actual[0]) == list(expected[0])
    assert all(loss > 0 for loss in expected[0].values())
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["retinanet", "fcos", *list(detectors.MODELS)[5:]])
def test_detections_are_the_same(name):
    images = detectors.images()
    expected, actual = (detect(model, images) for model in pair(name))
    assert [list(each) for each in actual] == [list(each) for each in expected]
    assert all(len(each["boxes"]) > 3 for each in expected)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_through_the_kernels(kernels, generated, name):
    """On a GPU the network's own kernels add in no fixed order, which float64 makes harmless."""
    dtype = torch.float64 if kernels.name == "cuda" else torch.float32
    batch = detectors.images(), detectors.targets(generated)
    (plain, fast), images, targets = in_dtype(dtype, pair(name), *batch)
    assert_close(kernels(train, fast, images, targets), kernels(train, plain, images, targets))
    found = [kernels(detect, model, images) for model in (fast, plain)]
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)
    assert len({each.name for each in kernels.launches}) >= 5


@pytest.mark.parametrize("name", FAMILIES)
def test_no_boxes_in_the_batch_and_no_detections(generated, name):
    models, images = pair(name), detectors.images()
    empty = detectors.targets(generated)[-1:] * 3
    assert_close(*(train(model, images, empty) for model in models))
    for model in models:
        getattr(model, "roi_heads", model).score_thresh = 1.0
    assert_equal(*(detect(model, images) for model in models))
    if name == "faster_rcnn":
        for model in models:
            model.rpn.score_thresh = 2.0
        assert_equal(*(detect(model, images) for model in models))


@pytest.mark.parametrize("name", FAMILIES)
def test_under_autocast(generated, name):
    batch = detectors.images(), detectors.targets(generated)
    with torch.autocast("cpu", torch.bfloat16):
        (expected, _), (actual, gradients) = (train(model, *batch) for model in pair(name))
        found = [detect(model, batch[0])[0] for model in pair(name)]
    assert all(each.isfinite().all() for each in gradients)
    assert [x.dtype for x in found[0].values()] == [x.dtype for x in found[1].values()]
    if name != "faster_rcnn":  # whose proposals tie in bfloat16, and are then sampled differently
        torch.testing.assert_close(actual, expected, rtol=2e-2, atol=0)


@pytest.mark.parametrize("name", DENSE)
def test_what_the_background_predicts_for_boxes_is_never_used(generated, name):
    def spoil(head, maps, outputs):
        outputs["bbox_regression"][-1] = NAN  # the image with no boxes

    models, batch = pair(name), (detectors.images(), detectors.targets(generated))
    for model in models:
        model.head.register_forward_hook(spoil)
    (expected, _), (actual, gradients) = (train(model, *batch) for model in models)
    torch.testing.assert_close(actual, expected)
    assert all(each.isfinite().all() for each in gradients)


class NoBlockingCopy(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs := kwargs or {}))
        if func in (torch.tensor, torch.as_tensor, torch.Tensor.to) and result.is_meta:
            assert kwargs.get("non_blocking") or getattr(args[0], "is_meta", False), func
        return result


@pytest.mark.parametrize("name", DENSE)
def test_training_reads_no_value_and_makes_no_copy_that_waits(generated, name):
    batch = detectors.images(), detectors.targets(generated)
    batch = tree_map_only(torch.Tensor, lambda x: x.to("meta"), batch)
    plain, fast = (model.to("meta") for model in pair(name))
    fast(*batch)  # which sends the anchors
    with NoBlockingCopy():
        sum(fast(*batch).values()).backward()
        with pytest.raises(AssertionError, match="as_tensor"):
            plain(*batch)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (torch.tensor([[1.0, 1, 5, 1]]), "positive height and width.* at index 1"),
        (torch.ones(1, 5), r"tensor of shape \[N, 4\]"),
        ([[1, 1, 5, 5]], "of type Tensor"),
    ],
)
def test_bad_boxes_fail_in_torchvisions_words(generated, name, boxes, message):
    targets = detectors.targets(generated)
    targets[1] = {"boxes": boxes, "labels": torch.tensor([1])}
    with pytest.raises(AssertionError, match=message):
        accelerate(detectors.build(name))(detectors.images(), targets)


@pytest.mark.parametrize("name", FAMILIES)
def test_copies_stay_accelerated_and_restore_undoes_it(generated, name):
    def classes(model):
        parts = [
            getattr(x, y, x) for x in model.modules() for y in ("box_coder", "proposal_matcher")
        ]
        return [*map(type, model.modules()), *map(type, parts)]

    plain, fast = pair(name)
    accelerate(torch.nn.Sequential(fast), force_above=0)
    batch = detectors.images(), detectors.targets(generated)
    expected = train(fast, *batch)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert classes(twin) == classes(fast) != classes(plain)
        assert_equal(twin.state_dict(), plain.state_dict())
        assert_equal(train(twin, *batch), expected)
        assert restore(restore(twin)) is twin
        assert classes(twin) == classes(plain)
        assert b"tkernels" not in pickle.dumps(twin)
        assert_equal(train(twin, *batch), train(plain, *batch))


def test_distributed_data_parallel(generated, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        plain = detectors.build("retinanet")
        fast = accelerate(torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain)))
        images, targets = detectors.images(), detectors.targets(generated)
        for batch in (targets[-1:] * 3, targets):  # DDP fails if the first leaves a weight unused
            torch.manual_seed(0)
            fast.zero_grad()
            sum((losses := fast(images, batch)).values()).backward()
        assert_close((losses, [x.grad for x in fast.parameters()]), train(plain, images, targets))
    finally:
        distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_of_the_stock_code_and_so_holds_for_other_images():
    class Boxes(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model.eval()

        def forward(self, image):
            return self.model([image])[0]["boxes"]

    plain, fast = map(Boxes, pair("retinanet"))
    first, second = torch.rand(3, 64, 64), torch.rand(3, 50, 70)
    traced = torch.jit.trace(fast, first, check_trace=False)
    assert "tkernels::" not in str(traced.inlined_graph)
    torch.testing.assert_close(traced(second), plain(second))


@pytest.mark.thorough
def test_under_torch_compile(generated):
    plain, fast = pair("ssd")
    images, targets = detectors.images(), detectors.targets(generated)
    accelerate(fast, force_above=-INF)  # reversed, the targets have boxes outside their images
    compiled = torch.compile(fast, backend="aot_eager")
    for batch in (targets, targets[::-1]):
        assert_close(train(compiled, images, batch), train(plain, images, batch))
    torch.testing.assert_close(detect(compiled, images), detect(plain, images))


@pytest.mark.parametrize("name", FAMILIES)
def test_more_candidates_than_nms_takes_are_left_to_torchvision(monkeypatch, name):
    monkeypatch.setattr(detections, "MAX_NMS_BOXES", 10)
    monkeypatch.delattr(tkernels, "nms")
    images = detectors.images()
    torch.testing.assert_close(
        *(detect(model, images) for model in pair(name)), rtol=1e-5, atol=1e-4
    )


def test_what_a_user_has_overridden_stays_theirs(generated, caplog):
    class Doubled(retinanet.RetinaNetClassificationHead):
        def compute_loss(self, *args):
            return 2 * super().compute_loss(*args)

    plain = detectors.build("retinanet")
    plain.head.classification_head.__class__ = Doubled
    plain.transform.normalize = torch.neg
    fast, batch = (
        accelerate(copy.deepcopy(plain)),
        (detectors.images(), detectors.targets(generated)),
    )
    assert_close(train(fast, *batch), train(plain, *batch))
    assert [each.split(",")[0] for each in caplog.messages] == [
        "Doubled keeps its own compute_loss",
        "GeneralizedRCNNTransform keeps its own normalize",
    ]


def class_agnostic(boxes, scores, idxs, threshold):
    return ops.nms(boxes, scores, threshold)


def squared_iou(a, b):
    return ops.box_iou(a, b) ** 2


def fixed_default_boxes(grid_sizes, image_size, dtype):
    count = 4 * sum(height * width for height, width in grid_sizes)
    return 0.1 + torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) / 2


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "patch"),
    [
        ("retinanet", retinanet, "sigmoid_focal_loss", partial(ops.sigmoid_focal_loss, gamma=1)),
        ("retinanet", retinanet.RetinaNetRegressionHead, "compute_loss", lambda *a: a[3][0].mean()),
        ("fcos", detection.fcos, "generalized_box_iou_loss", ops.distance_box_iou_loss),
        ("ssd", "transform", "normalize", torch.neg),
        ("ssd", ops.boxes, "batched_nms", class_agnostic),
        ("faster_rcnn", ops.boxes, "batched_nms", class_agnostic),
        ("ssd", ops.boxes, "nms", lambda boxes, scores, threshold: scores.argsort(descending=True)),
        ("ssd", "anchor_generator", "_grid_default_boxes", fixed_default_boxes),
        ("ssd", "anchor_generator", "_wh_pairs", [torch.full((4, 2), 0.3) + torch.eye(4, 2)] * 3),
        ("ssd", ops.boxes, "box_iou", squared_iou),
        ("ssd", _utils.Matcher, "__call__", lambda matcher, iou: iou.argmax(0)),
        ("retinanet", ops.boxes, "box_area", lambda x, **_: 2 * (x[:, 2:] - x[:, :2]).prod(1)),
        ("retinanet", _utils.Matcher, "set_low_quality_matches_", lambda *_: None),
        ("retinanet", "", "proposal_matcher", lambda iou: iou.argmax(0)),
        ("retinanet", "", "proposal_matcher", _utils.Matcher(0.2, 0.1)),
        ("retinanet", "head.classification_head", "BETWEEN_THRESHOLDS", -1),
        ("retinanet", torch.nn.functional, "l1_loss", torch.nn.functional.mse_loss),
        ("faster_rcnn", "rpn", "box_similarity", squared_iou),
    ],
)
def test_a_patch_after_accelerate_is_honoured(
    generated, monkeypatch, name, owner, attribute, patch
):
    def results(model):
        return train(model, images, targets)[0], detect(model, images)

    models, images, targets = pair(name), detectors.images(), detectors.targets(generated)
    before = results(models[1])
    for model in models:
        part = model.get_submodule(owner) if isinstance(owner, str) else owner
        monkeypatch.setattr(part, attribute, patch)
    expected, actual = map(results, models)
    with pytest.raises(AssertionError, match=r"not close|not equal|do not match"):
        torch.testing.assert_close(before, expected, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_label_with_no_box(generated, name):
    """FCOS alone does not take one in an empty image."""
    images, targets = detectors.images()[::-1], detectors.targets(generated)[::-1]
    spare = targets[name == "fcos"]
    spare["labels"] = torch.cat([spare["labels"], torch.tensor([0])])
    assert_close(*(train(model, images, targets) for model in pair(name)))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("most", [None, -1])
def test_uncapped_detections_that_are_edited_in_place(name, most):
    def edited(model):
        getattr(model, "roi_heads", model).detections_per_img = most
        found = model.eval()(images)
        found[0]["boxes"][:, 2:] -= found[0]["boxes"][:, :2]
        found[0]["scores"] *= 100
        return found

    images = detectors.images()
    torch.testing.assert_close(*map(edited, pair(name)), rtol=1e-5, atol=1e-4)


@pytest.mark.thorough
def test_the_parts_that_compile_whole_still_do():
    def boxes(model, image):
        batch, _ = model.transform([image])
        maps = list(model.backbone(batch.tensors).values())
        codes, (anchors,) = model.head(maps)["bbox_regression"], model.anchor_generator(batch, maps)
        return model.box_coder.decode_single(codes[0], anchors)

    (plain, fast), image = pair("retinanet"), torch.rand(3, 64, 64)
    compiled = torch.compile(boxes, backend="eager", fullgraph=True)
    assert_equal(compiled(fast.eval(), image), boxes(plain.eval(), image))


def test_what_cannot_be_switched_is_refused_and_left_alone(monkeypatch):
    for switch in (accelerate, restore):
        with pytest.raises(TypeError, match="RetinaNet, FCOS, SSD or R-CNN, got Linear"):
            switch(torch.nn.Linear(1, 1))
    model = detectors.build("faster_rcnn")
    with monkeypatch.context() as patch:
        method, other = type(model.roi_heads).postprocess_detections, lambda self, logits: None
        patch.setattr(method, "__signature__", inspect.signature(other), raising=False)
        with pytest.raises(
            TypeError, match=r"this release .*detections must take .* got \(logits\)"
        ):
            accelerate(model)
    with pytest.raises(ValueError, match="accelerate: force_above must"):
        accelerate(model, force_above=NAN)
    assert b"tkernels" not in pickle.dumps(model)


class Generous(_utils.Matcher):
    def __call__(self, iou):
        return super().__call__(2 * iou)


def test_a_matcher_of_the_users_stays_and_the_rest_is_switched(generated, caplog):
    plain = detectors.build("faster_rcnn")
    plain.roi_heads.proposal_matcher = Generous(0.5, 0.3)
    plain.rpn.proposal_matcher = Matcher(0.7, 0.3, True, force_above=0.6)
    fast = accelerate(copy.deepcopy(plain))
    batch = detectors.images(), detectors.targets(generated)
    assert_close(train(fast, *batch), train(plain, *batch))
    assert [x.split(",")[0] for x in caplog.messages] == ["RoIHeads keeps its own proposal_matcher"]
    assert restore(fast).rpn.proposal_matcher.force_above == 0.6


def test_nothing_in_a_stock_model_is_taken_for_a_patch(caplog):
    for name in detectors.MODELS:
        accelerate(detectors.MODELS[name]())
    assert caplog.messages == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_is_the_stock_models(generated, name):
    (plain, fast), batch = pair(name), (detectors.images(), detectors.targets(generated))
    switched = [type(each) for each in fast.modules()]
    assert_equal(train(reloaded(fast), *batch), train(plain, *batch))
    assert [type(each) for each in fast.modules()] == switched


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_names_the_way_out():
    fast = accelerate(detectors.build("ssd"))
    for model in (fast, torch.nn.Sequential(fast), fast.transform):
        with pytest.raises(TypeError, match=r"must not be accelerated\. Call `restore`"):
            torch.jit.script(model)
    image = torch.rand(3, 9, 9)
    expected = fast.transform([image])[0].tensors
    assert_equal(torch.jit.script(restore(fast).transform)([image])[0].tensors, expected)


def test_restore_undoes_a_pickle_in_which_the_matcher_is_ours():
    model = accelerate(detectors.build("ssd"))
    del model._force_above
    model.proposal_matcher = SSDMatcher(0.4)
    assert type(restore(model).proposal_matcher) is _utils.SSDMatcher
    assert model.proposal_matcher.high_threshold == 0.4


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("_RetinaNet", detection.RetinaNet),
        ("_SSD", detection.ssd.SSD),
        ("_RegionProposals", detection.rpn.RegionProposalNetwork),
        ("_RoIHeads", detection.roi_heads.RoIHeads),
    ],
)
def test_the_names_in_released_pickles_still_load(name, original):
    ours = "ctkernels.compat.torchvision.models\n"
    stored = f"{ours}_blank\n({ours}{name}\nc{original.__module__}\n{original.__name__}\ntR."
    part = pickle.loads(stored.encode())
    assert isinstance(part, original)
    (replaced,) = part.replaces
    assert getattr(type(part), replaced) is not getattr(original, replaced)
