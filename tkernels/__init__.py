"""Triton kernels for box IoU, matching, scatter and broadcast elementwise operators."""

import importlib
from types import ModuleType

from tkernels.ops.boxes.api import Kept, box_iou, box_iou_loss, nms
from tkernels.ops.elementwise.api import (
    add,
    atan2,
    bitwise_and,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    div,
    eq,
    floor_divide,
    fmod,
    ge,
    gt,
    le,
    logical_and,
    logical_or,
    logical_xor,
    lt,
    maximum,
    minimum,
    mul,
    ne,
    pow,
    quantized_compare,
    remainder,
    squared_difference,
    sub,
)
from tkernels.ops.graphs.api import gather_scatter
from tkernels.ops.graphs.attention.api import graph_attention
from tkernels.ops.losses.api import focal_loss
from tkernels.ops.matching.api import (
    Assignment,
    Matching,
    argmax_match,
    assign_boxes,
    assign_task_aligned,
    bipartite_match,
    linear_assignment,
)
from tkernels.ops.scatter.api import (
    Extremes,
    scatter,
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_max,
    scatter_min,
    scatter_nd,
    scatter_nd_,
    scatter_softmax,
    segment_csr,
    sort_index,
)
from tkernels.ops.scatter.sorted_index import SortedIndex
from tkernels.tuning import explain, tune

__version__ = "0.2.0"

__all__ = [
    "Assignment",
    "Extremes",
    "Kept",
    "Matching",
    "SortedIndex",
    "add",
    "argmax_match",
    "assign_boxes",
    "assign_task_aligned",
    "atan2",
    "bipartite_match",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "box_iou",
    "box_iou_loss",
    "div",
    "eq",
    "explain",
    "floor_divide",
    "fmod",
    "focal_loss",
    "gather_scatter",
    "ge",
    "graph_attention",
    "gt",
    "le",
    "linear_assignment",
    "logical_and",
    "logical_or",
    "logical_xor",
    "lt",
    "maximum",
    "minimum",
    "mul",
    "ne",
    "nms",
    "pow",
    "quantized_compare",
    "remainder",
    "scatter",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_min",
    "scatter_nd",
    "scatter_nd_",
    "scatter_softmax",
    "segment_csr",
    "sort_index",
    "squared_difference",
    "sub",
    "tune",
]


def __getattr__(name: str) -> ModuleType:
    """`tkernels.testing` needs Triton, so it is imported when first used, as is `compat`."""
    if name in ("compat", "testing"):
        return importlib.import_module(f"tkernels.{name}")
    raise AttributeError(f"module 'tkernels' has no attribute {name!r}")
