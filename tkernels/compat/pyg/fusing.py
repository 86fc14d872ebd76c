"""A layer's `propagate` as one recipe of `layers.py`, wherever that does what PyG's would."""

import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor

from tkernels.compat._replacing import takes_cpu_path
from tkernels.compat._switching import is_traced
from tkernels.compat.pyg import functions, layers, stock
from tkernels.compat.pyg.graph import Graph
from tkernels.compat.pyg.layers import Recipe
from tkernels.compat.pyg.scattering import Layer
from tkernels.ops.graphs.attention.checks import MAX_FEATURES
from tkernels.runtime import dtypes, guard

_INHERITED = "aggregate", "update", "_collect", "_lift", "_index_select", "_index_select_safe"
"""The methods of `MessagePassing` that its `propagate` calls, and ours does not."""

_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate")
    for when in ("", "_pre")
]


def pygs_class(cls: type) -> Any:
    """The nearest of PyG's classes that it is or derives from."""
    return next((x for x in cls.__mro__ if x.__module__.startswith("torch_geometric.")), object)


def has_recipe(cls: type, table: dict[str, Recipe]) -> bool:
    """Not in a release of PyG whose methods take other arguments. A user's patch may take any."""
    base = pygs_class(cls)
    if base.__name__ not in table:
        return False
    for name, wanted in table[base.__name__].methods.items():
        if (method := vars(base).get(name)) is None:
            return False
        is_stock = stock.is_pygs(method, f"{base.__name__}.{name}")
        if is_stock and [*inspect.signature(method).parameters] != ["self", *wanted.split()]:
            return False
    return True


def changed(part: Any, passed_by: dict[str, str]) -> str | None:
    for name, qualified in passed_by.items():
        if not stock.is_pygs(stock.method(part, name), qualified):
            return f"{qualified} is not PyG's"
    return None


def changed_driver(layer: Any, function: Any, name: str, collect: str) -> str | None:
    """`propagate` and `edge_updater` are PyG's general ones, or those it wrote for the class."""
    if not stock.is_generated(function, name):
        return None if stock.is_pygs(function, f"MessagePassing.{name}") else f"{name} is not PyG's"
    is_stock = stock.is_generated(stock.method(layer, collect), collect)
    return None if is_stock else f"{collect} is not PyG's"


def obstacle(layer: Any, recipe: Recipe) -> str | None:
    """What would read or change a `Fused` layer's messages, or reduce them in another way."""
    aggregation = layer.aggr_module
    reduce = getattr(aggregation, "basic_reduction", None)
    if reduce is None:
        return "its aggregation is no plain sum, mean, max or min"
    if recipe.is_attention and reduce != "sum":
        return "its aggregation is no sum"
    if layer.explain:
        return "it is being explained"
    if stock.has_hooks(aggregation) or any(getattr(layer, hooks) for hooks in _HOOKS):
        return "it has a hook"
    return (
        changed_driver(layer, layer.own_class.propagate, "propagate", "collect")
        or changed(layer, layer.passed_by)
        or changed(aggregation, aggregation.passed_by)
    )


def bypassed(layer: Any) -> str | None:
    """Why a call of the layer's `propagate` would not come straight to ours."""
    if layer.explain:
        return "it is being explained"
    if layer.decomposed_layers > 1:
        return "it has decomposed_layers"
    method = stock.method(layer, "propagate")
    return (
        None if getattr(method, "__func__", method) is Fused.propagate else "propagate is not PyG's"
    )


def _is_edge_list(edges: Any) -> bool:
    is_dense = isinstance(edges, Tensor) and edges.layout == torch.strided
    return is_dense and edges.dtype in dtypes.INDICES


