"""Finds a model's layers and aggregations, and switches them."""

import logging
from typing import Any, TypeVar

from torch import nn

from tkernels.compat import _switching
from tkernels.compat.pyg import fusing, scattering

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


def _mixin(cls: type) -> type[_switching.Mixin]:
    from torch_geometric.nn import MessagePassing

    if not issubclass(cls, MessagePassing):
        return scattering.Scattering
    mixin = fusing.Fused if fusing.can_fuse(cls) else scattering.Layer
    _switching.check_interface("PyG", mixin, MessagePassing)
    return mixin


def _switch(part: Any, mixins: list[type]) -> None:
    """After explaining, PyG leaves its class's `propagate` bound on the layer itself."""
    bound = getattr(vars(part).get("propagate"), "__func__", part)
    if bound is getattr(type(part), "_jinja_propagate", None):
        del part.propagate
    _switching.switch(part, mixins)


def accelerate(model: _Model) -> _Model:
    """Switch a PyTorch Geometric model, or a single layer, in place, and return it.

    `GCNConv`, `SAGEConv`, `GINConv`, `GraphConv` and `GATConv` then store no messages. Other layers
    and the aggregations get our scatter and softmax. Which is which is logged at level INFO.
    """
    parts = _parts("accelerate", model)
    scattering.stand_ins()
    mixins = {name: _mixin(cls) for name, (_, cls) in parts.items()}
    for name, (part, _) in parts.items():
        _switch(part, [mixins[name]])
    for name, (part, cls) in parts.items():
        if isinstance(part, fusing.Fused) and getattr(part.aggr_module, "basic_reduction", None):
            _log.info("%s (%s): fused", name or "model", cls.__name__)
        elif "aggr_module" not in name.split("."):  # a layer's line stands for its aggregation
            _log.info("%s (%s): scatter and softmax", name or "model", cls.__name__)
    return model


def restore(model: _Model) -> _Model:
    """Undo `accelerate`, in place, and return the model."""
    for part, _ in _parts("restore", model).values():
        _switch(part, [])
    return model
