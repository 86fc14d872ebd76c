"""torchvision's detectors without their networks: what is left of a step, on given predictions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from tkernels.compat.torchvision import accelerate

CLASSES = 91
_CHANNELS = 32
_patched = mock.patch.object


class Architecture(NamedTuple):
    strides: Sequence[int]
    anchors_in_cell: int
    widths: dict[str, int]  # of the dense head's outputs
    build: Callable[[Any, nn.Module, int], Any]  # from torchvision's module, a backbone and a side

    def cells(self, side: int) -> list[int]:
        return [math.ceil(side / stride) for stride in self.strides]


def _ssdlite(detection: Any, backbone: nn.Module, side: int) -> Any:
    generator = detection.anchor_utils.DefaultBoxGenerator([[2, 3]] * 6, 0.2, 0.95)
    limits = {"score_thresh": 0.001, "nms_thresh": 0.55, "detections_per_img": 300}
    return detection.ssd.SSD(
        backbone, generator, (side, side), CLASSES, head=nn.Module(), topk_candidates=300, **limits
    )


def _sized(name: str, **options: Any) -> Callable[[Any, nn.Module, int], Any]:
    return lambda detection, backbone, side: getattr(detection, name)(
        backbone, CLASSES, min_size=side, max_size=side, **options
    )


_PYRAMID, _DENSE = (8, 16, 32, 64, 128), {"cls_logits": CLASSES, "bbox_regression": 4}
ARCHITECTURES = {
    "retinanet": Architecture(_PYRAMID, 9, _DENSE, _sized("RetinaNet")),
    "fcos": Architecture(_PYRAMID, 1, {**_DENSE, "bbox_ctrness": 1}, _sized("FCOS")),
    "ssdlite": Architecture((16, 32, 64, 128, 256, 512), 6, _DENSE, _ssdlite),
    "faster-rcnn": Architecture((4, 8, 16, 32, 64), 3, {}, _sized("FasterRCNN")),
}


class _Backbone(nn.Module):
    """Feature maps of the right sizes, which are views of the images."""

    out_channels = _CHANNELS

    def __init__(self, strides: Sequence[int]) -> None:
        super().__init__()
        self.strides = strides

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {str(level): images[:, :1, ::n, ::n] for level, n in enumerate(self.strides)}


@functools.cache
def _model(name: str, side: int, is_accelerated: bool, device: torch.device) -> Any:
    """Cached for each device, since an anchor generator stays on the device of its first call."""
    from torchvision.models import detection

    architecture = ARCHITECTURES[name]
    with torch.device("cpu"), torch.random.fork_rng([]):
        model = architecture.build(detection, _Backbone(architecture.strides), side)
    # The image size is drawn on the CPU, and must not be counted among the GPU's operators.
    model.transform.torch_choice = lambda sizes: sizes[0]
    if hasattr(model, "roi_heads"):
        model.roi_heads.box_roi_pool.forward = lambda maps, boxes, sizes: sum(map(len, boxes))
        model.roi_heads.box_head = nn.Identity()
    return accelerate(model) if is_accelerated else model


def predictions(name: str, side: int, images: int) -> list[Tensor]:
    """Random outputs of the model's heads. Most scores are low, as a trained detector's are."""
    architecture = ARCHITECTURES[name]
    each, cells = architecture.anchors_in_cell, architecture.cells(side)
    if name == "faster-rcnn":
        objectness = [torch.randn(images, each, n, n) * 2 - 3 for n in cells]
        offsets = [torch.randn(images, 4 * each, n, n) / 5 for n in cells]
        logits = torch.randn(images * 1000, CLASSES) * 2
        logits[:, 0] += 6
        return [*objectness, *offsets, logits, torch.randn(images * 1000, 4 * CLASSES)]
    anchors = each * sum(n * n for n in cells)
    heads = {head: torch.randn(images, anchors, n) for head, n in architecture.widths.items()}
    heads["cls_logits"] -= 4.6  # a typical score of 0.01
    codes = heads["bbox_regression"]
    heads["bbox_regression"] = codes.abs() * 4 if name == "fcos" else codes / 2
    return [*heads.values()]


def _in_order(count: int, device: torch.device, draw: Any = torch.randperm) -> Tensor:
    """Pays for a shuffle but keeps the order, so that R-CNN picks the same boxes on every call."""
    draw(count, device=device)
    return torch.arange(count, device=device)


def step(
    name: str,
    side: int,
    is_accelerated: bool,
    outputs: Sequence[Tensor],
    images: list[Tensor],
    targets: list[dict[str, Tensor]] | None,
) -> Any:
    """The model's losses if there are targets, and otherwise its detections."""
    # While operators are counted, a tensor claims to be on a GPU. Its storage tells the truth.
    device = images[0].untyped_storage().device
    model = _model(name, side, is_accelerated, device).train(targets is not None)
    if name != "faster-rcnn":
        names = ARCHITECTURES[name].widths
        with _patched(model.head, "forward", lambda _: dict(zip(names, outputs, strict=True))):
            return model(images, targets)
    *maps, logits, codes = outputs
    with (
        _patched(model.rpn.head, "forward", lambda x: (maps[: len(x)], maps[len(x) :])),
        _patched(model.roi_heads.box_predictor, "forward", lambda n: (logits[:n], codes[:n])),
        _patched(torch, "randperm", _in_order),
    ):
        return model(images, targets)
