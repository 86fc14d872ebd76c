import copy
import json
import pickle

import pytest
import torch
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import _utils
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.support import NAN, assert_equal, boxes
from tkernels.compat import torchvision as compat


@pytest.mark.parametrize("prefix", ["", "generalized_", "distance_", "complete_"])
def test_functions(backend, prefix):
    a, b = boxes(6), boxes(6)
    name = f"{prefix}box_iou"
    torch.testing.assert_close(backend(getattr(compat, name), a, b), getattr(ops, name)(a, b))
    if prefix:
        ours, theirs = getattr(compat, f"{name}_loss"), getattr(ops, f"{name}_loss")
        torch.testing.assert_close(backend(ours, a, b, "mean"), theirs(a, b, "mean"))


@pytest.mark.parametrize(
    ("name", "args"),
    [("Matcher", (0.5, 0.2)), ("Matcher", (0.5, 0.2, True)), ("SSDMatcher", (0.5,))],
)
def test_matchers(backend, name, args):
    iou = ops.box_iou(boxes(7), boxes(200))
    stray = torch.cat([iou, torch.zeros(1, 200)])  # a box that overlaps nothing
    for matrix in (iou, stray):
        assert_equal(
            backend(getattr(compat, name)(*args), matrix), getattr(_utils, name)(*args)(matrix)
        )


def test_known_faults_of_the_matcher_can_be_avoided():
    iou = torch.tensor([[0.6, 0.1, NAN], [0, 0, 0]])
    assert compat.Matcher(0.5, 0.4, True)(iou).tolist() == [0, 0, 1]
    assert compat.Matcher(0.5, 0.4, True, force_above=0)(iou).tolist() == [0, -1, -1]
    assert compat.Matcher(0.5, 0.4)(iou[:0]).tolist() == [-1, -1, -1]


def small_backbone(**options):
    return resnet_fpn_backbone(
        backbone_name="resnet18", weights=None, norm_layer=torch.nn.BatchNorm2d, **options
    )


SIZE = {"min_size": 64, "max_size": 64}
MODELS = {
    "retinanet": lambda: detection.RetinaNet(small_backbone(), 91, **SIZE),
    "faster_rcnn": lambda: detection.FasterRCNN(
        small_backbone(), 91, rpn_post_nms_top_n_train=40, box_batch_size_per_image=16, **SIZE
    ),
    "ssd": lambda: detection.ssdlite320_mobilenet_v3_large(weights_backbone=None),
}


def coco_targets(data):
    """Two images' boxes, scaled to 64 pixels, and an image with none."""
    coco = json.loads((data / "coco_boxes.json").read_text())
    targets = []
    for image in coco["images"][1:3]:
        own = [each for each in coco["annotations"] if each["image_id"] == image["id"]]
        xywh = (
            torch.tensor([each["bbox"] for each in own]) * 64 / max(image["width"], image["height"])
        )
        labels = torch.tensor([each["category_id"] for each in own])
        targets.append({"boxes": ops.box_convert(xywh, "xywh", "xyxy"), "labels": labels})
    return [*targets, {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}]


def spy(owner, method, seen, arguments):
    real = getattr(owner, method)

    def watched(*args):
        result = real(*args)
        seen.append(args[-1] if arguments else result)
        return result

    setattr(owner, method, watched)


def training_step(model, images, targets):
    """What was matched, the losses and the gradients."""
    matched = []
    if isinstance(model, detection.FasterRCNN):
        spy(model.rpn, "assign_targets_to_anchors", matched, arguments=False)
        spy(model.roi_heads, "assign_targets_to_proposals", matched, arguments=False)
    else:
        spy(
            model if isinstance(model, detection.ssd.SSD) else model.head,
            "compute_loss",
            matched,
            arguments=True,
        )
    torch.manual_seed(0)  # the samplers draw
    losses = model.to(images[0].device)(images, targets)
    sum(losses.values()).backward()
    return matched, losses, [each.grad for each in model.parameters() if each.grad is not None]


@pytest.mark.parametrize("name", MODELS)
def test_accelerated_models_train_alike(backend, data, name):
    plain = MODELS[name]()
    fast = compat.accelerate(copy.deepcopy(plain))
    images, targets = list(torch.rand(3, 3, 64, 64)), coco_targets(data)
    with torch.backends.cudnn.flags(enabled=False):
        expected = backend(training_step, plain, images, targets)
        actual = backend(training_step, fast, images, targets)
    assert actual[0]
    assert_equal(actual[0], expected[0])
    if backend.name == "cuda":  # torch's own backward kernels add in no fixed order
        torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-2, atol=1e-3)
    else:
        assert_equal(actual[1:], expected[1:])


def test_an_accelerated_model_is_still_the_same_model():
    plain = MODELS["ssd"]()
    model = compat.accelerate(compat.accelerate(copy.deepcopy(plain)), force_above=0)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin) is type(model) is not type(plain)
        assert twin.proposal_matcher.force_above == 0
        assert_equal(twin.state_dict(), plain.state_dict())
    image = [torch.rand(3, 32, 32)]
    flat = [{"boxes": torch.tensor([[1.0, 1, 5, 1]]), "labels": torch.tensor([1])}]
    with pytest.raises(AssertionError, match="positive height and width"):
        model(image, flat)
    with torch.no_grad():
        assert_equal(model.eval()(image), plain.eval()(image))


def test_what_cannot_be_switched_is_refused_and_left_alone():
    with pytest.raises(
        TypeError, match="must be a torchvision RetinaNet, Faster R-CNN or SSD, got Linear"
    ):
        compat.accelerate(torch.nn.Linear(1, 1))
    model = MODELS["faster_rcnn"]()
    model.roi_heads.proposal_matcher = lambda iou: iou.argmax(0)
    with pytest.raises(TypeError, match="matcher of RoIHeads must be Matcher or SSDMatcher"):
        compat.accelerate(model)
    assert type(model.rpn.proposal_matcher) is _utils.Matcher
    model.rpn.assign_targets_to_anchors = lambda anchors, targets: None
    with pytest.raises(TypeError, match="assign_targets_to_anchors must be torchvision's"):
        compat.accelerate(model)
