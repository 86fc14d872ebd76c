"""What the mixins of all detectors share: they stay out of checkpoints and out of TorchScript."""

import copyreg
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from tkernels.compat._switching import Mixin
from tkernels.runtime import mode


def is_checkpoint(protocol: int) -> bool:
    """Whether `torch.save` is the one that pickles. `copy` and `pickle` use later protocols."""
    return protocol <= 2


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kept from `torch.compile`, which would compile it again for each step's numbers of boxes."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def takes_cpu_path(x: torch.Tensor) -> bool:
    """Whether `x` is on the CPU, outside any mode. Work that only spares a wait is a loss there."""
    return x.is_cpu and mode.cpu_is_ordinary()


def _as_own_class(part: Any) -> Iterator[None]:
    """Gives `part` its own class from the first `next` until the second."""
    switched, part.__class__ = type(part), type(part).__bases__[-1]
    try:
        yield
    finally:
        part.__class__ = switched


class DetectorPart(Mixin):
    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A checkpoint holds just what the stock model's would, so it loads wherever that does.

        Pickle names only the class that an object has at that moment. Its next step is to read the
        object's list items, and this iterator of none gives the switched class back.
        """
        if not is_checkpoint(protocol):
            return super().__reduce_ex__(protocol)
        next(no_items := _as_own_class(self))
        return vars(copyreg)["__newobj__"], (type(self),), self.__getstate__(), no_items

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit.script: {type(self).__name__} must not be accelerated. "
            "Call `restore` on the model first"
        )
