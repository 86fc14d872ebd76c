"""Switches an object to a subclass of its own class, and back.

Patched methods would stay bound to the original when a model is replicated, and a patched module
would change every model. An object with another class keeps its state, and copies as it should.
"""

import copyreg
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar, NoReturn

import torch

_Base: Any = object  # a mixin uses attributes that its object's own class brings


class Mixin(_Base):
    """A class that goes before an object's own class, among the bases of its switched class.

    `replaces` names the methods whose work it does, whether it overrides them or passes them by.
    """

    replaces: ClassVar[tuple[str, ...]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A checkpoint holds just what the stock model's would, so it loads wherever that does.

        Pickle writes the class that an object has at that moment, so the object gets its own class
        back for a while. Pickle next reads the object's list items. It is given an iterator that
        has no items, and that switches the class again when it is read.
        """
        if not is_checkpoint(protocol):
            return blank, type(self).__bases__, self.__getstate__()
        next(no_items := _as_own_class(self))
        return vars(copyreg)["__newobj__"], (type(self),), self.__getstate__(), no_items

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            f"torch.jit.script: {type(self).__name__} must not be accelerated. "
            "Call `restore` on the model first"
        )


def is_checkpoint(protocol: int) -> bool:
    """Whether `torch.save` is the one that pickles. `copy` and `pickle` use later protocols."""
    return protocol <= 2


def _as_own_class(part: Any) -> Iterator[None]:
    """Gives `part` its own class from the first `next` until the second."""
    switched, part.__class__ = type(part), type(part).__bases__[-1]
    try:
        yield
    finally:
        part.__class__ = switched


@functools.cache
def _subclass(*bases: type) -> type:
    return type(bases[-1].__name__, bases, {"__module__": __name__})


def blank(*bases: type) -> Any:
    """An object with no state yet, for pickle to fill."""
    return object.__new__(_subclass(*bases))


def own_class(fn: str, part: object) -> type:
    """The class that `part` has when it is not switched."""
    cls = type(part)
    if not isinstance(part, Mixin):
        return cls
    if cls.__module__ != __name__ or issubclass(cls.__bases__[-1], Mixin):
        raise TypeError(
            f"{fn}: {cls.__name__} must not have been given another class since `accelerate`"
        )
    return cls.__bases__[-1]


def check_interface(library: str, mixin: type[Mixin], original: type) -> None:
    """Refuse a release whose methods are not those that `mixin` was written for."""
    for name in mixin.replaces:
        what = f"{original.__name__}.{name}"
        if not hasattr(original, name):
            raise TypeError(f"accelerate: in this release of {library}, {what} is missing")
        if hasattr(mixin, name):
            check_parameters(library, what, getattr(original, name), getattr(mixin, name))


def check_parameters(library: str, what: str, stock: Any, ours: Any) -> None:
    found, wanted = (
        ", ".join(name for name in inspect.signature(function).parameters if name != "self")
        for function in (stock, ours)
    )
    if found != wanted:
        raise TypeError(
            f"accelerate: in this release of {library}, {what} must take ({wanted}), got ({found})"
        )


def with_globals(function: FunctionType, replaced: dict[str, Any]) -> FunctionType:
    """A copy of `function` that sees its module's present globals, with some `replaced`."""
    names = {**function.__globals__, **replaced}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_traced() -> bool:
    """Whether the model is being traced or exported, in which case the stock code must run.

    A trace would freeze the sizes in our code, and ONNX lacks our operators.
    """
    return torch.jit.is_tracing() or torch.compiler.is_exporting()


# Dynamo must call it, not trace it: torch 2.11 traces `is_exporting()` as true, export or not.
# `torch.compiler.assume_constant_result` sets this mark too, but imports Dynamo and Triton.
vars(is_traced)["_dynamo_marked_constant"] = True


def switch(part: object, mixins: Sequence[type]) -> None:
    """Give `part` a subclass of its own class with `mixins` first. With none, undo the switch."""
    cls = own_class("accelerate", part)
    part.__class__ = _subclass(*mixins, cls) if mixins else cls
