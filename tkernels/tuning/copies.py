"""Copies of tensors that a plan cannot tell from the originals."""

from collections import defaultdict
from typing import TypeVar

import torch
from torch import Tensor

from tkernels.runtime.layout import VECTOR_BYTES

_T = TypeVar("_T")


def copy_tensors(arguments: _T) -> _T:
    """`arguments` with each tensor in fresh memory: the same values, strides, alignment and
    overlaps.
    """
    from torch.utils import _pytree as pytree  # private, so only tuning depends on it

    values, structure = pytree.tree_flatten(arguments)
    by_storage: defaultdict[int, list[Tensor]] = defaultdict(list)
    copies = {}
    for value in values:
        if not isinstance(value, Tensor):
            continue
        if value.layout == torch.strided and not value.is_nested and value.numel():
            by_storage[value.untyped_storage()._cdata].append(value)
        else:
            copies[id(value)] = value.detach().clone()
    for views in by_storage.values():
        copies.update(zip(map(id, views), _copy_views(views), strict=True))
    return pytree.tree_unflatten([copies.get(id(value), value) for value in values], structure)


def _copy_views(views: list[Tensor]) -> list[Tensor]:
    """Only the stretch of storage that the views reach is allocated, and gaps are not copied."""
    spans = [_span(view) for view in views]
    start = min(span.start for span in spans) // VECTOR_BYTES * VECTOR_BYTES
    size = max(span.stop for span in spans) - start
    storage = torch.empty(size, dtype=torch.uint8, device=views[0].device).untyped_storage()
    copies = []
    for view, span in zip(views, spans, strict=True):
        offset = (span.start - start) // view.itemsize
        copy = torch.empty(0, dtype=view.dtype, device=view.device)
        copy.set_(storage, offset, view.shape, view.stride())
        if not view.is_meta:
            once = tuple(slice(None if stride else 1) for stride in view.stride())
            copy[once] = view.detach()[once]
        copies.append(copy)
    return copies


def _span(view: Tensor) -> range:
    """The bytes of its storage from a view's first element to the end of its last."""
    first = int(view.storage_offset())
    last = first + sum(
        (n - 1) * stride for n, stride in zip(view.shape, view.stride(), strict=True)
    )
    return range(first * view.itemsize, (last + 1) * view.itemsize)
