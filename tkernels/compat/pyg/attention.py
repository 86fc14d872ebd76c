"""The layers whose `forward` can return attention weights. If it is not asked to, none are made.

PyG's own `forward` still runs, with its projections, self-loops and residuals. It is given a
`_Deferring` for its `self`, so the layer holds no state of the call, and may serve several threads.
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from tkernels.compat._switching import is_traced
from tkernels.compat.pyg import fusing, layers, scattering, stock
from tkernels.compat.pyg.layers import Recipe
from tkernels.ops.graphs.attention.checks import MAX_FEATURES


def obstacle(layer: Any) -> str | None:
    """What would read or change an `Attending` layer's scores or messages."""
    if found := fusing.bypassed(layer) or fusing.obstacle(layer, layer.attention_recipe):
        return found
    if layer.out_channels > MAX_FEATURES:
        return f"a head has more than {MAX_FEATURES} features"
    if "edge_update" in layer.attention_recipe.methods:
        if layer._edge_update_forward_hooks or layer._edge_update_forward_pre_hooks:
            return "it has a hook"
        updater = stock.method(layer, "edge_updater")
        if found := fusing.changed_driver(layer, updater, "edge_updater", "edge_collect"):
            return found
    return fusing.changed(layer, layer.attention_passed_by)


class _Deferring:
    """The layer, except that the work of `edge_updater` is put off until `propagate`."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.deferred: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def edge_updater(self, edge_index: Any, **given: Any) -> None:
        self.deferred = given

    def propagate(self, edge_index: Any, alpha: None = None, **given: Any) -> Any:
        layer = self.layer
        out = fusing.fused(layer, layer.attention_recipe, edge_index, **{**given, **self.deferred})
        if out is not None:
            return out
        if self.deferred:
            weights = layer.edge_updater(edge_index, **self.deferred)
            return layer.propagate(edge_index, alpha=weights, **given)
        out = layer.propagate(edge_index, **given)
        layer._alpha = None  # `message` left the weights there, and `forward` would clear only ours
        return out


def _forward(own: Any, position: int) -> Callable[..., Any]:
    """With the signature of the class's own, which `torch.export` reads.

    `position` is that of `return_attention_weights`, the last of PyG's arguments.
    """
    otherwise = scattering.redirection(own, "forward")

    @functools.wraps(own.forward)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        flags = *args[position:], kwargs.get("return_attention_weights")
        if any(flag is not None for flag in flags) or is_traced() or obstacle(self):
            return otherwise(self, *args, **kwargs)
        return own.forward(_Deferring(self), *args, **kwargs)

    return forward


class Attending(fusing.Fused):
    attention_recipe: ClassVar[Recipe]
    attention_passed_by: ClassVar[dict[str, str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "own_class" not in vars(cls):
            return
        name = fusing.pygs_class(cls).__name__
        cls.attention_recipe = layers.FORWARD[name]
        methods = "forward", *cls.attention_recipe.methods
        cls.attention_passed_by = {method: f"{name}.{method}" for method in methods}
        position = 4 if name == "GATConv" else 3  # which alone takes a `size`
        cls.forward = cls.redirections["forward"] = _forward(cls.own_class, position)
