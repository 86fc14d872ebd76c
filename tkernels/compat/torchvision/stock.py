"""When one of our methods gives way to the model's own.

People change torchvision's detectors by subclassing, and by patching objects, classes and modules,
before `accelerate` or after it. So each call first looks whether what it replaces is still stock.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from tkernels.compat._switching import Mixin, is_traced


class Replacement(Mixin):
    inlines: ClassVar[tuple[str, ...]] = ()
    """The functions whose work it does too, by the names that the stock method has for them."""

    stock_compiles: ClassVar[bool] = False
    """Whether `torch.compile` makes one graph of the stock methods, and so should see those."""


def _is_stock(function: Any, name: str) -> bool:
    """By where its code was defined, which `functools.wraps` does not copy."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return home.startswith(("torchvision.", "torch.")) and function.__name__ == name


def customised(part: Any, mixin: type[Replacement]) -> str | None:
    """The first of the things that `mixin` replaces that is not torchvision's, if there is one."""
    own = super(Mixin, part) if isinstance(part, Mixin) else part
    for name in mixin.replaces:
        if not _is_stock(getattr(own, name), name) or (
            name in vars(part) and not hasattr(mixin, name)
        ):
            return name
    scope = getattr(own, mixin.replaces[0]).__globals__
    for path in mixin.inlines:
        module, _, name = path.rpartition(".")
        if not _is_stock(
            getattr(scope.get(module), name, None) if module else scope.get(name), name
        ):
            return path
    return None


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kept from `torch.compile`, which would compile it again for each step's numbers of boxes."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def or_stock(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a `Replacement`'s method. It may also return NotImplemented, to pass the call on."""

    def attempt(self: Any, *args: Any, **kwargs: Any) -> Any:
        mixin = next(x for x in type(self).__mro__ if vars(x).get(method.__name__) is run)
        return NotImplemented if customised(self, mixin) else method(self, *args, **kwargs)

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_traced() or (self.stock_compiles and torch.compiler.is_compiling())):
            result = eagerly(attempt)(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return getattr(super(Mixin, self), method.__name__)(*args, **kwargs)

    return run
