"""What becomes of a switched module that is copied, saved, sent to another process or scripted."""

import copy
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, NoReturn

from tkernels.compat import _switching


def _for_another_process(part: Any) -> tuple[Any, ...]:
    return _switching.blank, type(part).__bases__, part.__getstate__()


class Portable(_switching.Mixin):
    """A pickle names the module's own class, and so opens without tkernels.

    Copies stay switched, and so does a module that `multiprocessing` sends to a worker.
    """

    own_class: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ForkingPickler.register(cls, _for_another_process)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self.own_class,), self.__getstate__()

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__setstate__(super().__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if hasattr(self.own_class, "__deepcopy__"):
            return super().__deepcopy__(memo)
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(super().__getstate__(), memo))
        return twin

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit.script: {type(self).__name__} must not be accelerated. "
            "Call tkernels.compat.pyg.restore on the model first"
        )
