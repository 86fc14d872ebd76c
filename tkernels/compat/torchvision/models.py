"""Switches a torchvision detector to one `assign_boxes` call for the whole batch.

A part of the model becomes an instance of a subclass of its own class. Patched methods would stay
bound to the original when the model is replicated.
"""

import functools
import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import tkernels
from tkernels.compat.torchvision.matchers import Matcher, SSDMatcher

Targets = list[dict[str, Tensor]]
_Model = TypeVar("_Model", bound=nn.Module)


class _Accelerated:
    """Mixed into the module that owns a matcher."""

    proposal_matcher: Any
    replaces: str

    def _assign(self, boxes: list[Tensor], anchors: list[Tensor]) -> Tensor:
        matcher = self.proposal_matcher
        return tkernels.assign_boxes(
            [each.reshape(-1, 4) for each in boxes],
            anchors,
            matcher.high_threshold,
            matcher.low_threshold,
            force=matcher.force,
            force_above=matcher.force_above,
        ).indices

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, type(self).__bases__, self.__dict__


def _gather(values: list[Tensor], indices: Tensor) -> Tensor:
    """`values[i][indices[i]]` for all images at once, and zeros for an image that has none."""
    padded = nn.utils.rnn.pad_sequence(
        [*values, values[0].new_zeros(1, *values[0].shape[1:])], batch_first=True
    )
    return padded[torch.arange(len(values), device=indices.device)[:, None], indices]


def _unpadded(batch: Tensor, like: list[Tensor]) -> list[Tensor]:
    return [row[: len(each)] for row, each in zip(batch, like, strict=True)]


class _RetinaNet(_Accelerated):
    replaces = "compute_loss"
    head: Any

    def compute_loss(self, targets: Targets, head_outputs: Any, anchors: list[Tensor]) -> Any:
        matched = self._assign([target["boxes"] for target in targets], anchors)
        return self.head.compute_loss(targets, head_outputs, anchors, _unpadded(matched, anchors))


class _RegionProposals(_Accelerated):
    replaces = "assign_targets_to_anchors"

    def assign_targets_to_anchors(self, anchors: list[Tensor], targets: Targets) -> Any:
        boxes = [target["boxes"].reshape(-1, 4) for target in targets]
        matched = self._assign(boxes, anchors)
        labels = (matched + 1).clamp(max=1).float()  # 1 for an object, 0 for none, -1 to ignore
        return _unpadded(labels, anchors), _unpadded(_gather(boxes, matched.clamp(min=0)), anchors)


class _RoIHeads(_Accelerated):
    replaces = "assign_targets_to_proposals"

    def assign_targets_to_proposals(
        self, proposals: list[Tensor], gt_boxes: list[Tensor], gt_labels: list[Tensor]
    ) -> Any:
        matched = self._assign(gt_boxes, proposals)
        rows = matched.clamp(min=0)
        labels = torch.where(matched >= 0, _gather(gt_labels, rows), matched + 1)
        return _unpadded(rows, proposals), _unpadded(labels, proposals)


class _SSD(_Accelerated):
    """SSD matches in the middle of `forward`, so training needs a `forward` of its own."""

    replaces = "forward"

    def forward(self: Any, images: list[Tensor], targets: Targets | None = None) -> Any:
        if not self.training or targets is None or not _are_proper(targets):
            return super().forward(images, targets)  # type: ignore[misc]
        batch, resized = self.transform(images, targets)
        features = self.backbone(batch.tensors)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        outputs, anchors = self.head(maps), self.anchor_generator(batch, maps)
        matched = self._assign([target["boxes"] for target in resized], anchors)
        return self.compute_loss(resized, outputs, anchors, _unpadded(matched, anchors))


def _are_proper(targets: Targets) -> bool:
    """Whether SSD accepts these boxes. If not, its own `forward` says what is wrong."""
    boxes = [target["boxes"] for target in targets]
    if not all(isinstance(each, Tensor) and each.shape[1:] == (4,) for each in boxes):
        return False
    corners = torch.cat(boxes)
    return not (corners[:, 2:] <= corners[:, :2]).any()


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": __name__})


def _blank(mixin: type, base: type) -> Any:
    return object.__new__(_subclass(mixin, base))


def _parts(model: nn.Module) -> list[tuple[Any, Any, type]]:
    """Each module to switch, its mixin, and the torchvision class that the mixin is modelled on."""
    from torchvision.models.detection import retinanet, roi_heads, rpn, ssd

    known = {
        retinanet.RetinaNet: _RetinaNet,
        rpn.RegionProposalNetwork: _RegionProposals,
        roi_heads.RoIHeads: _RoIHeads,
        ssd.SSD: _SSD,
    }
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [
        (part, mixin, cls)
        for part in modules
        for cls, mixin in known.items()
        if isinstance(part, cls)
    ]


def _our_matcher(
    part: Any, mixin: type[_Accelerated], original: type, force_above: float
) -> Matcher:
    """The part's matcher as ours. What a user has customised is refused rather than dropped."""
    from torchvision.models.detection import _utils
    from torchvision.ops import box_iou

    name, matcher = type(part).__name__, part.proposal_matcher
    method = getattr(getattr(part, mixin.replaces), "__func__", None)
    if method not in (getattr(original, mixin.replaces), getattr(mixin, mixin.replaces)):
        raise TypeError(
            f"accelerate: {name}.{mixin.replaces} must be torchvision's, got an override"
        )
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
    """Switch a RetinaNet, Faster R-CNN or SSD to `assign_boxes`, in place, and return it.

    Matches, losses and the state dict are unchanged. The model may be wrapped in another module.
    TorchScript cannot compile the result.

    Args:
        force_above: As for `Matcher`. 0 keeps a box that overlaps no anchor from claiming any.
    """
    parts = _parts(model)
    if not parts:
        raise TypeError(
            f"accelerate: model must be a torchvision RetinaNet, Faster R-CNN or SSD, "
            f"got {type(model).__name__}"
        )
    matchers = [_our_matcher(*part, force_above) for part in parts]
    for (part, mixin, _), matcher in zip(parts, matchers, strict=True):
        part.proposal_matcher = matcher
        if not isinstance(part, mixin):
            part.__class__ = _subclass(mixin, part.__class__)
    return model
