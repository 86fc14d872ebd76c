"""The predictions of several decoder layers as one batch, and their pairs with the targets.

Shapes are written with L layers, B images, Q queries an image, C classes and P pairs a layer.
P follows from the numbers of targets, so the host knows it without waiting for the GPU.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tkernels
from tkernels.compat._ragged import alike, joined, on_device, rows_at
from tkernels.runtime import dtypes
from tkernels.runtime.host import send

Outputs = dict[str, Any]  # one layer's predictions, or one image's targets
Indices = list[tuple[Tensor, Tensor]]  # for each image, its matched queries and their targets

BAD_BOX = "boxes must have no negative side and no NaN, or their corners are out of order"
BAD_INDEX = "a matcher's indices must be those of an image's queries and targets, counted from 0"


def widened(x: Tensor) -> Tensor:
    """In half precision a sigmoid soon rounds to 1, and a focal cost then becomes infinite."""
    return x.to(dtypes.working_float(x.dtype))


def require(holds: Tensor, error: type[Exception], message: str) -> None:
    """Raises `error` on the CPU. On a GPU it is a device assertion, which needs no wait."""
    if not holds.is_cpu:
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise error(message)


def check_boxes(*boxes: Tensor) -> None:
    """The sides are compared as corners, so that just those fail which fail in transformers."""
    centres, sides = torch.cat([each.detach().reshape(-1, 4) for each in boxes]).chunk(2, 1)
    require(centres.add(sides, alpha=0.5) >= centres.sub(sides, alpha=0.5), ValueError, BAD_BOX)


def _joined_beside(indices: Sequence[Any], like: Tensor) -> Tensor:
    """A matcher may leave its queries on one device, and its targets on another."""
    index = torch.cat(alike([torch.as_tensor(each, dtype=torch.int64) for each in indices]))
    return send(index, like.device) if index.is_cpu else index


class Layers:
    """Layers of one shape. Whatever is not asked for need not be among their outputs."""

    def __init__(self, each: Sequence[Outputs], targets: Sequence[Outputs]) -> None:
        self.each, self.targets = each, targets
        self.counts = np.array([len(target["class_labels"]) for target in targets])
        self.first_rows = self.counts.cumsum() - self.counts  # of each image, among all targets

    def stacked(self, name: str) -> Tensor:
        return widened(torch.stack([layer[name] for layer in self.each]))

    def by_image(self, of_targets: Tensor) -> Sequence[Tensor]:
        return of_targets[: self.counts.sum()].split(self.counts.tolist())

    def shared(self, name: str) -> Any:
        """An entry that is the same object in all layers."""
        return self.each[0][name]

    @cached_property
    def logits(self) -> Tensor:
        """`[L, B, Q, C]`."""
        return self.stacked("logits")

    @cached_property
    def boxes(self) -> Tensor:
        """`[L, B, Q, 4]`, as centres and sides."""
        return self.stacked("pred_boxes")

    @cached_property
    def target_labels(self) -> Tensor:
        """Those of all images, one after another."""
        return joined(alike([target["class_labels"] for target in self.targets])).long()

    @cached_property
    def target_boxes(self) -> Tensor:
        images = alike([target["boxes"] for target in self.targets], 4)
        if (counts := [len(each) for each in images]) != self.counts.tolist():
            raise ValueError(
                "labels must have a box for each class label, "
                f"got {counts} boxes and {self.counts.tolist()} class labels"
            )
        return widened(joined(images))


class Pairs:
    """Matched queries and their targets.

    Args:
        places: `[L, P]`: each pair's query, among the B x Q of its layer.
        rows: `[L, P]`: each pair's target, among those of all images.
        are_checked: Whether the boxes are already known to be valid.
    """

    def __init__(self, layers: Layers, places: Tensor, rows: Tensor, are_checked: bool) -> None:
        self.layers, self.places, self.rows, self.are_checked = layers, places, rows, are_checked

    @classmethod
    def given(cls, layers: Layers, indices: Indices) -> "Pairs":
        """The same in every layer: those of the denoising queries, or of another matcher."""
        like = layers.shared("logits")
        index = torch.stack([_joined_beside(side, like) for side in zip(*indices, strict=True)])
        image = np.repeat(np.arange(len(indices)), [len(each) for each, _ in indices])
        n_queries = np.full_like(image, like.shape[1])
        extents = [[image * n_queries, layers.first_rows[image]], [n_queries, layers.counts[image]]]
        starts, sizes = on_device(np.array(extents), like)
        require((index >= 0) & (index < sizes), IndexError, BAD_INDEX)
        places, rows = (index + starts)[:, None].expand(-1, len(layers.each), -1)
        return cls(layers, places, rows, are_checked=False)

    def picked(self, x: Tensor) -> Tensor:
        """From `[L, B, Q, n]`, the matched queries' `[L, P, n]`."""
        return rows_at(x.flatten(1, 2), self.places)

    def spread(self, values: Tensor, others: float) -> Tensor:
        """`[L, B x Q]`: `values` at the matched queries, and `others` at the rest."""
        n_images, n_queries = self.layers.shared("logits").shape[:2]
        shape = len(values), n_images * n_queries
        return values.new_full(shape, others).scatter_(1, self.places, values)

    @cached_property
    def boxes(self) -> Tensor:
        return self.picked(self.layers.boxes)

    @cached_property
    def target_boxes(self) -> Tensor:
        return self.layers.target_boxes[self.rows]

    @cached_property
    def target_labels(self) -> Tensor:
        return self.layers.target_labels[self.rows]

    @cached_property
    def iou(self) -> Tensor:
        """`[L, P]`, with no gradient."""
        boxes = self.boxes.detach(), self.target_boxes.detach()
        return tkernels.box_iou(*boxes, "cxcywh", aligned=True).to(self.layers.logits.dtype)
