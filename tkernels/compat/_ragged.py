"""Lists with a tensor for each image, as batches: no torch call for each image, and no wait."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tkernels.runtime.host import send


def on_device(values: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Numbers from the host, on the device of `like`."""
    return send(torch.as_tensor(values, dtype=dtype, device="cpu"), like.device)


def alike(images: Sequence[Tensor], *row_shape: int) -> list[Tensor]:
    """The images' tensors, with each empty one given the others' shape, dtype and device.

    Loaders give an empty one in many forms, such as `torch.tensor([])`, which is flat, float and
    on the CPU.
    """
    like = next((each for each in images if each.numel()), images[0])
    nothing = like.new_empty(0, *row_shape)
    return [each if each.numel() else nothing for each in images]


def padded_rows(images: Sequence[Tensor]) -> Tensor:
    """`[B, longest]`: where each image's rows lie among those of all images, and then -1."""
    counts = np.array([len(each) for each in images])[:, None]
    row = np.arange(counts.max(initial=1))
    return on_device(np.where(row < counts, counts.cumsum(0) - counts + row, -1), images[0])


def joined(images: Sequence[Tensor]) -> Tensor:
    """The rows of all images. If one has none, a row of zeros is added, for the index -1."""
    zeros = [] if all(map(len, images)) else [images[0].new_zeros(1, *images[0].shape[1:])]
    return torch.cat([*images, *zeros])


def stacked(images: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, but with no copy if the images are all the same tensor."""
    if all(each is images[0] for each in images):
        return images[0].expand(len(images), *images[0].shape)
    return torch.stack(list(images))


def unpadded(batch: Tensor, counts: Sequence[int]) -> list[Tensor]:
    """Each image's first `count` rows.

    They are taken by indexing, since autograd forbids editing in place the views that `unbind`
    gives.
    """
    return [batch[image, :count] for image, count in enumerate(counts)]


def rows_at(batch: Tensor, index: Tensor) -> Tensor:
    """`batch[i, index[i]]` for each image. `take_along_dim` would first wrap negative indices."""
    if batch.dim() > 2:
        index = index[..., None].expand(-1, -1, batch.shape[2])
    return batch.gather(1, index)
