"""Whether the code that we would pass by is still PyG's own.

People change a layer by subclassing, by hooks, and by patching objects, classes and modules, before
`accelerate` or after it. So each call looks again.
"""

from typing import Any

import torch

_CALLS = {
    "scatter": ("broadcast",),
    "segment": ("_torch_segment",),
    "softmax": ("scatter", "segment", "maybe_num_nodes"),
    "Aggregation.reduce": ("scatter", "segment", "expand_left"),
    "EGConv.aggregate": ("scatter",),
    "GATConv.edge_update": ("softmax",),
    "GATv2Conv.edge_update": ("softmax",),
    "TransformerConv.message": ("softmax",),
    "HANConv.message": ("softmax",),
    "AGNNConv.message": ("softmax",),
}
"""The functions that each of these calls, by the names that they have in its module."""

_MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_pygs(function: Any, name: str) -> bool:
    """Whether it is PyG's function of this qualified name, and so are those that it calls.

    Its globals say where its code was defined, and `functools.wraps` does not copy them.
    """
    scope = getattr(function, "__globals__", {})
    if not scope.get("__name__", "").startswith("torch_geometric."):
        return False
    callees = _CALLS.get(name, ())
    if "softmax" in callees and "F" in scope and not _has_torchs_functions(scope["F"]):
        return False
    return function.__qualname__ == name and all(is_pygs(scope.get(x), x) for x in callees)


def _has_torchs_functions(functional: Any) -> bool:
    """The two that attention layers call around their softmax."""
    functions = (getattr(functional, name, None) for name in ("leaky_relu", "dropout"))
    return all(getattr(x, "__globals__", None) is vars(torch.nn.functional) for x in functions)


def is_generated(function: Any, name: str) -> bool:
    """PyG writes a module with a `propagate` and a `collect` for each class of layer."""
    scope = getattr(function, "__globals__", {})
    return "CollectArgs" in scope and scope.get(name) is function


# As for `_switching.is_traced`: Dynamo must call these, since it cannot trace a function's globals.
vars(is_pygs)["_dynamo_marked_constant"] = vars(is_generated)["_dynamo_marked_constant"] = True


def method(part: Any, name: str) -> Any:
    """The function that a switched part runs, looking through our redirection of it."""
    if name in part.__dict__:
        return part.__dict__[name]
    function = getattr(type(part), name, None)
    return (
        getattr(part.own_class, name) if function is part.redirections.get(name, ()) else function
    )


def has_hooks(module: Any) -> bool:
    """Its own, or those on all modules."""
    return any(
        getattr(module, hooks) or getattr(torch.nn.modules.module, f"_global{hooks}")
        for hooks in _MODULE_HOOKS
    )
