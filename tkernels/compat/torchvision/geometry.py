"""The transform, anchors and box coders of torchvision's detectors, with its arithmetic.

torchvision's versions work a coordinate or an image at a time, and make small constants on the GPU
by copies that wait for it.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.compat._ragged import on_device
from tkernels.compat.torchvision.stock import Replacement, or_stock

Targets = list[dict[str, Tensor]]
Sizes = Sequence[Sequence[int]]  # each image's height and width

_MOVED = (0, 1, 0, 1), (1, 0, 1, 0)  # the coordinates of a box that a row moves, and a column
_default_boxes: weakref.WeakKeyDictionary[Any, tuple[Any, Tensor]] = weakref.WeakKeyDictionary()


def has_only_boxes(targets: Targets) -> bool:
    """Whether `[n, 4]` boxes that can be joined are all that a change of size affects."""
    return all(
        isinstance(boxes := each.get("boxes"), Tensor)
        and boxes.shape[1:] == (4,)
        and (boxes.dtype, boxes.device) == (targets[0]["boxes"].dtype, targets[0]["boxes"].device)
        and not {"masks", "keypoints"} & each.keys()
        for each in targets
    )


def clipped(boxes: Tensor, image_sizes: Sizes) -> Tensor:
    """`[B, N, 4]` boxes, each clipped to its image."""
    limits = on_device([[(width, height) * 2] for height, width in image_sizes], boxes, boxes.dtype)
    return boxes.clamp(min=0).minimum(limits)


def _rescaled(targets: Targets, before: Sizes, after: Sizes) -> Targets:
    boxes, counts = torch.cat([x["boxes"] for x in targets]), [len(x["boxes"]) for x in targets]
    ratios = np.array(after, np.float32) / np.array(before, np.float32)
    scaled = boxes * on_device(ratios[:, [1, 0, 1, 0]].repeat(counts, 0), boxes)
    scaled = scaled.to(boxes.dtype) if boxes.is_floating_point() else scaled
    ends = itertools.accumulate(counts)  # not `split`, whose views could not be edited in place
    return [
        {**each, "boxes": scaled[end - count : end]}
        for each, count, end in zip(targets, counts, ends, strict=True)
    ]


class Transform(Replacement):
    replaces = ("forward", "normalize", "resize", "postprocess")
    stock_compiles = True

    @or_stock
    def forward(self, images: Sequence[Tensor], targets: Targets | None = None) -> Any:
        from torchvision.models.detection.image_list import ImageList

        images = list(images)
        is_plain = (
            len({(x.dtype, x.device, x.dim()) for x in images}) == 1
            and images[0].is_floating_point()
            and images[0].dim() == 3
            and (targets is None or (len(targets) == len(images) and has_only_boxes(targets)))
        )
        if not is_plain:
            return NotImplemented
        mean, std = (_by_channel(x, images[0]) for x in (self.image_mean, self.image_std))
        resized = [self.resize((image - mean) / std)[0] for image in images]
        sizes = [(x.shape[1], x.shape[2]) for x in resized]
        batch = ImageList(self.batch_images(resized, size_divisible=self.size_divisible), sizes)
        return batch, targets and _rescaled(targets, [x.shape[1:] for x in images], sizes)

    @or_stock
    def postprocess(
        self, result: Targets, image_shapes: Sizes, original_image_sizes: Sizes
    ) -> Targets:
        if self.training or not result or not has_only_boxes(result):
            return NotImplemented
        return _rescaled(result, image_shapes, original_image_sizes)


def _by_channel(values: Any, image: Tensor) -> Tensor:
    if isinstance(values, Tensor) and not values.is_cpu:
        return values.to(image)[:, None, None]
    return on_device(values, image, image.dtype)[:, None, None]


class GridAnchors(Replacement):
    """Anchors, made once for the batch. They are not cached: its size changes at every step."""

    replaces = ("forward", "grid_anchors")
    stock_compiles = True

    @or_stock
    def forward(self, image_list: Any, feature_maps: list[Tensor]) -> list[Tensor]:
        if len(feature_maps) != len(self.cell_anchors):
            return NotImplemented
        like, image_size = feature_maps[0], image_list.tensors.shape[-2:]
        self.set_cell_anchors(like.dtype, like.device)
        shifts = [  # of each level's rows, then of its columns
            np.outer(np.arange(cells) * (pixels // cells), axis)
            for each in feature_maps
            for cells, pixels, axis in zip(each.shape[-2:], image_size, _MOVED, strict=True)
        ]
        parts = on_device(np.concatenate(shifts), like, torch.int32).split([len(x) for x in shifts])
        levels = [
            ((rows[:, None] + cols)[:, :, None] + cell).view(-1, 4)
            for rows, cols, cell in zip(parts[::2], parts[1::2], self.cell_anchors, strict=True)
        ]
        return [torch.cat(levels)] * len(image_list.image_sizes)


class DefaultBoxes(Replacement):
    """SSD's images all have one size, so the last step's boxes are kept."""

    replaces = ("forward", "_grid_default_boxes")
    stock_compiles = True

    @or_stock
    def forward(self, image_list: Any, feature_maps: list[Tensor]) -> list[Tensor]:
        like, sizes = feature_maps[0], [x.shape[-2:] for x in (image_list.tensors, *feature_maps)]
        settings = list(self.steps or ()), self.clip, [x.tolist() for x in self._wh_pairs]
        key = sizes, type(like), like.dtype, like.device, settings
        kept = _default_boxes.get(self)
        if kept is None or kept[0] != key:
            first = type(image_list)(image_list.tensors, image_list.image_sizes[:1])
            kept = _default_boxes[self] = key, super().forward(first, feature_maps)[0]
        return [kept[1].clone()] * len(image_list.image_sizes)


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sides, sides


class Coder(Replacement):
    """Offsets of centres, and logarithms of sides."""

    replaces = ("encode_single", "decode_single")
    stock_compiles = True

    @or_stock
    def encode_single(self, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
        (centres, sides), (origins, units) = map(_centres_and_sides, (reference_boxes, proposals))
        weights = on_device(self.weights, reference_boxes, reference_boxes.dtype)
        offsets = weights[:2] * (centres - origins) / units
        return torch.cat([offsets, weights[2:] * (sides / units).log()], 1)

    @or_stock
    def decode_single(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        origins, units = _centres_and_sides(boxes.to(rel_codes.dtype)[:, None])
        codes = rel_codes.unflatten(1, (rel_codes.shape[1] // 4, 4))
        if any(weight != 1 for weight in self.weights):
            codes = codes / on_device(self.weights, codes, codes.dtype)
        centres = codes[..., :2] * units + origins
        sides = codes[..., 2:].clamp(max=self.bbox_xform_clip).exp() * units
        corners = centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)
        return torch.cat(corners, 2).flatten(1)


class LinearCoder(Replacement):
    """FCOS's distances from a centre to the four sides."""

    replaces = ("encode", "decode")
    stock_compiles = True

    @or_stock
    def encode(self, reference_boxes: Tensor, proposals: Tensor) -> Tensor:
        low, high = reference_boxes.chunk(2, -1)
        centres = 0.5 * (low + high)
        codes = torch.stack([centres - proposals[..., :2], proposals[..., 2:] - centres], -2)
        return (codes / (high - low)[..., None, :] if self.normalize_by_size else codes).flatten(-2)

    @or_stock
    def decode(self, rel_codes: Tensor, boxes: Tensor) -> Tensor:
        low, high = boxes.to(rel_codes.dtype)[..., None, :].chunk(2, -1)
        outwards = on_device([[-1], [1]], rel_codes, rel_codes.dtype)
        units = outwards * (high - low) if self.normalize_by_size else outwards
        return (0.5 * (low + high) + rel_codes.unflatten(-1, (2, 2)) * units).flatten(-2)
