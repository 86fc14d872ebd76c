"""Whether a part of YOLO is still Ultralytics' own.

Each `changed_` function names the first thing that has been changed, or returns None.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.compat._patches import Library
from tkernels.compat._replacing import takes_cpu_path
from tkernels.compat._switching import own_class

_UTILITIES = "loss", "metrics", "nms", "ops", "tal"

ULTRALYTICS = Library(
    followed=(
        "ultralytics.engine.validator",
        "ultralytics.models",
        *(f"ultralytics.utils.{name}" for name in _UTILITIES),
    ),
    called=("ultralytics", "torch"),
    decorator=torch.no_grad(),
)
_TORCHVISION = Library(("torchvision.ops",), ("torchvision", "torch"), torch.no_grad())


def changed_part(part: Any, originals: Sequence[str]) -> str | None:
    """`part` should be an unpatched object of one of the classes named `originals`.

    `forward` may be patched on `part` itself: that patch runs before ours.
    """
    cls = own_class("accelerate", part)
    if cls.__name__ not in originals or not ULTRALYTICS.defines(cls):
        return cls.__name__
    names = (name for each in cls.__mro__ if ULTRALYTICS.defines(each) for name in vars(each))
    methods = [name for name in names if name != "__init__" and callable(getattr(cls, name))]
    patched = (name for name in methods if name in vars(part) and name != "forward")
    return next(patched, None) or ULTRALYTICS.changed_method(cls, methods)


def changed_methods(part: Any, owner: str, names: Sequence[str]) -> str | None:
    """These methods of `part` should be those that the class named `owner` defines."""
    for name in names:
        method = ULTRALYTICS.own_method(type(part), name)
        if method is None or method.__qualname__ != f"{owner}.{name}":
            return name
    return ULTRALYTICS.changed_object(part, names)


def changed_suppression(module: Any) -> str | None:
    """Of Ultralytics' module `nms`, which hands the boxes to torchvision or to its `TorchNMS`."""
    name, torchvision = "non_max_suppression", sys.modules.get("torchvision")
    return (
        ULTRALYTICS.changed_function(getattr(module, name, None), name)
        or ULTRALYTICS.changed_method(getattr(module, "TorchNMS", object), ("nms", "fast_nms"))
        or (_TORCHVISION.changed_function(torchvision.ops.nms, "nms") if torchvision else None)
    )


def has_kernels(x: Tensor) -> bool:
    """Whether our kernels would run. YOLO also predicts on devices that tkernels does not know."""
    return x.device.type in ("cuda", "cpu", "meta") and not takes_cpu_path(x)