def _is_for_pyg(layer: Any, edge_index: Any, x: Tensor, others: list[Any]) -> bool:
    """Whether PyG serves this call as well as we would, or reads it in another way."""
    is_small = functions.is_small_for_the_cpu(x, layer.node_dim, edge_index.numel() // 2)
    is_sorted = getattr(edge_index, "is_sorted_by_col", False)
    if not (is_sorted and layer.fuse and layer.SUPPORTS_FUSED_EDGE_INDEX):
        return is_small
    # PyG takes these edges for a sparse matrix, and multiplies by it whatever the flow is.
    if layer.flow != "source_to_target":
        return True
    if not takes_cpu_path(x) or edge_index.dtype != torch.int64:
        return False
    is_plain_sum = layer.aggr in ("sum", "add", "mean") and x.ndim == 2
    return is_small or (is_plain_sum and not guard.wants_gradient(others))


def _argument(operand: str) -> str:
    """`propagate` takes an `x`, of which `message` gets the rows `x_j` and `x_i`."""
    return operand[:-2] if operand.endswith(("_i", "_j")) else operand


def _is_pair(nodes: Any) -> bool:
    return isinstance(nodes, tuple | list) and len(nodes) == 2


def _is_generated(layer: Any, recipe: Recipe) -> bool:
    names = ["propagate", "edge_updater"] if "edge_update" in recipe.methods else ["propagate"]
    return all(stock.is_generated(getattr(layer.own_class, name), name) for name in names)


def _operands(layer: Any, recipe: Recipe, given: dict[str, Any]) -> list[Any] | None:
    """Of a pair of node sets, the sources come first.

    With the flow reversed, PyG's general code takes them second, and what it generates does not.
    """
    if {*given} != {_argument(name) for name in recipe.operands}:
        return None
    found = []
    for name in recipe.operands:
        operand = given[_argument(name)]
        if name != _argument(name) and _is_pair(operand):
            is_reversed = layer.flow != "source_to_target" and operand[0] is not operand[1]
            if is_reversed and not _is_generated(layer, recipe):
                return None
            operand = operand[1 if name.endswith("_i") else 0]
        if operand is not None and not functions.is_dense_real(operand):
            return None
        found.append(operand)
    return found


def _graph(
    layer: Any, recipe: Recipe, edge_index: Any, size: Any, given: dict[str, Any], x: Tensor
) -> Graph:
    """PyG's own methods find the sizes, and refuse those that do not agree."""
    start, end = (0, 1) if layer.flow == "source_to_target" else (1, 0)
    sizes = layer._check_input(edge_index, size)
    for name in recipe.operands:
        if name != _argument(name):
            nodes, side = given[_argument(name)], end if name.endswith("_i") else start
            for place, each in enumerate(nodes) if _is_pair(nodes) else [(side, nodes)]:
                if isinstance(each, Tensor):
                    layer._set_size(sizes, place, each)
    n_targets = sizes[start] if sizes[end] is None else sizes[end]
    return Graph(
        edge_index[start],
        edge_index[end],
        int(n_targets) if isinstance(n_targets, Tensor) else n_targets,
        layer.node_dim % x.ndim,
        getattr(layer, "cached", False) or getattr(edge_index, "is_sorted", False),
    )


def _extra_rows(recipe: Recipe, graph: Graph, x: Tensor, others: list[Any]) -> int:
    """How many more rows we would hold than PyG, which has one for each edge. Usually negative.

    Ours have one for each node: accumulators, and the operands that backward reads.
    """
    n_sources, n_targets = x.shape[graph.axis], graph.n_targets
    rows = 0 if recipe.is_attention else functions.scratch_rows(x, n_targets)
    if guard.wants_gradient([x]) and (scratch := functions.scratch_rows(x, n_sources)):
        # We hold the result's gradient too, which PyG frees once it has gathered it. That counts
        # only for plain messages: for any others, PyG's backward has a second row for each edge.
        is_plain = all(each is None for each in others)
        rows = max(rows, scratch + (n_targets if is_plain else 0))
    if recipe.is_attention and guard.wants_gradient([x, *others]):
        rows = max(rows, n_sources + n_targets)
    elif guard.wants_gradient(others):
        rows = max(rows, n_sources)
    return rows - graph.n_edges


def fused(
    layer: Any, recipe: Recipe, /, edge_index: Any, size: Any = None, **given: Any
) -> Tensor | None:
    """For a layer that has no obstacle. None if this call must be PyG's."""
    operands = _operands(layer, recipe, given) if _is_edge_list(edge_index) else None
    if operands is None:
        return None
    x, *others = operands
    if not functions.is_dense_float(x) or x.ndim < 2 or _is_for_pyg(layer, edge_index, x, others):
        return None
    graph = _graph(layer, recipe, edge_index, size, given, x)
    if functions.costs_memory(x, graph.axis, _extra_rows(recipe, graph, x, others)):
        return None
    if recipe.is_attention and (graph.axis != 0 or x.shape[-1] > MAX_FEATURES):
        return None
    for name, operand in zip(recipe.operands, operands, strict=True):
        is_at_target = name.endswith("_i") and operand is not None
        if is_at_target and operand.shape[graph.axis] != graph.n_targets:
            return None
    return recipe.run(layer, graph, *operands)


class Fused(Layer):
    replaces = (*Layer.replaces, "_check_input", "_set_size")
    recipe: ClassVar[Recipe | None] = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "own_class" not in vars(cls):  # a further mixin, or a subclass of a switched class
            return
        base = pygs_class(cls)
        cls.recipe = layers.PROPAGATE.get(base.__name__)
        cls.passed_by = {name: f"MessagePassing.{name}" for name in _INHERITED}
        own = ["message_and_aggregate"] if "message_and_aggregate" in vars(base) else []
        for name in (*(cls.recipe.methods if cls.recipe else ()), *own):
            cls.passed_by[name] = f"{base.__name__}.{name}"

    def propagate(self, /, *args: Any, **kwargs: Any) -> Any:
        """A subclass's own may take any arguments."""
        is_known = len(args) + ("edge_index" in kwargs) == 1 and not is_traced()
        out = None
        if is_known and self.recipe is not None and not obstacle(self, self.recipe):
            out = fused(self, self.recipe, *args, **kwargs)
        return super().propagate(*args, **kwargs) if out is None else out

    _jinja_propagate = propagate  # which PyG puts back when it has done explaining
