"""YOLO's whole loss with its backward pass, and its NMS, on made-up predictions.

These need Ultralytics, which is AGPL and so no dependency. It is only run, as the rival.
"""

import copy
import functools
import importlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.compat.ultralytics import accelerate, suppression
from tkernels.inputs.boxes import random_boxes

from ..targets import Goal, Speedup
from ..workload import GPU, Contender, Inputs, Workload
from . import scenes

# Ultralytics reads these when it is imported. It would otherwise go online, and send analytics.
os.environ.setdefault("YOLO_OFFLINE", "true")
os.environ.setdefault("YOLO_CONFIG_DIR", tempfile.gettempdir())

LOSS = Goal("YOLO's whole loss with backward, batch 8", (Speedup(5, ("stock",), "wall"),))

_CLASSES = 80
_STRIDES = 8, 16, 32


class Model(NamedTuple):
    name: str
    heads: tuple[str, ...] = ()  # of an end-to-end model
    bins: int = 16

    @property
    def is_rotated(self) -> bool:
        return self.name.endswith("-obb")

    @property
    def share(self) -> float:
        """The target: our launches over the stock loss's operators."""
        return 0.6 if self.is_rotated else 0.4


_TWO = "one2many", "one2one"
STOCK_OPERATORS = {
    Model("yolo11n"): 509,
    Model("yolo26n", _TWO, bins=1): 1056,
    Model("yolov10n", _TWO): 1026,
    Model("yolo11n-obb"): 746,
    Model("yolo26n-obb", _TWO, bins=1): 1530,
}


def workloads() -> Iterator[Workload]:
    for model, stock in STOCK_OPERATORS.items():
        yield loss(model, 640, scenes.counts(8)).within(launches=int(stock * model.share), syncs=2)
    yield nms("predict", 8400, conf_thres=0.25).within(syncs=1)
    yield nms("val", 8400, conf_thres=0.001, multi_label=True).within(syncs=1)


def _workload(name: str, run: Any, ours: Any, stock: Any, **rest: Any) -> Workload:
    """`ours` and `stock` prepare the inputs, and put the function to run before them."""
    return Workload(
        family="yolo",
        form=name.partition("/")[2],
        name=name,
        run=run,
        needs="ultralytics",
        prepare=ours,
        rivals=(Contender("stock", run, "ultralytics", stock),),
        is_step=True,
        capturable=False,
        **rest,
    )


@functools.cache
def _detector(name: str) -> Any:
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel, OBBModel

    with torch.device("cpu"), torch.random.fork_rng(devices=()):
        model = (OBBModel if name.endswith("-obb") else DetectionModel)(
            f"{name}.yaml", verbose=False
        )
    model.args = get_cfg()
    return model


@functools.cache
def _criterion(model: Model, is_accelerated: bool, device: torch.device) -> Any:
    """As the model would build it on that device."""
    detector = copy.copy(_detector(model.name))
    criterion = (accelerate(detector) if is_accelerated else detector).init_criterion()
    strides = detector.model[-1].stride.to(device)
    for head in [getattr(criterion, name) for name in model.heads] or [criterion]:
        head.device, head.stride, head.proj = device, strides, head.proj.to(device)
    return criterion


def _predictions(model: Model, images: int, side: int) -> dict[str, Tensor]:
    """Of one head. Its boxes are a few cells wide, so that they overlap the true ones."""
    count = sum((side // stride) ** 2 for stride in _STRIDES)
    distances = (
        torch.randn(images, 4, model.bins, count) + 3 - torch.arange(model.bins)[:, None] / 3
    )
    found = {"boxes": distances.flatten(1, 2), "scores": torch.randn(images, _CLASSES, count) - 4}
    return found | ({"angle": torch.rand(images, 1, count) * 3 - 0.7} if model.is_rotated else {})


def _batch(model: Model, lengths: Sequence[int]) -> dict[str, Tensor]:
    low, high = random_boxes(sum(lengths), sides=(0.05, 0.6)).chunk(2, 1)
    angles = torch.rand(len(low), int(model.is_rotated)) * math.pi / 2
    images = [float(image) for image, count in enumerate(lengths) for _ in range(count)]
    return {
        # These values decide a size, so a count on meta tensors needs them too.
        "batch_idx": torch.tensor(images, device="cpu" if low.is_meta else low.device),
        "cls": torch.randint(_CLASSES, (len(low), 1)).float(),
        "bboxes": torch.cat([(low + high) / 2, high - low, angles], 1),
    }


def loss(model: Model, side: int, lengths: Sequence[int], backward: bool = True) -> Workload:
    def inputs() -> Inputs:
        heads = [_predictions(model, len(lengths), side) for _ in model.heads or [""]]
        maps = [torch.empty(len(lengths), 0, side // n, side // n) for n in _STRIDES]
        return heads, maps, _batch(model, lengths)

    def prepare(is_accelerated: bool, heads: Any, maps: list[Tensor], batch: Any) -> Inputs:
        return _criterion(model, is_accelerated, maps[0].device), heads, maps, batch

    def run(criterion: Any, heads: list[dict[str, Tensor]], maps: Any, batch: Any) -> Any:
        heads = [{name: x.detach().requires_grad_() for name, x in each.items()} for each in heads]
        given = [each | {"feats": maps} for each in heads]
        terms, _ = criterion(dict(zip(model.heads, given, strict=False)) or given[0], batch)
        leaves = [x for each in heads for x in each.values()]
        return terms.detach(), *(torch.autograd.grad(terms.sum(), leaves) if backward else ())

    return _workload(
        f"{model.name}/loss",
        run,
        functools.partial(prepare, True),
        functools.partial(prepare, False),
        inputs=inputs,
        sums=True,
        breaks_ties=True,
        goal=LOSS,
        quick=GPU if model.name == "yolo26n" else (),
    )


def nms(case: str, anchors: int, images: int = 8, **options: Any) -> Workload:
    def inputs() -> Inputs:
        """A fiftieth of the anchors see one of 20 objects, and no two scores of an image are equal.

        Boxes are in whole pixels, which the stock code moves apart by class without rounding.
        """
        seen = torch.randint(20, (anchors,))
        corners = (random_boxes(images, 20, sides=(0.05, 0.6)) * 640)[:, seen]
        low, high = (corners + 4 * torch.randn_like(corners)).round().chunk(2, 2)
        ranks = torch.rand(images, anchors * _CLASSES).argsort(1).view(images, anchors, _CLASSES)
        is_seen = (seen[:, None] == torch.arange(_CLASSES)) & (torch.rand(anchors, 1) < 0.02)
        scores = ranks / (anchors * _CLASSES) * torch.where(is_seen, 1, 2**-10 * 1.03)
        return (torch.cat([(low + high) / 2, high - low, scores], 2).mT.contiguous(),)

    def stock(predictions: Tensor) -> Inputs:
        from ultralytics.utils.nms import non_max_suppression

        importlib.import_module("torchvision")  # without it the stock code takes a slow loop
        return non_max_suppression, predictions

    def ours(predictions: Tensor) -> Inputs:
        function, _ = stock(predictions)
        return functools.partial(suppression.non_max_suppression, function), predictions

    def run(function: Any, predictions: Tensor) -> Any:
        return function(predictions, iou_thres=0.7, max_time_img=math.inf, **options)

    return _workload(f"yolo11n/{case}-nms", run, ours, stock, inputs=inputs)
