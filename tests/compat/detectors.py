"""torchvision's detectors around a tiny backbone, and batches for them."""

import json

import torch
from torch import nn
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection import anchor_utils, keypoint_rcnn, mask_rcnn, ssdlite

FAMILIES = ["retinanet", "fcos", "ssd", "faster_rcnn"]
CLASSES, WIDTH = 6, 32
SIZES = ((60, 90), (100, 70), (50, 50))


class Pyramid(nn.Module):
    out_channels = WIDTH

    def __init__(self, strides):
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(3, WIDTH, 5, stride, 2) for stride in strides)

    def forward(self, images):
        return {str(i): level(images) for i, level in enumerate(self.levels)}


def _dense(cls, **options):
    sizes = {"min_size": (80, 96), "max_size": 128}
    return cls(Pyramid((8, 16, 32, 64, 128)), CLASSES, topk_candidates=40, **sizes, **options)


def _retinanet(loss):
    model = _dense(detection.RetinaNet, detections_per_img=30, score_thresh=0.0101)
    model.head.regression_head._loss_type = loss
    return model


def _ssd(head=None):
    boxes = anchor_utils.DefaultBoxGenerator([[2]] * 3, steps=None if head else [8, 16, 32])
    head = head and head([WIDTH] * 3, [4] * 3, CLASSES, nn.BatchNorm2d)
    options = {"head": head, "topk_candidates": 20, "detections_per_img": 40, "score_thresh": 0.1}
    backbone = Pyramid((8, 16, 32))
    backbone.out_channels = [WIDTH] * 3
    return detection.ssd.SSD(backbone, boxes, (64, 80), CLASSES, **options)


def _rcnn(cls, **heads):
    return cls(
        Pyramid((4, 8, 16, 32, 64)), min_size=80, max_size=128,
        box_head=nn.Sequential(nn.Flatten(), nn.Linear(WIDTH * 49, 16)),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, CLASSES),
        rpn_pre_nms_top_n_train=60, rpn_pre_nms_top_n_test=60, rpn_score_thresh=0.3,
        rpn_post_nms_top_n_train=40, rpn_post_nms_top_n_test=150,
        box_batch_size_per_image=16, box_detections_per_img=7, box_bg_iou_thresh=0.3, **heads,
    )  # fmt: skip


MODELS = {
    "retinanet": lambda: _retinanet("l1"),
    "retinanet_v2": lambda: _retinanet("giou"),
    "retinanet_smooth_l1": lambda: _retinanet("smooth_l1"),
    "retinanet_ciou": lambda: _retinanet("ciou"),
    "fcos": lambda: _dense(detection.FCOS, detections_per_img=500),
    "ssd": _ssd,
    "ssdlite": lambda: _ssd(ssdlite.SSDLiteHead),
    "faster_rcnn": lambda: _rcnn(detection.FasterRCNN),
    "mask_rcnn": lambda: _rcnn(
        detection.MaskRCNN,
        mask_head=nn.Identity(),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(WIDTH, 4, CLASSES),
    ),
    "keypoint_rcnn": lambda: _rcnn(
        detection.KeypointRCNN,
        keypoint_head=nn.Identity(),
        keypoint_predictor=keypoint_rcnn.KeypointRCNNPredictor(WIDTH, 2),
    ),
}


def build(name):
    """With weights that spread the scores, which a fresh head leaves all but equal."""
    model = MODELS[name]()
    for part in model.modules():
        if isinstance(part, nn.Conv2d):
            nn.init.kaiming_normal_(part.weight, a=1.5)
    return model


def train(model, images, targets):
    torch.manual_seed(0)  # the transform and the samplers draw
    losses = model.to(images[0].device).train().requires_grad_()(images, targets)
    used = list(model.parameters())
    return losses, torch.autograd.grad(sum(losses.values()), used, materialize_grads=True)


@torch.no_grad()
def detect(model, images):
    return model.to(images[0].device).eval()(images)


def assert_close(actual, expected):
    """To a hundred roundings: of each loss, and of the largest gradient, since terms cancel."""
    error = 100 * torch.finfo(expected[1][0].dtype).eps
    torch.testing.assert_close(actual[0], expected[0], rtol=error, atol=0)
    largest = max(float(each.abs().max()) for each in expected[1])
    torch.testing.assert_close([*actual[1]], [*expected[1]], rtol=0, atol=error * largest)


def images():
    return [torch.rand(3, *size) for size in SIZES]


def targets(data, name=""):
    """The boxes of two COCO images, and an image with none."""
    coco, found = json.loads((data / "coco_boxes.json").read_text()), []
    for image, (height, width) in zip([*coco["images"][1:3], None], SIZES, strict=True):
        own = [x for x in coco["annotations"] if image and x["image_id"] == image["id"]]
        boxes = torch.tensor([x["bbox"] for x in own]).view(-1, 4)
        if image:
            boxes *= torch.tensor([width / image["width"], height / image["height"]] * 2)
        boxes = ops.box_convert(boxes, "xywh", "xyxy")
        labels = torch.tensor([1 + x["category_id"] % (CLASSES - 1) for x in own]).long()
        found.append({"boxes": boxes, "labels": labels})
        if name == "mask_rcnn":
            found[-1]["masks"] = torch.randint(2, (len(own), height, width), dtype=torch.uint8)
        if name == "keypoint_rcnn":
            found[-1]["keypoints"] = torch.cat(
                [boxes.view(-1, 2, 2), torch.ones(len(own), 2, 1)], 2
            )
    return found
