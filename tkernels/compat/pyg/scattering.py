"""Any layer or aggregation, with our scatter and softmax in its own methods.

PyG imports those functions by name, in hundreds of modules. So a method that uses one runs as a
copy with other globals, and the modules stay as they are.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, ClassVar

import torch

from tkernels.compat import _switching
from tkernels.compat.pyg import functions, stock

STAND_INS: dict[str, Callable[..., Any]] = {
    ours.__name__: ours for ours in (functions.scatter, functions.softmax, functions.segment)
}
_BASIC = {f"{name.title()}Aggregation": name for name in ("sum", "mean", "max", "min")}


def _widened(index: Any) -> Any:
    """On the CPU, torch 2.14's `scatter_add_` has a wrong gradient if its index is int32."""
    is_narrow = isinstance(index, torch.Tensor) and index.is_cpu and index.dtype == torch.int32
    return index.long() if is_narrow else index


def _or_stock(function: FunctionType, *args: Any, **kwargs: Any) -> Any:
    """Each of the three functions takes its index second."""
    out = STAND_INS[function.__name__](*args, **kwargs)
    if out is not NotImplemented:
        return out
    kwargs = {name: _widened(x) if name == "index" else x for name, x in kwargs.items()}
    return function(*args[:1], *map(_widened, args[1:2]), *args[2:], **kwargs)


@functools.cache
def _assigns_a_global(code: CodeType) -> bool:
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    assigns = any(x.opname == "STORE_GLOBAL" for x in dis.get_instructions(code))
    return assigns or any(map(_assigns_a_global, inner))


def stand_ins(method: Any) -> dict[str, Callable[..., Any]]:
    """For the globals of a method. It gets none if it assigns to one: a copy would lose that."""
    if not isinstance(method, FunctionType):
        return {}
    found: dict[str, Callable[..., Any]] = {}
    for name in method.__code__.co_names:
        used: Any = method.__globals__.get(name)
        is_named_so = isinstance(used, FunctionType) and used.__name__ in STAND_INS
        if is_named_so and stock.is_pygs(used, used.__name__):
            found[name] = functools.partial(_or_stock, used)
    return {} if found and _assigns_a_global(method.__code__) else found


def redirection(cls: type, name: str) -> Callable[..., Any]:
    """It looks the method up at each call, since the class or its module may be patched later."""

    @functools.wraps(getattr(cls, name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses PyG's scatter with the messages before it, and could not fuse ours.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            function = getattr(cls, name)
            if replaced := stand_ins(function):
                return _switching.with_globals(function, replaced)(self, *args, **kwargs)
        return getattr(super(_switching.Mixin, self), name)(*args, **kwargs)

    return method


def redirect(switched: Any) -> None:
    """Give the stand-ins to each method of a switched class that has a use for them now."""
    for name in {*dir(switched.own_class)} - {*vars(switched)}:
        if stand_ins(inspect.getattr_static(switched, name, None)):
            switched.redirections[name] = redirection(switched.own_class, name)
            setattr(switched, name, switched.redirections[name])


class Scattering(_switching.Mixin):
    replaces: ClassVar[tuple[str, ...]] = ()
    own_class: ClassVar[Any]
    redirections: ClassVar[dict[str, Callable[..., Any]]]

    basic_reduction: ClassVar[str | None] = None
    """What it is, if it is one of PyG's own aggregations that `gather_scatter` has."""

    passed_by: ClassVar[dict[str, str]]
    """Each method whose work a fused layer does, with the qualified name of PyG's."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = cls.__bases__[-1]
        if issubclass(own, _switching.Mixin):  # a further mixin, or a subclass of a switched class
            return
        cls.own_class, cls.redirections = own, {}
        if own.__module__ == "torch_geometric.nn.aggr.basic":
            cls.basic_reduction = _BASIC.get(own.__name__)
            cls.passed_by = {
                "__call__": "Aggregation.__call__",
                "forward": f"{own.__name__}.forward",
                "reduce": "Aggregation.reduce",
            }
        redirect(cls)


class Fusable(Scattering):
    """`FusedAggregation` and `MultiAggregation` look an aggregation's `__class__` up in a set."""

    @property
    def __class__(self) -> Any:
        return self.own_class

    @__class__.setter
    def __class__(self, cls: type) -> None:
        vars(object)["__class__"].__set__(self, cls)


class Layer(Scattering):
    replaces: ClassVar[tuple[str, ...]] = ("_set_jittable_templates",)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """This runs on copying and writes methods onto the class, where they would hide ours."""
        switched, self.__class__ = self.__class__, self.own_class
        try:
            self._set_jittable_templates(raise_on_error)
        finally:
            self.__class__ = switched
