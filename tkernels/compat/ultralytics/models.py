"""Switches a YOLO model's loss, which the model builds only when it is first needed."""

import copy
import logging
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics import trial
from tkernels.compat.ultralytics.criterion import Assigner, BoxLoss

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model", bound=nn.Module)
_EVENT = "on_train_start"
_MIXINS: dict[str, Any] = {"assigner": Assigner, "bbox_loss": BoxLoss}  # by attribute of the loss


def _obstacle(criterion: Any, name: str) -> str | None:
    """Why this part of the loss must stay as it is, if it must."""
    from ultralytics.utils.loss import v8DetectionLoss

    if type(criterion) is not v8DetectionLoss:
        return f"must use v8DetectionLoss, got {type(criterion).__name__}, whose rule differs"
    part, mixin = getattr(criterion, name), _MIXINS[name]
    if own := mixin.customised(part) or ("forward" if "forward" in vars(part) else None):
        return f"has its own {own}"
    _switching.check_interface("ultralytics", mixin, _switching.own_class("accelerate", part))
    return None if trial.agrees(part, mixin) else "gives other results than ours on a trial scene"


def _obstacles(criterion: Any) -> dict[str, str]:
    return {name: found for name in _MIXINS if (found := _obstacle(criterion, name))}


def _switch_parts(criterion: Any, obstacles: dict[str, str]) -> None:
    for name, mixin in _MIXINS.items():
        if name in obstacles:
            _log.warning("%s is not switched: the loss %s", name, obstacles[name])
        else:
            _switching.switch(getattr(criterion, name), [mixin])


class _Detector(Mixin):
    replaces = ("init_criterion",)

    def init_criterion(self) -> Any:
        criterion = super().init_criterion()
        _switch_parts(criterion, eagerly(_obstacles)(criterion))  # the head may have changed since
        return criterion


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
    from ultralytics.nn.modules import RTDETRDecoder

    if isinstance(detector.model[-1], RTDETRDecoder):  # its loss cannot be built before training
        raise TypeError(
            "accelerate: the model's loss must use v8DetectionLoss, got that of RT-DETR, "
            "whose rule differs"
        )
    if getattr(detector, "criterion", None) is not None:
        return detector.criterion
    twin = copy.copy(detector)
    _switching.switch(twin, ())
    twin.args = get_cfg()
    return twin.init_criterion()


def accelerate(model: _Model) -> _Model:
    """Switch a YOLO detector to `assign_task_aligned` and `box_iou_loss`, in place, and return it.

    `model` is a `DetectionModel`, a module around one, or a `YOLO`, whose `train` then switches the
    model that it builds. An assigner or a box loss that you have changed stays yours, which is
    logged. A loss of which neither can be switched is refused, as are those for end-to-end models
    such as YOLOv10 and YOLO26, rotated boxes, masks, keypoints and RT-DETR.
    """
    from ultralytics.engine.model import Model

    detectors = _detectors("accelerate", model)
    obstacles = [_obstacles(_criterion_of(detector)) for detector in detectors]
    for found in obstacles:
        if len(found) == len(_MIXINS):
            reasons = dict.fromkeys(found.values())
            raise TypeError(f"accelerate: the model's loss {', and '.join(reasons)}")
    if isinstance(model, Model) and _accelerate_trained not in model.callbacks[_EVENT]:
        model.add_callback(_EVENT, _accelerate_trained)
    for detector, found in zip(detectors, obstacles, strict=True):
        _switching.switch(detector, [_Detector])
        if getattr(detector, "criterion", None) is not None:
            _switch_parts(detector.criterion, found)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    from ultralytics.engine.model import Model

    for detector in _detectors("restore", model):
        criterion = getattr(detector, "criterion", None)
        for part in (detector, *(getattr(criterion, name, None) for name in _MIXINS)):
            if isinstance(part, Mixin):
                _switching.switch(part, ())
    if isinstance(model, Model) and _accelerate_trained in model.callbacks[_EVENT]:
        model.callbacks[_EVENT].remove(_accelerate_trained)
    return model
