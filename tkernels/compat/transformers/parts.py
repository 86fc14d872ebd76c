"""Which parts of a criterion we know, and whether each is still as transformers wrote it."""

import functools
import logging
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from tkernels.compat._patches import Library
from tkernels.compat.transformers import matching, terms, trial

_log = logging.getLogger(__package__)

_TRANSFORMERS = Library(
    followed=("transformers.loss", "transformers.image_transforms"),
    called=("transformers", "torch", "scipy"),
    decorator=torch.no_grad(),
)

_LOOPS = {
    "ImageLoss.forward",
    "RTDetrLoss.forward",
    "LwDetrImageLoss.forward",
    "RfDetrImageLoss.forward",
}
"""These only hand each layer to the matcher, and then with its indices to `get_loss`."""

_CLASS_COSTS: dict[str, matching.ClassCost] = {
    "HungarianMatcher.forward": matching.softmax_cost,
    "DeformableDetrHungarianMatcher.forward": matching.focal_cost,
    "RTDetrHungarianMatcher.forward": matching.configured_cost,
    "LwDetrHungarianMatcher.forward": matching.focal_cost,
    "GroundingDinoHungarianMatcher.forward": matching.token_cost,
}

_TERMS: dict[str, terms.Term] = {
    "ImageLoss.loss_labels": terms.cross_entropy,
    "ImageLoss.loss_boxes": terms.boxes,
    "ImageLoss.loss_cardinality": terms.softmax_cardinality,
    "DeformableDetrImageLoss.loss_labels": terms.focal,
    "DeformableDetrImageLoss.loss_cardinality": terms.sigmoid_cardinality,
    "RTDetrLoss.loss_labels_vfl": terms.varifocal,
    "RTDetrLoss.loss_boxes": terms.boxes,
    "RTDetrLoss.loss_cardinality": terms.sigmoid_cardinality,
    "DFineLoss.loss_local": terms.localisation,
    "LwDetrImageLoss.loss_labels": terms.iou_aware,
    "LwDetrImageLoss.loss_boxes": terms.boxes,
    "LwDetrImageLoss.loss_cardinality": terms.sigmoid_cardinality,
    "GroundingDinoImageLoss.loss_labels": terms.token_focal,
    "GroundingDinoImageLoss.loss_cardinality": terms.sigmoid_cardinality,
}


class Parts(NamedTuple):
    """What is switched in one call of a criterion."""

    loop: Any  # its `forward`, or None unless that and `get_loss` are known to us
    class_cost: matching.ClassCost | None  # None if the matcher runs as it is
    terms: dict[str, terms.Term]  # by the name of the stock method
    has_other_terms: bool


def _method_of(criterion: Any, loss: str) -> str:
    """The method for an entry of `criterion.losses`."""
    return name if hasattr(criterion, name := f"loss_labels_{loss}") else f"loss_{loss}"


def _stock(part: Any, name: str) -> FunctionType | None:
    """The method, if transformers wrote it."""
    return None if name in vars(part) else _TRANSFORMERS.own_method(type(part), name)


def _helpers(part: Any, name: str) -> list[str]:
    """The other methods of `part` that a stock method calls, and those that they call."""
    method = _stock(part, name)
    names = method.__code__.co_names if method else ()
    own = {x for cls in type(part).__mro__ if _TRANSFORMERS.defines(cls) for x in vars(cls)}
    called = [x for x in names if x != name and x in own]
    return [each for helper in called for each in (helper, *_helpers(part, helper))]


_passed_trial: dict[Hashable, bool] = {}


def _passes(rule: Hashable, agrees: Callable[[], bool]) -> bool:
    if rule not in _passed_trial:
        try:
            _passed_trial[rule] = agrees()
        except Exception:  # it wants something that the scene lacks, so its rule is another
            _log.debug("A trial failed", exc_info=True)
            _passed_trial[rule] = False
    return _passed_trial[rule]


def _ours(
    part: Any, name: str, known: dict[str, Any], agrees: Callable[[Any], bool], title: str
) -> Any:
    """What `known` has for a method of `part`, or None if the method must run as it is."""
    method = _stock(part, name)
    if not hasattr(part, name) or (method and method.__qualname__ not in known):
        return None
    methods = [name, *_helpers(part, name)]
    if (changed := _TRANSFORMERS.changed_object(part, methods)) or method is None:
        _log_once(logging.WARNING, f"{title} is not switched: {changed} has been changed")
        return None
    ours = known[method.__qualname__]
    rule = *(_stock(part, each) for each in methods), getattr(part, "use_focal_loss", None)
    if not _passes(rule, lambda: agrees(ours)):
        _log_once(
            logging.WARNING, f"{title} is not switched: it differs from ours on a trial scene"
        )
        return None
    return ours


def _loop(criterion: Any) -> FunctionType | None:
    forward = _stock(criterion, "forward")
    changed = [name for name in ("forward", "get_loss") if not _stock(criterion, name)]
    if changed:
        title = f"{type(criterion).__name__}.{changed[0]}"
        _log_once(logging.WARNING, f"{title} has been changed, so the layers are taken one by one")
    return forward if forward and not changed and forward.__qualname__ in _LOOPS else None


def of(criterion: Any) -> Parts:
    """Asked at each call, since a patch may come at any time."""
    title, loop, class_cost = type(criterion).__name__, _loop(criterion), None
    if loop:  # any other code may expect more of a matcher, such as indices on the host
        agrees = functools.partial(trial.matcher_agrees, matcher := criterion.matcher)
        class_cost = _ours(matcher, "forward", _CLASS_COSTS, agrees, f"{title}.matcher")
    found = {}
    for name in (_method_of(criterion, loss) for loss in getattr(criterion, "losses", ())):
        agrees = functools.partial(trial.term_agrees, criterion, name)
        found[name] = _ours(criterion, name, _TERMS, agrees, f"{title}.{name}")

    every = {"matcher": class_cost, **found}
    switched = ", ".join(name for name, ours in every.items() if ours) or "nothing"
    left = ", ".join(name for name, ours in every.items() if not ours) or "nothing"
    _log_once(logging.INFO, f"{title}: switched {switched}; left {left}")
    ours = {name: term for name, term in found.items() if term}
    return Parts(loop, class_cost, ours, has_other_terms=len(ours) < len(found))


_logged: set[str] = set()


def _log_once(level: int, message: str) -> None:
    if message not in _logged and _log.isEnabledFor(level):
        _logged.add(message)
        _log.log(level, message)
