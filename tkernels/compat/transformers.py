"""The Hungarian matchers of Hugging Face's DETR, Deformable DETR and RT-DETR."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import tkernels
from tkernels.compat import _switching
from tkernels.compat._ragged import joined, padded_rows
from tkernels.compat._switching import Mixin

_Model = TypeVar("_Model", bound=nn.Module)
_Outputs = dict[str, Any]
_Focal = tuple[float, float] | None  # alpha and gamma of a focal class cost; None for a softmax
_Pairs = list[tuple[Tensor, Tensor]]  # for each image, its matched queries and their targets


_CRITERIA = {
    "ForObjectDetectionLoss": "ImageLoss",
    "ForSegmentationLoss": "ImageLoss",
    "DeformableDetrForObjectDetectionLoss": "DeformableDetrImageLoss",
    "DeformableDetrForSegmentationLoss": "DeformableDetrImageLoss",
    "RTDetrForObjectDetectionLoss": "RTDetrLoss",
}
"""The loss functions of transformers that can be switched, and the class that each builds."""

_FOCAL: dict[str, Callable[[Any], _Focal]] = {
    "HungarianMatcher": lambda matcher: None,
    "DeformableDetrHungarianMatcher": lambda matcher: (0.25, 2.0),
    "RTDetrHungarianMatcher": lambda x: (x.alpha, x.gamma) if x.use_focal_loss else None,
}
"""What each kind of matcher takes a class to cost."""


def _class_costs(logits: Tensor, labels: Tensor, focal: _Focal) -> Tensor:
    at = labels[..., None].expand(len(logits), -1, -1, logits.shape[2])
    if focal is None:
        return -logits.softmax(-1).mT.gather(2, at)
    (alpha, gamma), chance = focal, logits.mT.gather(2, at).sigmoid()
    miss = 1 - chance
    as_background = (1 - alpha) * chance**gamma * (miss + 1e-8).log()
    return as_background - alpha * miss**gamma * (chance + 1e-8).log()


def _costs(
    matcher: Any, layers: list[_Outputs], targets: list[_Outputs], focal: _Focal
) -> tuple[Tensor, Tensor]:
    """`[layers, B, targets, queries]`, and which targets are real."""
    logits, queries = (torch.stack([x[name] for x in layers]) for name in ("logits", "pred_boxes"))
    rows = padded_rows([target["boxes"] for target in targets])
    boxes, labels = (joined([x[name] for x in targets])[rows] for name in ("boxes", "class_labels"))
    distance = (boxes[:, :, None] - queries[:, :, None]).abs_().sum(-1)
    by_class = _class_costs(logits, labels.long(), focal)
    giou = tkernels.box_iou(boxes, queries, "cxcywh", mode="giou")
    cost = (matcher.bbox_cost * distance).add(by_class, alpha=matcher.class_cost)
    return cost.sub(giou, alpha=matcher.giou_cost), rows >= 0


@torch.no_grad()
def _match(
    matcher: Any, layers: list[_Outputs], targets: list[_Outputs], focal: _Focal
) -> list[_Pairs]:
    """What `matcher` would give for each of `layers`, from one `linear_assignment`.

    The numbers of pairs follow from shapes, so nothing waits for the GPU.
    """
    cost, real = _costs(matcher, layers, targets, focal)
    # NaN would forbid a pair, and could leave a target with index -1. As the best cost it is sure
    # to reach the loss, which refuses a NaN box, and is NaN for a NaN logit.
    cost = cost.nan_to_num(nan=torch.finfo(cost.dtype).min)
    target_of = tkernels.linear_assignment(cost, row_mask=real).col_to_row
    matched_first = (target_of < 0).argsort(stable=True)  # by query, as SciPy orders them
    counts = [min(len(target["boxes"]), cost.shape[-1]) for target in targets]
    return [
        [(query[:n], target[:n]) for query, target, n in zip(*layer, counts, strict=True)]
        for layer in zip(matched_first, target_of.gather(-1, matched_first), strict=True)
    ]


class _Criterion(Mixin):
    """Matches all layers first. The stock loop over them then finds its answers ready."""

    replaces = ("forward",)
    matcher: Any

    def forward(self, outputs: _Outputs, targets: list[_Outputs]) -> Any:
        kind = type(self.matcher)
        if kind.__name__ not in _FOCAL or not _is_stock(inspect.unwrap(kind.forward)):
            return super().forward(outputs, targets)  # a patch has put another matcher in its place
        layers = [outputs, *outputs.get("auxiliary_outputs", ())]
        matcher = self._modules.pop("matcher")
        found = _match(matcher, layers, targets, _FOCAL[kind.__name__](matcher))
        by_logits = {id(x["logits"]): pairs for x, pairs in zip(layers, found, strict=True)}
        self.matcher = lambda layer, targets: by_logits[id(layer["logits"])]
        return super().forward(outputs, targets)


class _Loss:
    """A model's `loss_function`, with `_Criterion` mixed into the criterion that it builds.

    That happens anew at every step, by the name of a class. So this runs a copy of the function
    that has its own globals, and leaves the module of transformers as it is.
    """

    def __init__(self, stock: Any, was_set: bool) -> None:
        self.stock, self.was_set = stock, was_set

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _with_our_criterion(self.stock)(*args, **kwargs)


def _is_stock(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers.loss.")


def _is_known(function: Any) -> bool:
    return isinstance(function, _Loss) or (_is_stock(function) and function.__name__ in _CRITERIA)


@functools.cache
def _mixed(criterion: type) -> type:
    _switching.check_interface("transformers", _Criterion, criterion)
    return type(criterion.__name__, (_Criterion, criterion), {})


def _with_our_criterion(stock: types.FunctionType) -> Callable[..., Any]:
    name = _CRITERIA[stock.__name__]
    if name not in stock.__code__.co_names:
        raise TypeError(
            f"accelerate: in this release of transformers, {stock.__name__} must use {name}"
        )
    return _switching.with_globals(stock, {name: _mixed(stock.__globals__[name])})


def _detectors(fn: str, model: nn.Module) -> list[Any]:
    from transformers import PreTrainedModel

    modules = model.modules() if isinstance(model, nn.Module) else ()
    # A model without a head has no loss type, and warns if it is asked for its loss.
    owners = [
        x
        for x in modules
        if isinstance(x, PreTrainedModel) and (x.loss_type or "_loss_function" in vars(x))
    ]
    found = [x for x in owners if _is_known(x.loss_function)]
    if not found:
        losses = [getattr(x.loss_function, "__name__", "its own") for x in owners[:1]]
        raise TypeError(
            f"{fn}: model must be a transformers model with the loss of DETR, Deformable DETR or "
            f"RT-DETR, got {' with the loss '.join([type(model).__name__, *losses])}"
        )
    return found


def accelerate(model: _Model) -> _Model:
    """Match all decoder layers of a DETR, Deformable DETR or RT-DETR at once, on their device.

    It works in place and returns the model. The losses are still those of transformers, and the
    same but for the choice among equal optima. A `loss_function` of your own is refused.
    """
    parts = [x for x in _detectors("accelerate", model) if not isinstance(x.loss_function, _Loss)]
    for part in parts:
        _with_our_criterion(part.loss_function)
    for part in parts:
        part.loss_function = _Loss(part.loss_function, "_loss_function" in vars(part))
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    for part in _detectors("restore", model):
        if isinstance(ours := part.loss_function, _Loss):
            part.loss_function = ours.stock
            if not ours.was_set:
                del part._loss_function
    return model
