"""Switches a YOLO model's loss, which the model builds only when it is first needed."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tkernels.compat import _switching
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics.criterion import Assigner, BoxLoss
from tkernels.runtime import mode

_Model = TypeVar("_Model", bound=nn.Module)
_EVENT = "on_train_start"


def _switch_parts(criterion: Any, is_on: bool = True) -> Any:
    if criterion is not None:
        _switching.switch(criterion.assigner, [Assigner] * is_on)
        _switching.switch(criterion.bbox_loss, [BoxLoss] * is_on)
    return criterion


class _Detector(Mixin):
    replaces = ("init_criterion",)

    def init_criterion(self) -> Any:
        _check(criterion := super().init_criterion())  # the head may have changed since
        return _switch_parts(criterion)


def _accelerate_trained(trainer: Any) -> None:
    """`YOLO.train` builds a model of its own. It saves another copy, which stays as it is."""
    accelerate(trainer.model)


def _detectors(fn: str, model: nn.Module) -> list[Any]:
    from ultralytics.nn.tasks import DetectionModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [each for each in modules if isinstance(each, DetectionModel)]:
        return found
    raise TypeError(
        f"{fn}: model must be an Ultralytics detection model, got {type(model).__name__}"
    )


def _criterion_of(detector: Any) -> Any:
    """The one that it has, or one like that which it will build, without changing the model."""
    from ultralytics.cfg import get_cfg

    if getattr(detector, "criterion", None) is not None:
        return detector.criterion
    twin = copy.copy(detector)
    _switching.switch(twin, ())
    twin.args = get_cfg()
    return twin.init_criterion()


def _check(criterion: Any) -> None:
    from ultralytics.utils import loss, tal

    parts = getattr(criterion, "assigner", None), getattr(criterion, "bbox_loss", None)
    originals = tal.TaskAlignedAssigner, loss.BboxLoss
    for part, original in zip((criterion, *parts), (loss.v8DetectionLoss, *originals), strict=True):
        if _switching.own_class("accelerate", part) is not original:
            raise TypeError(
                f"accelerate: the model's loss must use {original.__name__}, as YOLOv8 and YOLO11 "
                f"detectors do, got {type(part).__name__}, whose rule differs"
            )
    for part, mixin, original in zip(parts, (Assigner, BoxLoss), originals, strict=True):
        _switching.check_interface("ultralytics", mixin, original)
        if patched := [name for name in vars(part) if callable(getattr(original, name, None))]:
            raise TypeError(f"accelerate: {original.__name__}.{patched[0]} must not be patched")
    if criterion.bbox_loss.dfl_loss is None:
        raise TypeError(
            "accelerate: the model must predict distributions of distances, got reg_max 1"
        )
    twin = copy.copy(criterion)
    twin.assigner, twin.bbox_loss = map(copy.copy, parts)
    stock, ours = (_trial(_switch_parts(twin, is_on)) for is_on in (False, True))
    if not all(
        torch.allclose(x, y, rtol=1e-3, atol=1e-5) for x, y in zip(stock, ours, strict=True)
    ):
        raise TypeError(
            "accelerate: the model's assigner and box loss must follow the rule of "
            "assign_task_aligned, got other results on a trial scene"
        )


def _trial(criterion: Any) -> tuple[Tensor, ...]:
    """Target scores and losses for boxes that overlap, with sides on both sides of each stride.

    Only this shows a rule that a release or a setting has changed, under the same signature.
    """
    draw, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    with cpu, torch.no_grad(), torch.autocast("cpu", enabled=False), mode.use(mode.ORDINARY):
        points = torch.cartesian_prod(*[torch.arange(4.0, 128, 8)] * 2)
        sides = torch.tensor([5.0, 7, 10, 13, 20, 27, 40, 70, 90, 110])[:, None].repeat(1, 2)
        centres = 24 + 80 * torch.rand(len(sides), 2, generator=draw)
        gt = torch.cat([centres - sides / 2, centres + sides / 2], 1)[None]
        # Each point predicts some box nearly right.
        nearest = (torch.cdist(points, centres) / sides[:, 0].sqrt()).argmin(1)
        boxes = gt[:, nearest] + torch.rand(1, len(points), 4, generator=draw)
        scores = torch.rand(1, len(points), criterion.nc, generator=draw)
        labels = (torch.arange(len(sides)) % criterion.nc).view(1, -1, 1).float()
        _, matched, targets, fg, _ = criterion.assigner(
            scores, boxes, points, labels, gt, labels >= 0
        )
        logits = torch.randn(1, len(points), 4 * criterion.reg_max, generator=draw)
        in_cells = boxes / 8, points / 8, matched / 8
        image = torch.tensor([128.0, 128]), torch.full((len(points), 1), 8.0)
        return targets, *criterion.bbox_loss(logits, *in_cells, targets, targets.sum(), fg, *image)


def accelerate(model: _Model) -> _Model:
    """Switch a YOLO detector to `assign_task_aligned` and `box_iou_loss`, in place, and return it.

    `model` is a `DetectionModel`, a module around one, or a `YOLO`, whose `train` then switches the
    model that it builds. A loss with another rule is refused: those for end-to-end models such as
    YOLOv10 and YOLO26, rotated boxes, masks and keypoints.
    """
    from ultralytics.engine.model import Model

    detectors = _detectors("accelerate", model)
    for detector in detectors:
        _check(_criterion_of(detector))
    if isinstance(model, Model) and _accelerate_trained not in model.callbacks[_EVENT]:
        model.add_callback(_EVENT, _accelerate_trained)
    for detector in detectors:
        _switching.switch(detector, [_Detector])
        _switch_parts(getattr(detector, "criterion", None))
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    from ultralytics.engine.model import Model

    for detector in _detectors("restore", model):
        if isinstance(detector, _Detector):
            _switching.switch(detector, ())
            _switch_parts(getattr(detector, "criterion", None), is_on=False)
    if isinstance(model, Model) and _accelerate_trained in model.callbacks[_EVENT]:
        model.callbacks[_EVENT].remove(_accelerate_trained)
    return model
