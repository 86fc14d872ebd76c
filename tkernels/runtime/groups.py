"""Named groups of an operator's arguments, since a schema can only list them one by one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def grouped(fn: Callable[..., _T]) -> Callable[..., _T]:
    """`fn`, for a flat list of arguments. A parameter whose type is a named tuple takes several."""
    groups = [
        (position, parameter.annotation, len(parameter.annotation._fields))
        for position, parameter in enumerate(inspect.signature(fn).parameters.values())
        if hasattr(parameter.annotation, "_fields")
    ]

    @functools.wraps(fn)
    def flat(*args: Any) -> _T:
        for at, group, size in groups:
            args = *args[:at], tuple.__new__(group, args[at : at + size]), *args[at + size :]
        return fn(*args)

    return flat
