"""Switches the parts of a torchvision detector that lie around its network."""

import logging
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat.torchvision import assignment, detections, geometry, losses, steps
from tkernels.compat.torchvision.matchers import Matcher, SSDMatcher
from tkernels.compat.torchvision.stock import Replacement, customised
from tkernels.runtime import checks

_log = logging.getLogger(__name__)
_Model = TypeVar("_Model", bound=nn.Module)

# Pickles of accelerated models hold these names.
_blank = _switching.blank
_RetinaNet, _SSD = assignment.RetinaNetAssignment, steps.SSDStep
_RegionProposals, _RoIHeads = assignment.RegionAssignment, assignment.RoIAssignment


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


def accelerate(model: _Model, *, force_above: float = 0.0) -> _Model:
    """Switch a RetinaNet, FCOS, SSD or R-CNN to batched code, in place, and return it.

    That covers the transform, anchors, target assignment, losses, proposals and detections. The
    state dict is unchanged, and so are matches, except that a box which overlaps no anchor gets
    none. Losses, gradients and detections are the same but for rounding. The model may be wrapped
    in another module. Whatever you have overridden or patched stays yours, which is logged.

    Args:
        force_above: As for `Matcher`. If the model has one of those, that keeps its own.
    """
    parts = _parts("accelerate", model)
    force_above = checks.threshold("accelerate", "force_above", force_above)
    for part, original, mixins in parts:
        for mixin in mixins:
            patched = (x for x in mixin.replaces if x in vars(part))
            has_all = all(hasattr(original, name) for name in mixin.replaces)
            if own := next(patched, None) or (customised(part, mixin) if has_all else None):
                _log.warning(
                    "%s keeps its own %s, and is not batched there", type(part).__name__, own
                )
            else:
                _switching.check_interface("torchvision", mixin, original)
    for part, _, mixins in parts:
        _switching.switch(part, mixins)
        if isinstance(part, assignment.Matching):
            part._force_above = force_above
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model. Do so before `torch.jit.script`."""
    from torchvision.models.detection import _utils

    for part, *_ in _parts("restore", model):
        if hasattr(part, "_force_above"):
            del part._force_above
        elif isinstance(part, assignment.Matching):
            # In a pickle from version 0.1, `accelerate` has replaced the matcher itself.
            matcher = part.proposal_matcher
            if type(matcher) is SSDMatcher:
                part.proposal_matcher = _utils.SSDMatcher(matcher.high_threshold)
            elif type(matcher) is Matcher:
                rule = matcher.high_threshold, matcher.low_threshold, matcher.force == "ties"
                part.proposal_matcher = _utils.Matcher(*rule)
        _switching.switch(part, ())
    return model
