"""`accelerate` and `restore`, which exchange a model's `loss_function`."""

import copy
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import is_checkpoint
from tkernels.compat.transformers.criterion import Criterion

_Model = TypeVar("_Model", bound=nn.Module)

_CRITERIA = {
    "ForObjectDetectionLoss": "ImageLoss",
    "ForSegmentationLoss": "ImageLoss",
    "DeformableDetrForObjectDetectionLoss": "DeformableDetrImageLoss",
    "DeformableDetrForSegmentationLoss": "DeformableDetrImageLoss",
    "RTDetrForObjectDetectionLoss": "RTDetrLoss",
    "DFineForObjectDetectionLoss": "DFineLoss",
    "Deimv2ForObjectDetectionLoss": "Deimv2Loss",
    "LwDetrForObjectDetectionLoss": "LwDetrImageLoss",
    "RfDetrForSegmentationLoss": "RfDetrImageLoss",
    "GroundingDinoForObjectDetectionLoss": "GroundingDinoImageLoss",
}
"""The loss functions of transformers that can be switched, and the class that each builds."""


class _Loss:
    """A model's `loss_function`, with `Criterion` mixed into the criterion that it builds.

    That happens anew at every step, by the name of a class. So this runs a copy of the function
    that has its own globals, and leaves the module of transformers as it is.
    """

    loss_type: str | None = None  # under which transformers lists the loss, unless it was set

    def __init__(self, part: Any) -> None:
        self.stock, self.was_set = part.loss_function, "_loss_function" in vars(part)
        self.loss_type = None if self.was_set else part.loss_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from transformers.loss.loss_utils import LOSS_MAPPING

        stock = LOSS_MAPPING.get(self.loss_type, self.stock)  # it may have been patched since
        if _switching.is_traced():
            return stock(*args, **kwargs)
        return eagerly(_switched_loss)(stock, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_checkpoint(protocol):
            return copy.copy, (self.stock,)  # a function's copy is the function
        return super().__reduce_ex__(protocol)


def _is_known(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.loss.") and function.__name__ in _CRITERIA


def _switched_loss(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    return (_with_our_criterion(stock) if _is_known(stock) else stock)(*args, **kwargs)


def _with_our_criterion(stock: types.FunctionType) -> Callable[..., Any]:
    name = _CRITERIA[stock.__name__]
    if name not in stock.__code__.co_names:
        raise TypeError(
            f"accelerate: in this release of transformers, {stock.__name__} must use {name}"
        )

    def build(*args: Any, **kwargs: Any) -> Any:
        criterion = stock.__globals__[name](*args, **kwargs)
        if isinstance(criterion, nn.Module):
            _switching.switch(criterion, [Criterion])
        return criterion

    return _switching.with_globals(stock, {name: build})


def _detectors(fn: str, model: nn.Module) -> list[Any]:
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    # A model without a head has no loss type, and warns if it is asked for its loss.
    owners = [
        x
        for x in modules
        if isinstance(x, PreTrainedModel) and (x.loss_type or "_loss_function" in vars(x))
    ]
    found = [x for x in owners if isinstance(x.loss_function, _Loss) or _is_known(x.loss_function)]
    if not found:
        losses = [getattr(x.loss_function, "__name__", "its own") for x in owners[:1]]
        raise TypeError(
            f"{fn}: model must be a transformers model with a loss of the DETR family, "
            f"got {' with the loss '.join([type(model).__name__, *losses])}"
        )
    return found


def accelerate(model: _Model) -> _Model:
    """Compute the matching and the loss terms of a DETR-like model for all its layers at once.

    It works in place and returns the model. The terms are the stock model's but for rounding and
    the choice among equal optima, and are computed in float32 or wider. A part that we do not know,
    or that you have changed, runs as it is. A `loss_function` of your own is refused.
    """
    parts = [x for x in _detectors("accelerate", model) if not isinstance(x.loss_function, _Loss)]
    for part in parts:
        _with_our_criterion(part.loss_function)
    for part in parts:
        part.loss_function = _Loss(part)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    for part in _detectors("restore", model):
        if isinstance(ours := part.loss_function, _Loss):
            part.loss_function = ours.stock
            if not ours.was_set:
                del part._loss_function
    return model
