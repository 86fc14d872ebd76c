"""When one of our methods gives way to the model's own."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from tkernels.compat._patches import Library
from tkernels.compat._replacing import eagerly
from tkernels.compat._switching import Mixin, is_traced

TORCHVISION = Library(
    followed=("torchvision.models.detection", "torchvision.ops"),
    called=("torchvision", "torch"),
    decorator=torch.jit.script_if_tracing,
)


class Replacement(Mixin):
    stock_compiles: ClassVar[bool] = False
    """Whether `torch.compile` makes one graph of the stock methods, and so should see those."""

    @staticmethod
    def changed_setting(part: Any) -> str | None:
        """An attribute that the stock methods use, and whose value this mixin cannot follow."""
        return None


def customised(part: Any, mixin: type[Replacement]) -> str | None:
    """The first of the things that `mixin` replaces that is not torchvision's, if there is one.

    A method that `mixin` overrides may be patched on `part` itself: that patch runs before ours.
    """
    passed_by = (x for x in mixin.replaces if x in vars(part) and not hasattr(mixin, x))
    return (
        next(passed_by, None)
        or TORCHVISION.changed_method(type(part), mixin.replaces)
        or mixin.changed_setting(part)
    )


def or_stock(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `Replacement`'s method give way to the model's own where that must run.

    The method may also return NotImplemented, to pass the call on.
    """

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
