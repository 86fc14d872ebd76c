"""What the heads of a loss have in common: the anchors, and the batch's objects by image."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels.compat._ragged import on_device

_SHORTEST_ROTATED_SIDE = 2  # pixels. YOLO trains on no rotated box with a shorter one

_shared: ContextVar[dict[str, Any]] = ContextVar("targets")


class Anchors(NamedTuple):
    """The centres of the cells of all levels. A scale has 1 for a rotated box's angle."""

    points: Tensor  # [A, 2], in cells
    pixels: Tensor  # the same in pixels
    strides: Tensor  # [A, 1]
    image_size: Tensor  # height and width
    cell_scale: Tensor  # [A, 4 or 5], which takes a box from cells to pixels
    image_scale: Tensor  # [4 or 5], which takes it from shares of the image to pixels


class Targets(NamedTuple):
    """Each `[B, most objects in an image, ...]` and float32, as YOLO's assigners take them."""

    labels: Tensor
    boxes: Tensor  # in pixels: corners, or the centre, sides and angle
    is_real: Tensor


def _stamp(*tensors: Tensor) -> tuple[tuple[int, int], ...]:
    """It changes if one is replaced, or edited in place as a user's own part of the loss may do."""
    return tuple((id(x), 0 if x.is_inference() else x._version) for x in tensors)


def anchors(levels: Sequence[Tensor], strides: Tensor, box_numbers: int) -> Anchors:
    """For these feature maps. They are kept between steps."""
    sizes, like = tuple(x.shape[2:] for x in levels), levels[0]
    key = sizes, strides, _stamp(strides), box_numbers, like.dtype, like.device
    if any(x._version for x in _anchors(*key)):
        _anchors.cache_clear()
    return _anchors(*key)


@functools.lru_cache(maxsize=64)  # training at several scales meets about 20 sizes
@torch.inference_mode(False)  # what validation leaves here must do for training too
def _anchors(
    sizes: tuple[torch.Size, ...],
    strides: Tensor,
    stamp: object,
    box_numbers: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Anchors:
    strides = strides.detach().to(device, dtype)
    cells = [torch.cartesian_prod(*(torch.arange(n, device=device) for n in x)) for x in sizes]
    points = torch.cat(cells).flip(1).to(dtype) + 0.5
    of_points = torch.cat([strides[level].expand(len(x), 1) for level, x in enumerate(cells)])
    image_size = on_device(sizes[0], strides, dtype) * strides[0]
    scales = (
        torch.cat([x, torch.ones_like(x[..., : box_numbers - 4])], -1)
        for x in (of_points.expand(-1, 4), image_size.flip(0).repeat(2))
    )
    return Anchors(points, points * of_points, of_points, image_size, *scales)


@contextlib.contextmanager
def padded_once() -> Iterator[None]:
    """Inside, `padded` gives every head the same targets, unless something has changed them."""
    token = _shared.set({})
    try:
        yield
    finally:
        _shared.reset(token)


def padded(batch: Mapping[str, Any], n_images: int, image_scale: Tensor) -> Targets:
    given, last = (batch["batch_idx"], batch["cls"], batch["bboxes"], image_scale), _shared.get({})
    if not last or last["stamp"] != _stamp(*given, *last["targets"]):
        targets = _padded(*given, n_images)
        last.update(given=given, targets=targets, stamp=_stamp(*given, *targets))
    return last["targets"]


def _padded(
    images: Tensor, labels: Tensor, boxes: Tensor, image_scale: Tensor, n_images: int
) -> Targets:
    """This waits once, to learn how many objects the fullest image has."""
    labels, boxes = (x.to(image_scale.device, torch.float32) for x in (labels, boxes))
    boxes = boxes * image_scale
    centres, sides = boxes[:, :2], boxes[:, 2:4]
    if boxes.shape[1] == 4:
        columns = [centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)]
    else:
        columns = [boxes.where(sides.amin(1, keepdim=True) >= _SHORTEST_ROTATED_SIDE, 0)]
    objects = torch.cat([labels.reshape(-1, 1), *columns], 1)

    images = images.flatten().long()
    so_far = (images == torch.arange(n_images, device=images.device)[:, None]).cumsum(1)
    table = objects.new_zeros(n_images, int(so_far.max()) if len(images) else 0, objects.shape[1])
    table[images, so_far.gather(0, images[None])[0] - 1] = objects
    return Targets(table[..., :1], table[..., 1:], table[..., 1:].sum(2, keepdim=True).gt_(0))
