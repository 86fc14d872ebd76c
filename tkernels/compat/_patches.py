"""Finds out whether a library's function is still its own, along with all that it calls.

People change a model by subclassing it, and by patching objects, classes and modules, before
`accelerate` or after it. So whatever does a stock function's work asks here at each call.
"""

import dis
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tkernels.compat._switching import Mixin

_FUNCTIONAL = ("torch.nn", "torch.nn.functional")  # people patch losses there too

Lookup = tuple[Mapping[str, Any], str, Any]  # a namespace, a name, and what the name stood for


@functools.cache
def _global_paths(code: CodeType) -> list[list[str]]:
    """The globals that `code` reads, each with the attributes after it: `F.l1_loss` is one path."""
    paths, is_in_path = [], False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            paths.append([step.argval])
            is_in_path = True
        elif is_in_path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            is_in_path = False
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return paths + [path for each in nested for path in _global_paths(each)]


def _home(function: Any) -> str:
    """Where a function's code was defined. `functools.wraps` copies `__module__`, but not this."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "")
    return (function.__module__ or "") if isinstance(function, BuiltinFunctionType) else ""


def _name(function: Any) -> str:
    is_python = isinstance(function, FunctionType)
    return function.__code__.co_qualname if is_python else function.__name__


class Library:
    """Each `changed_` method returns the name of the first thing that has been changed, or None.

    Args:
        followed: The packages and modules whose functions compute the results. What they call is
            checked too.
        called: The packages whose functions those may call.
        decorator: The one that the library puts around such functions.
    """

    def __init__(
        self, followed: tuple[str, ...], called: tuple[str, ...], decorator: Callable[..., Any]
    ) -> None:
        self._followed, self._called = tuple(f"{each}." for each in followed), called
        self._decorated = decorator(lambda: None).__code__
        self._unchanged: dict[FunctionType, list[Lookup]] = {}

    def changed_method(self, cls: type, names: Sequence[str]) -> str | None:
        for name in names:
            if (method := self.own_method(cls, name)) is None:
                return name
            if changed := self._changed_call(method):
                return changed
        return None

    def changed_object(self, part: Any, names: Sequence[str]) -> str | None:
        """Like `changed_method`, but a method that is patched on `part` itself counts too."""
        patched = (name for name in names if name in vars(part))
        return next(patched, None) or self.changed_method(type(part), names)

    def changed_function(self, function: Any, name: str) -> str | None:
        """`function` should be the one that the library defines as `name`."""
        own = self._own(function, name)
        return name if own is None else self._changed_call(own)

    def defines(self, cls: type) -> bool:
        return self._follows(cls.__module__)

    def own_method(self, cls: type, name: str) -> FunctionType | None:
        """The method if it is the library's, whatever it calls. Our mixins are passed over."""
        for owner in cls.__mro__:
            if name in vars(owner) and not issubclass(owner, Mixin):
                return self._own(vars(owner)[name], f"{owner.__qualname__}.{name}")
        return None

    def _own(self, function: Any, name: str) -> FunctionType | None:
        function = self._undecorated(function)
        return function if self._follows(_home(function)) and _name(function) == name else None

    def _changed_call(self, function: FunctionType) -> str | None:
        # Reading bytecode is slow. So the names that it led to are kept, and only looked up again.
        lookups = self._unchanged.get(function)
        if lookups is None or not all(scope.get(key) is found for scope, key, found in lookups):
            lookups = []
            if changed := next(self._changed_calls(function, lookups, {function}), None):
                return changed
            self._unchanged[function] = lookups
        return None

    def _follows(self, module: str) -> bool:
        return f"{module}.".startswith(self._followed)

    def _undecorated(self, function: Any) -> Any:
        function = function.__func__ if isinstance(function, staticmethod) else function
        is_decorated = getattr(function, "__code__", None) is self._decorated
        return function.__wrapped__ if is_decorated else function

    def _changed_calls(
        self, function: FunctionType, lookups: list[Lookup], seen: set[FunctionType]
    ) -> Iterator[str]:
        for path in _global_paths(function.__code__):
            name, found = self._resolved(function.__globals__, path, lookups)
            found = self._undecorated(found)
            if not callable(found) or isinstance(found, type | MethodType):
                continue
            home = _home(found)
            if home.partition(".")[0] not in self._called or _name(found) != name:
                yield ".".join(path)
            elif self._follows(home) and found not in seen:
                seen.add(found)
                yield from self._changed_calls(found, lookups, seen)

    def _resolved(
        self, scope: Mapping[str, Any], path: list[str], lookups: list[Lookup]
    ) -> tuple[str, Any]:
        """The name and value that `path` leads to. It stops at a module like `math` or `torch`."""
        for name in path:
            lookups.append((scope, name, found := scope.get(name)))
            if callable(found) or not hasattr(found, "__dict__"):
                break
            if isinstance(found, ModuleType) and not (
                self._follows(found.__name__) or found.__name__ in _FUNCTIONAL
            ):
                break
            scope = vars(found)
        return name, found
