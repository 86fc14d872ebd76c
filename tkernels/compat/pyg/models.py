"""Finds a model's layers and aggregations, and switches them."""

import logging
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat.pyg import attention, functions, fusing, layers, scattering, stock

_Model = TypeVar("_Model", bound=nn.Module)
_log = logging.getLogger("tkernels.compat.pyg")


def _parts(fn: str, model: nn.Module) -> dict[str, tuple[Any, type]]:
    """By name, each with the class that it has when it is not switched."""
    from torch_geometric.nn import Aggregation, MessagePassing

    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    found = {name: x for name, x in modules if isinstance(x, MessagePassing | Aggregation)}
    if not found:
        raise TypeError(
            f"{fn}: model must have a MessagePassing layer or an Aggregation of PyG, "
            f"got {type(model).__name__}"
        )
    return {name: (x, _switching.own_class(fn, x)) for name, x in found.items()}


def _check_functions() -> None:
    """Refuse a release in which they take other arguments. A user's patch may take any."""
    from torch_geometric import utils

    for name, ours in scattering.STAND_INS.items():
        if stock.is_pygs(function := getattr(utils, name), name):
            _switching.check_parameters("PyG", name, function, ours)


def _mixin(cls: type) -> type[_switching.Mixin]:
    from torch_geometric.nn import MessagePassing
    from torch_geometric.nn.aggr.fused import FusedAggregation

    if not issubclass(cls, MessagePassing):
        return (
            scattering.Fusable if cls in FusedAggregation.FUSABLE_AGGRS else scattering.Scattering
        )
    mixin: type[_switching.Mixin] = scattering.Layer
    if fusing.has_recipe(cls, layers.FORWARD):
        mixin = attention.Attending
    elif fusing.has_recipe(cls, layers.PROPAGATE):
        mixin = fusing.Fused
    _switching.check_interface("PyG", mixin, MessagePassing)
    return mixin


def _switch(part: Any, mixins: list[type]) -> None:
    """After explaining, PyG leaves its class's `propagate` bound on the layer itself."""
    bound = getattr(vars(part).get("propagate"), "__func__", part)
    if bound is getattr(type(part), "_jinja_propagate", None):
        del part.propagate
    _switching.switch(part, mixins)


def _has_stand_ins(part: Any) -> bool:
    """Every aggregation inherits `reduce`, but some, such as an LSTM, never call it."""
    used = {name for name in part.redirections if scattering.stand_ins(stock.method(part, name))}
    if "reduce" in used:
        codes = (
            getattr(stock.method(part, name), "__code__", None) for name in dir(part.own_class)
        )
        if not any(code and "reduce" in code.co_names for code in codes):
            used.remove("reduce")
    inner = (x for x in part.children() if isinstance(x, scattering.Scattering))
    return bool(used) or any(map(_has_stand_ins, inner))


def _outcome(part: Any) -> str:
    outcome = "scatter and softmax" if _has_stand_ins(part) else "PyG's code"
    if not isinstance(part, fusing.Fused):
        return outcome
    obstacle = None
    if part.recipe is not None:
        obstacle = fusing.bypassed(part) or fusing.obstacle(part, part.recipe)
        outcome = outcome if obstacle else "fused but for its attention scores"
    if isinstance(part, attention.Attending):
        obstacle = obstacle or attention.obstacle(part)
    return f"{outcome}, since {obstacle}" if obstacle else "fused"


def accelerate(model: _Model) -> _Model:
    """Switch a PyTorch Geometric model, or a single layer, in place, and return it.

    `GCNConv`, `SAGEConv`, `GINEConv`, `GATv2Conv`, `TransformerConv` and about thirty more layers
    then store no messages. Other layers and the aggregations get our scatter and softmax. Which is
    which is logged at level INFO.
    """
    parts = _parts("accelerate", model)
    _check_functions()
    mixins = {name: _mixin(cls) for name, (_, cls) in parts.items()}
    for name, (part, _) in parts.items():
        _switch(part, [mixins[name]])
    for switched in {type(part) for part, _ in parts.values()}:
        scattering.redirect(switched)  # the class may have been patched when it was first met
    for name, (part, cls) in parts.items():
        if "aggr_module" not in name.split("."):  # a layer's line stands for its aggregation
            _log.info("%s (%s): %s", name or "model", cls.__name__, _outcome(part))
    if not any(x.is_cuda for x in model.parameters()):
        _log.info(
            "On the CPU, PyG's code runs for messages of under %d values in all, or %d an edge",
            functions.FEWEST_CPU_VALUES,
            functions.NARROWEST_CPU_ROW,
        )
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    for part, _ in _parts("restore", model).values():
        _switch(part, [])
    return model
