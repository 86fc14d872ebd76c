"""Compares a stock part with ours on a small scene.

Only this shows a rule that a release, or an edit of the library's source, has changed.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tkernels.compat.transformers import terms
from tkernels.compat.transformers.layers import Indices, Layers, Outputs, Pairs
from tkernels.compat.transformers.matching import ClassCost, match
from tkernels.runtime import mode

_COUNTS = (16, 9, 0, 16, 5, 16, 16, 16)  # targets in each image
_QUERIES, _CLASSES, _BINS = 24, 16, 8


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """On the CPU path and with gradients, whatever the step around the trial has asked for."""
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        mode.use(mode.ORDINARY),
    ):
        yield


def _scene(dtype: torch.dtype) -> tuple[Outputs, list[Outputs]]:
    """A layer with the outputs of every model, and its targets."""
    sample = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=dtype)
    per_query = functools.partial(sample, len(_COUNTS), _QUERIES)
    layer = {
        "logits": 8 * per_query(_CLASSES) - 7 + 3 * per_query(1),
        "pred_boxes": per_query(4),
        "ref_points": per_query(4),
        "pred_corners": 8 * per_query(4 * (_BINS + 1)),
        "teacher_corners": 8 * per_query(4 * (_BINS + 1)),
        "teacher_logits": 8 * per_query(_CLASSES) - 8,
        "text_mask": per_query(_CLASSES) < 0.8,
        "label_maps": tuple(
            (sample(_CLASSES + image, _CLASSES) < 0.1).long().fill_diagonal_(1)
            for image in range(len(_COUNTS))
        ),
    }
    targets = [
        {"boxes": sample(n, 4), "class_labels": torch.arange(n) % (_CLASSES - 1)} for n in _COUNTS
    ]
    return layer, targets


def _as_lists(indices: Indices) -> list[Any]:
    return [[side.tolist() for side in image] for image in indices]


@_plainly()
def matcher_agrees(matcher: Any, class_cost: ClassCost) -> bool:
    twin, (layer, targets) = copy.copy(matcher), _scene(torch.float64)
    twin.class_cost, twin.bbox_cost, twin.giou_cost = 3, 1, 2  # each cost then decides some pairs
    layer["label_maps"] = tuple(each.double() for each in layer["label_maps"])
    options = (
        {"group_detr": 2} if "group_detr" in inspect.signature(twin.forward).parameters else {}
    )
    groups = options.get("group_detr", 1)
    _, (ours,) = match(twin, class_cost, Layers([layer], targets), groups, on_host=True)
    return _as_lists(ours) == _as_lists(twin.forward(layer, targets, **options))


@_plainly()
def term_agrees(criterion: Any, method: str, term: terms.Term) -> bool:
    """In values and gradients. D-FINE's stock terms do not take float64."""
    twin, (layer, targets) = copy.copy(criterion), _scene(torch.float32)
    vars(twin).update(
        num_classes=_CLASSES - (term is terms.cross_entropy),
        empty_weight=torch.linspace(1, 0.1, _CLASSES),
        focal_alpha=0.3,
        alpha=0.6,
        gamma=1.5,
        max_num_bins=_BINS,
        reg_scale=3.0,
        up=torch.tensor([0.4]),
    )
    leaves = [x.requires_grad_() for x in layer.values() if getattr(x, "dtype", 0) == torch.float32]
    indices = [(torch.arange(n) + 3, torch.arange(n).flip(0)) for n in _COUNTS]
    stock = getattr(twin, method)(layer, targets, indices, 7.0)
    ours = term(twin, Pairs.given(Layers([layer], targets), indices), 7.0)

    def with_gradients(value: Tensor) -> list[Tensor]:
        if not value.requires_grad:
            return [value]
        return [value, *torch.autograd.grad(value, leaves, None, True, materialize_grads=True)]

    return list(ours) == list(stock) and all(
        (x - y).abs().max() <= 1e-4 * y.abs().max()
        for name, (value,) in ours.items()
        for x, y in zip(with_gradients(value), with_gradients(stock[name]), strict=True)
    )
