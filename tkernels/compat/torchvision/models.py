"""Switches the parts of a torchvision detector that lie around its network."""

import logging
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat.torchvision import assignment, detections, geometry, losses, steps
from tkernels.compat.torchvision.matchers import Matcher, SSDMatcher
from tkernels.compat.torchvision.stock import Replacement, customised

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model", bound=nn.Module)

_USE_A_MATCHER = (
    assignment.RetinaNetAssignment,
    assignment.RegionAssignment,
    assignment.RoIAssignment,
    steps.SSDStep,
)

# Pickles of accelerated models hold these names.
_blank = _switching.blank
_RetinaNet, _RegionProposals, _RoIHeads, _SSD = _USE_A_MATCHER


def _mixins_by_class() -> dict[type, tuple[type[Replacement], ...]]:
    from torchvision.models.detection import (
        _utils,
        anchor_utils,
        fcos,
        generalized_rcnn,
        retinanet,
        roi_heads,
        rpn,
        ssd,
        transform,
    )

    return {
        retinanet.RetinaNet: (
            assignment.RetinaNetAssignment,
            steps.RetinaNetStep,
            detections.RetinaNetDetections,
        ),
        retinanet.RetinaNetClassificationHead: (losses.RetinaNetClassification,),
        retinanet.RetinaNetRegressionHead: (losses.RetinaNetRegression,),
        fcos.FCOS: (assignment.FCOSAssignment, steps.FCOSStep, detections.FCOSDetections),
        fcos.FCOSHead: (losses.FCOSLoss,),
        ssd.SSD: (steps.SSDStep, losses.SSDLoss, detections.SSDDetections),
        generalized_rcnn.GeneralizedRCNN: (steps.RCNNStep,),
        rpn.RegionProposalNetwork: (assignment.RegionAssignment, detections.Proposals),
        roi_heads.RoIHeads: (assignment.RoIAssignment, detections.RoIDetections),
        transform.GeneralizedRCNNTransform: (geometry.Transform,),
        anchor_utils.AnchorGenerator: (geometry.GridAnchors,),
        anchor_utils.DefaultBoxGenerator: (geometry.DefaultBoxes,),
        _utils.BoxCoder: (geometry.Coder,),
        _utils.BoxLinearCoder: (geometry.LinearCoder,),
    }


def _parts(fn: str, model: nn.Module) -> list[tuple[Any, type, tuple[type[Replacement], ...]]]:
    """Each module and box coder that torchvision defines, with its class there and our mixins."""

    def objects() -> Iterator[object]:
        for module in model.modules() if isinstance(model, nn.Module) else ():
            yield from (module, getattr(module, "box_coder", None))

    known = _mixins_by_class()
    parts = [(x, cls, known[cls]) for x in objects() for cls in known if isinstance(x, cls)]
    if not any(hasattr(part, "box_coder") for part, *_ in parts):
        raise TypeError(
            f"{fn}: model must be a torchvision RetinaNet, FCOS, SSD or R-CNN, "
            f"got {type(model).__name__}"
        )
    for part, *_ in parts:
        _switching.own_class(fn, part)
    return parts


def _our_matcher(part: Any, overridden: str | None, force_above: float) -> Matcher:
    """The part's matcher as ours. What a user has customised is refused rather than dropped."""
    from torchvision.models.detection import _utils
    from torchvision.ops import box_iou

    name, matcher = type(part).__name__, part.proposal_matcher
    if overridden:
        raise TypeError(f"accelerate: {name}.{overridden} must be torchvision's, got an override")
    if getattr(part, "box_similarity", box_iou) is not box_iou:
        raise TypeError(
            f"accelerate: {name}.box_similarity must be box_iou, got {part.box_similarity}"
        )
    if type(matcher) in (_utils.SSDMatcher, SSDMatcher):
        return SSDMatcher(matcher.high_threshold, force_above=force_above)
    if type(matcher) in (_utils.Matcher, Matcher):
        thresholds = matcher.high_threshold, matcher.low_threshold
        return Matcher(*thresholds, matcher.allow_low_quality_matches, force_above=force_above)
    raise TypeError(
        f"accelerate: the matcher of {name} must be Matcher or SSDMatcher, "
        f"got {type(matcher).__name__}"
    )


def accelerate(model: _Model, *, force_above: float = -math.inf) -> _Model:
    """Switch a RetinaNet, FCOS, SSD or R-CNN to batched code, in place, and return it.

    That covers the transform, anchors, target assignment, losses, proposals and detections. Matches
    and the state dict are unchanged, and so are losses, gradients and detections but for rounding.
    The model may be wrapped in another module. A matcher of your own, or your own use of one, is
    refused. Anything else that you have overridden or patched stays yours, which is logged.

    Args:
        force_above: As for `Matcher`. 0 keeps a box that overlaps no anchor from claiming any.
    """
    parts, matchers = _parts("accelerate", model), []
    for part, original, mixins in parts:
        for mixin in mixins:
            patched = (x for x in mixin.replaces if x in vars(part))
            has_all = all(hasattr(original, name) for name in mixin.replaces)
            own = next(patched, None) or (customised(part, mixin) if has_all else None)
            if mixin in _USE_A_MATCHER:
                matchers.append((part, _our_matcher(part, own, force_above)))
            if own:
                _log.warning(
                    "%s keeps its own %s, and is not batched there", type(part).__name__, own
                )
            else:
                _switching.check_interface("torchvision", mixin, original)
    for part, _, mixins in parts:
        _switching.switch(part, mixins)
    for part, matcher in matchers:
        part.proposal_matcher = matcher
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model. Do so before TorchScript or ONNX."""
    from torchvision.models.detection import _utils

    for part, *_ in _parts("restore", model):
        matcher: Any = part.proposal_matcher if isinstance(part, _USE_A_MATCHER) else None
        if type(matcher) is SSDMatcher:
            part.proposal_matcher = _utils.SSDMatcher(matcher.high_threshold)
        elif type(matcher) is Matcher:
            thresholds = matcher.high_threshold, matcher.low_threshold
            part.proposal_matcher = _utils.Matcher(*thresholds, matcher.allow_low_quality_matches)
        _switching.switch(part, ())
    return model
