"""Any layer or aggregation, with our scatter and softmax in its own methods.

PyG imports those functions by name, in hundreds of modules. So a method that uses one runs as a
copy with other globals, and the modules stay as they are.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import torch

from tkernels.compat import _switching
from tkernels.compat.pyg import functions

_BASIC = {f"{name.title()}Aggregation": name for name in ("sum", "mean", "max", "min")}


def _or_stock(ours: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        out = ours(*args, **kwargs)
        return stock(*args, **kwargs) if out is NotImplemented else out

    return call


@functools.cache
def stand_ins() -> dict[FunctionType, Callable[..., Any]]:
    """For PyG's functions. A release in which they take other arguments is refused."""
    from torch_geometric import utils

    found = {}
    for ours in (functions.scatter, functions.softmax, functions.segment):
        stock = getattr(utils, ours.__name__)
        _switching.check_parameters("PyG", ours.__name__, stock, ours)
        found[stock] = _or_stock(ours, stock)
    return found


def _replaced(method: Any) -> dict[str, Callable[..., Any]]:
    """Its globals that have a stand-in, unless it assigns to one: a copy would lose that."""
    if not isinstance(method, FunctionType):
        return {}
    used = {name: method.__globals__.get(name) for name in method.__code__.co_names}
    found = {name: ours for name, x in used.items() for f, ours in stand_ins().items() if x is f}
    if found and any(x.opname == "STORE_GLOBAL" for x in dis.get_instructions(method)):
        return {}
    return found


def _with_stand_ins(stock: FunctionType, replaced: dict[str, Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        # Inductor fuses PyG's scatter with the messages before it, and could not fuse ours.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return stock(*args, **kwargs)
        return _switching.with_globals(stock, replaced)(*args, **kwargs)

    return method


class Scattering(_switching.Mixin):
    replaces: ClassVar[tuple[str, ...]] = ()

    basic_reduction: ClassVar[str | None] = None
    """What it is, if it is one of PyG's own aggregations that `gather_scatter` has."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        own = cls.__bases__[-1]
        if not issubclass(own, torch.nn.Module):  # a further mixin, not yet a switched class
            return
        if own.__module__ == "torch_geometric.nn.aggr.basic":
            cls.basic_reduction = _BASIC.get(own.__name__)
        for name in dir(own):
            if replaced := _replaced(method := inspect.getattr_static(cls, name, None)):
                setattr(cls, name, _with_stand_ins(method, replaced))


class Layer(Scattering):
    replaces: ClassVar[tuple[str, ...]] = ("_set_jittable_templates",)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """This runs on unpickling and writes methods onto the class, where they would hide ours."""
        switched, self.__class__ = self.__class__, _switching.own_class("accelerate", self)
        try:
            self._set_jittable_templates(raise_on_error)
        finally:
            self.__class__ = switched
