"""The Hungarian matchers of Hugging Face's DETR, Deformable DETR and RT-DETR."""

import copy
import functools
import logging
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import tkernels
from tkernels.compat import _switching
from tkernels.compat._patches import Library
from tkernels.compat._ragged import alike, joined, padded_rows
from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import Mixin, is_checkpoint
from tkernels.runtime import dtypes, mode

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model", bound=nn.Module)
_Outputs = dict[str, Any]
_Focal = tuple[float, float] | None  # alpha and gamma of a focal class cost; None for a softmax
_Pairs = list[tuple[Tensor, Tensor]]  # for each image, its matched queries and their targets

_TRANSFORMERS = Library(
    followed=("transformers.loss", "transformers.image_transforms"),
    called=("transformers", "torch", "scipy"),
    decorator=torch.no_grad(),
)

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
    # In half precision a sigmoid soon rounds to 1, and the focal cost then becomes infinite.
    logits, queries = (x.to(dtypes.working_float(x.dtype)) for x in (logits, queries))
    images = alike([target["boxes"] for target in targets], 4)
    rows = padded_rows(images)
    boxes, labels = joined(images)[rows], joined(alike([x["class_labels"] for x in targets]))[rows]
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


_passed_trial: dict[tuple[type, bool], bool] = {}  # by the matcher's class, and if it is focal


def _agrees_on_trial(matcher: Any, focal: _Focal) -> bool:
    """Only this shows a rule that a release, or an edit of its source, has changed."""
    twin, draw = copy.copy(matcher), torch.Generator().manual_seed(0)
    twin.class_cost, twin.bbox_cost, twin.giou_cost = 3, 1, 2  # each term then decides some pairs
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), mode.use(mode.ORDINARY):
        sample = functools.partial(torch.rand, generator=draw, dtype=torch.float64)
        layer = {"logits": 8 * sample(8, 24, 16) - 4, "pred_boxes": sample(8, 24, 4)}
        targets = [{"boxes": x, "class_labels": torch.arange(16)} for x in sample(8, 16, 4)]
        stock, (ours,) = twin.forward(layer, targets), _match(twin, [layer], targets, focal)
    return [[x.tolist() for x in y] for y in stock] == [[x.tolist() for x in y] for y in ours]


def _obstacle(matcher: Any) -> str | None:
    """Why the matcher must run as it is, if it must."""
    kind = type(matcher)
    if kind.__name__ not in _FOCAL or not _TRANSFORMERS.defines(kind):
        return "is not a matcher of transformers"
    if own := _TRANSFORMERS.changed_object(matcher, ["forward"]):
        return f"has its own {own}"
    focal = _FOCAL[kind.__name__](matcher)
    if (rule := (kind, focal is not None)) not in _passed_trial:
        _passed_trial[rule] = _agrees_on_trial(matcher, focal)
    return None if _passed_trial[rule] else "gives other matches than ours on a trial scene"


@functools.cache
def _log_once(reason: str) -> None:
    _log.warning("%s, so the matching is not switched", reason)


def _matches(matcher: Any, outputs: _Outputs, targets: list[_Outputs]) -> dict[int, _Pairs]:
    """By the `id` of each layer's logits. There are none if the user has changed the matcher."""
    name = type(matcher).__name__
    if obstacle := _obstacle(matcher):
        _log_once(f"{name} {obstacle}")
        return {}
    focal = _FOCAL[name](matcher)
    by_shape: dict[torch.Size, list[_Outputs]] = {}  # the layers need not have the same queries
    for layer in (outputs, *outputs.get("auxiliary_outputs", ())):
        by_shape.setdefault(layer["logits"].shape, []).append(layer)
    return {
        id(layer["logits"]): pairs
        for layers in by_shape.values()
        for layer, pairs in zip(layers, _match(matcher, layers, targets, focal), strict=True)
    }


class _Criterion(Mixin):
    """Matches all layers first. The stock loop over them then finds its answers ready."""

    replaces = ("forward",)
    matcher: Any

    def forward(self, outputs: _Outputs, targets: list[_Outputs]) -> Any:
        if found := eagerly(_matches)(self.matcher, outputs, targets):
            self.matcher = copy.copy(self.matcher)
            self.matcher.forward = lambda layer, targets: found[id(layer["logits"])]
        return super().forward(outputs, targets)


class _Loss:
    """A model's `loss_function`, with `_Criterion` mixed into the criterion that it builds.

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
        return (_with_our_criterion(stock) if _is_known(stock) else stock)(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if is_checkpoint(protocol):
            return copy.copy, (self.stock,)  # a function's copy is the function
        return super().__reduce_ex__(protocol)


def _is_known(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith("transformers.loss.") and function.__name__ in _CRITERIA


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
    criterion = stock.__globals__[name]
    if not isinstance(criterion, type) or not _TRANSFORMERS.own_method(criterion, "forward"):
        _log_once(f"{name} has its own forward")  # which may call the matcher in any way
        return stock
    return _switching.with_globals(stock, {name: _mixed(criterion)})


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
            f"{fn}: model must be a transformers model with the loss of DETR, Deformable DETR or "
            f"RT-DETR, got {' with the loss '.join([type(model).__name__, *losses])}"
        )
    return found


def accelerate(model: _Model) -> _Model:
    """Match all decoder layers of a DETR, Deformable DETR or RT-DETR at once, on their device.

    It works in place and returns the model. The losses are still those of transformers, and the
    same but for the choice among equal optima. Costs are computed in float32 or wider. A matcher
    that you have changed stays yours, and a `loss_function` of your own is refused.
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
