"""Finds what can be switched in a YOLO model, which builds its loss only when that is needed."""

import copy
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics import inference, trial
from tkernels.compat.ultralytics.criterion import Assigner, BoxLoss
from tkernels.compat.ultralytics.terms import RotatedTerms, TwoHeads, UprightTerms

_log = logging.getLogger(__package__)
_Model = TypeVar("_Model", bound=nn.Module)
_HEADS = "one2many", "one2one"  # the attributes of an end-to-end loss


class _Part(NamedTuple):
    name: str
    value: Any
    mixin: Any


def _parts(criterion: Any, prefix: str = "") -> Iterator[_Part]:
    from ultralytics.utils.loss import v8DetectionLoss, v8OBBLoss

    for name, mixin in (("assigner", Assigner), ("bbox_loss", BoxLoss)):
        if hasattr(criterion, name):
            yield _Part(prefix + name, getattr(criterion, name), mixin)
    if isinstance(criterion, v8DetectionLoss):
        terms = RotatedTerms if isinstance(criterion, v8OBBLoss) else UprightTerms
        yield _Part(prefix + "terms", criterion, terms)
    for name in _HEADS:
        if hasattr(criterion, name):
            yield from _parts(getattr(criterion, name), f"{prefix}{name}.")


def _obstacle(part: _Part) -> str | None:
    """Why this part of the loss must stay as it is, if it must."""
    _, value, mixin = part
    if own := mixin.customised(value) or ("forward" if "forward" in vars(value) else None):
        return f"has its own {own}"
    try:
        _switching.check_interface("ultralytics", mixin, _switching.own_class("accelerate", value))
    except TypeError:
        return f"has a {mixin.replaces[0]} with other parameters"
    return None if trial.loss_agrees(value, mixin) else trial.DISAGREES


def _switch_loss(criterion: Any) -> None:
    switched, parts = [], [*_parts(criterion)]
    for part in parts:
        if obstacle := _obstacle(part):
            _log.warning("%s is not switched: the loss %s", part.name, obstacle)
        else:
            _switching.switch(part.value, [part.mixin])
            switched.append(part.name)
    if not switched:
        _log.warning("Nothing is switched in %s", type(criterion).__name__)
        return
    _log.info("Switched in %s: %s", type(criterion).__name__, ", ".join(switched))
    if any(name.endswith("bbox_loss") for name in switched):
        _log.info("On the CPU Ultralytics' own bbox_loss runs")
    if all(part.value is not criterion for part in parts) and hasattr(criterion, _HEADS[0]):
        _switching.switch(criterion, [TwoHeads])


class _Detector(Mixin):
    replaces = ("init_criterion",)

    def init_criterion(self) -> Any:
        eagerly(_switch_loss)(criterion := super().init_criterion())
        return criterion


def _detectors(model: Any) -> list[Any]:
    from ultralytics.nn.tasks import DetectionModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [each for each in modules if isinstance(each, DetectionModel)]


def _switch_detectors(model: Any) -> None:
    for detector in _detectors(model):
        _switching.switch(detector, [_Detector])
        if getattr(detector, "criterion", None) is not None:
            _switch_loss(detector.criterion)


def _accelerate_trained(trainer: Any) -> None:
    """`YOLO.train` builds a model of its own, and an average of it, on which it validates."""
    _switch_detectors(trainer.model)
    _switch_detectors(getattr(trainer.ema, "ema", None))


_CALLBACKS = {
    "on_train_start": _accelerate_trained,
    "on_predict_start": inference.switch,
    "on_val_start": inference.switch,
}


def _loss_obstacles(detector: Any) -> list[str | None]:
    """For each part of the loss that it has, or of one like that which it will build."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.modules import RTDETRDecoder

    if isinstance(detector.model[-1], RTDETRDecoder):  # its loss cannot be built before training
        return ["is that of RT-DETR, of which no part is known"]
    if (criterion := getattr(detector, "criterion", None)) is None:
        twin = copy.copy(detector)
        _switching.switch(twin, ())
        twin.args = get_cfg()
        criterion = twin.init_criterion()
    unknown = f"is a {type(criterion).__name__}, of which no part is known"
    return [*map(_obstacle, _parts(criterion))] or [unknown]


def _has_callbacks(fn: str, model: Any) -> bool:
    """Whether it is a `YOLO` or its like, and not a bare model. Refuses what detects no boxes."""
    from ultralytics.engine.model import Model
    from ultralytics.models.yolo.detect import DetectionValidator

    if isinstance(model, Model):
        validator = model.task_map.get(model.task, {}).get("validator", object)
        if issubclass(validator, DetectionValidator):
            return True
    if _detectors(model):
        return False
    raise TypeError(
        f"{fn}: model must be an Ultralytics detection model, got {type(model).__name__}"
    )


def accelerate(model: _Model) -> _Model:
    """Switch a YOLO model's loss, NMS and validation to tkernels, in place, and return it.

    `model` is a `YOLO`, whose `train`, `val` and `predict` then switch what they build. It may also
    be a `DetectionModel` or a module around one, and then only the loss is switched. A part that
    you have changed, or that has another rule, stays as it is. The logger
    `tkernels.compat.ultralytics` names those parts in warnings, and the others at level INFO. A
    model of which nothing can be switched is refused.
    """
    if _has_callbacks("accelerate", model):
        callbacks: Any = model.callbacks
        for event, callback in _CALLBACKS.items():
            if callback not in callbacks[event]:
                callbacks[event].append(callback)
    elif all(found := [x for each in _detectors(model) for x in _loss_obstacles(each)]):
        reasons = ", and ".join(dict.fromkeys(map(str, found)))
        raise TypeError(f"accelerate: the model's loss {reasons}")
    _switch_detectors(model)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    switched: list[Any] = []
    if _has_callbacks("restore", model):
        callbacks: Any = model.callbacks
        for event, callback in _CALLBACKS.items():
            if callback in callbacks[event]:
                callbacks[event].remove(callback)
        switched.append(model.predictor)
    for detector in _detectors(model):
        criterion = getattr(detector, "criterion", None)
        switched += [detector, criterion, *(part.value for part in _parts(criterion))]
    for each in switched:
        if isinstance(each, Mixin):
            _switching.switch(each, ())
    return model
