"""Switches the predictor or the validator that `predict`, `val` or `train` has built."""

import functools
import inspect
import logging
from types import SimpleNamespace
from typing import Any

from tkernels.compat import _switching
from tkernels.compat._switching import Mixin
from tkernels.compat.ultralytics import suppression, trial
from tkernels.compat.ultralytics.stock import ULTRALYTICS, changed_suppression
from tkernels.compat.ultralytics.validation import Layer, Matching

_log = logging.getLogger(__package__)
_ON_THE_CPU = {
    "NMS": "On the CPU Ultralytics' own runs, without its time limit",
    "matching": "On the CPU Ultralytics' own runs",
}


@functools.cache
def _release_obstacle(stock: Any) -> str | None:
    if (*inspect.signature(stock).parameters,) != ("prediction", *suppression.Options._fields):
        return "has a non_max_suppression with other parameters"
    return None if trial.suppression_agrees(stock) else trial.DISAGREES


def _suppression_obstacle(postprocess: Any) -> str | None:
    """Why the NMS that this method of Ultralytics calls must stay as it is, if it must."""
    if postprocess is None:
        return "has its own postprocess"
    module: Any = postprocess.__globals__.get("nms")
    if own := changed_suppression(module):
        return f"has its own {own}"
    return _release_obstacle(module.non_max_suppression)


def _matching_obstacle(validator: Any, base: type, is_rotated: bool) -> str | None:
    if own := Matching.customised(validator):
        return f"has its own {own}"
    return None if trial.matching_agrees(validator, base, is_rotated) else trial.DISAGREES


class _Suppression(Layer):
    """Runs Ultralytics' own `postprocess`, which finds our function in its module `nms`."""

    def postprocess(self, *args: Any, **kwargs: Any) -> Any:
        stock = ULTRALYTICS.own_method(_suppressing_class(self), "postprocess")
        if stock is None or _suppression_obstacle(stock):
            return super().postprocess(*args, **kwargs)
        module = SimpleNamespace(**vars(stock.__globals__["nms"]))
        ours = functools.partial(suppression.non_max_suppression, module.non_max_suppression)
        module.non_max_suppression = ours
        return _switching.with_globals(stock, {"nms": module})(self, *args, **kwargs)


def _suppressing_class(runner: Any) -> type:
    from ultralytics.models.yolo.detect import DetectionPredictor, DetectionValidator

    return DetectionPredictor if isinstance(runner, DetectionPredictor) else DetectionValidator


def _passes_postprocess_on(runner: Any, stock: type) -> bool:
    """Whether each method that overrides that of `stock` calls a `postprocess` in its turn."""
    classes = type(runner).__mro__
    scopes = [vars(x) for x in (runner, *classes[: classes.index(stock)])]
    codes = [getattr(x["postprocess"], "__code__", None) for x in scopes if "postprocess" in x]
    return all(code is not None and "postprocess" in code.co_names for code in codes)


@functools.cache
def _with_layers(cls: type, places: tuple[tuple[type, type], ...]) -> type:
    """A subclass of `cls` in whose order of methods each layer comes just before its base class.

    The classes for masks, keypoints and rotated boxes reach that base through `super()`.
    """
    bases = [type(base.__name__, (layer, base), {}) for layer, base in places]
    if not any(issubclass(base, cls) for base in bases):
        bases.insert(0, cls)
    return type(cls.__name__, (Mixin, *bases), {})


def _report(runner: Any, part: str, obstacle: str | None) -> None:
    if obstacle:
        _log.warning("%s is not switched: %s %s", part, type(runner).__name__, obstacle)
    else:
        _log.info("%s is switched in %s. %s", part, type(runner).__name__, _ON_THE_CPU[part])


def switch(runner: Any) -> None:
    """The callback for the start of a prediction or a validation."""
    from ultralytics.models.yolo.detect import DetectionValidator
    from ultralytics.models.yolo.obb import OBBValidator

    stock = _suppressing_class(runner)
    if isinstance(runner, Mixin) or not isinstance(runner, stock):
        return
    places: list[tuple[type, type]] = [(_Suppression, stock)]
    postprocess = ULTRALYTICS.own_method(stock, "postprocess")
    is_reached = _passes_postprocess_on(runner, stock)
    _report(runner, "NMS", _suppression_obstacle(postprocess if is_reached else None))
    if stock is DetectionValidator:
        is_rotated = isinstance(runner, OBBValidator)
        base = OBBValidator if is_rotated else DetectionValidator
        _report(runner, "matching", obstacle := _matching_obstacle(runner, base, is_rotated))
        if obstacle is None:
            places.insert(0, (Matching, base))
    cls: Any = type(runner)
    _switching.switch(runner, [_with_layers(cls, tuple(places))])
