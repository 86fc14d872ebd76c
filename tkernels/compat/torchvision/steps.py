"""The `forward` of each detector in training, which checks all images' boxes at once.

If a target is wrong, torchvision's own `forward` is called, so that it raises its usual error.
"""

from typing import Any

import torch
from torch import Tensor

from tkernels.compat._replacing import eagerly
from tkernels.compat.torchvision.assignment import Matching, true_boxes
from tkernels.compat.torchvision.geometry import Targets
from tkernels.compat.torchvision.stock import Replacement, customised

DEGENERATE = "All bounding boxes should have positive height and width."


def _are_boxes(targets: Targets) -> bool:
    return all(isinstance(x["boxes"], Tensor) and x["boxes"].shape[1:] == (4,) for x in targets)


def _is_stock(model: Any) -> bool:
    step = next(x for x in type(model).__mro__ if x.__module__ == __name__)
    return not customised(model, step)


class _Step(Replacement):
    replaces = ("forward",)

    def forward(self, images: list[Tensor], targets: Targets | None = None) -> Any:
        if self.training and targets and _are_boxes(targets) and eagerly(_is_stock)(self):
            batch, resized = self.transform(images, targets)
            corners = torch.cat(true_boxes(resized))
            if self._accepts((corners[:, 2:] <= corners[:, :2]).any()):
                features = self.backbone(batch.tensors)
                features = {"0": features} if isinstance(features, Tensor) else features
                return self._train(batch, features, resized)
        return super().forward(images, targets)


class _DenseStep(_Step):
    """Nothing else in this step waits for the GPU, so a degenerate box fails an assertion on the
    device.
    """

    def _accepts(self, is_degenerate: Tensor) -> bool:
        try:
            torch._assert_async(~is_degenerate, DEGENERATE)
        except RuntimeError:  # the CPU fails at once
            return False
        return True

    def _train(self, batch: Any, features: dict[str, Tensor], targets: Targets) -> Any:
        maps = list(features.values())
        outputs, anchors = self.head(maps), self.anchor_generator(batch, maps)
        last_arguments = self._last_loss_arguments(targets, anchors, maps)
        return self.eager_outputs(self.compute_loss(targets, outputs, anchors, *last_arguments), [])


class RetinaNetStep(_DenseStep):
    def _last_loss_arguments(
        self, targets: Targets, anchors: list[Tensor], maps: list[Tensor]
    ) -> Any:
        return ()


class FCOSStep(_DenseStep):
    def _last_loss_arguments(
        self, targets: Targets, anchors: list[Tensor], maps: list[Tensor]
    ) -> Any:
        return ([each.shape[2] * each.shape[3] for each in maps],)


class SSDStep(_DenseStep, Matching):
    def _last_loss_arguments(self, targets: Targets, anchors: list[Tensor], maps: Any) -> Any:
        return (list(self._assign(true_boxes(targets), anchors)),)


class RCNNStep(_Step):
    def _accepts(self, is_degenerate: Tensor) -> bool:
        """This waits for the GPU, which R-CNN's sampling does in any case."""
        return not is_degenerate

    def _train(self, batch: Any, features: dict[str, Tensor], targets: Targets) -> Any:
        proposals, proposal_losses = self.rpn(batch, features, targets)
        detections, losses = self.roi_heads(features, proposals, batch.image_sizes, targets)
        return self.eager_outputs({**losses, **proposal_losses}, detections)
