"""The size function, for the short path of `runtime/dense.py`: edges that are not sorted."""

import torch
from torch import Tensor

from tkernels.ops.graphs.edges import Edges
from tkernels.ops.scatter.dense import have_shape, tiles
from tkernels.ops.scatter.problem import VECTOR
from tkernels.ops.scatter.strategies import needs_order, sum_or_max
from tkernels.runtime.call import Call
from tkernels.runtime.dense import MAX_ELEMENTS, Sizes
from tkernels.runtime.groups import grouped
from tkernels.runtime.layout import divisor


@grouped
def gather_scatter(
    call: Call,
    result_dtype: torch.dtype,
    x: Tensor,
    weight: Tensor | None,
    at_source: Tensor | None,
    at_target: Tensor | None,
    edges: Edges,
    dim_size: int,
    reduce: str,
    term: str,
) -> Sizes:
    dtype, (n_sources, *features), n_edges = x.dtype, x.shape, edges.source.shape[0]
    if edges.source_order is not None or edges.target_order is not None:
        return None
    if needs_order(dtype, reduce, edges.deterministic) or x.numel() >= MAX_ELEMENTS:
        return None
    if n_sources < 2 or not have_shape((n_edges, *features[:-1]), weight):
        return None
    if at_source is not None and at_source.shape not in (x.shape, (n_sources,)):
        return None
    if not have_shape((dim_size, *features), at_target):
        return None
    has_wide_weight = weight is not None and not features  # as `Term.wide_operands` counts
    operands = 1 + (at_source is not None) + (at_target is not None) + has_wide_weight
    tuned_as = sum_or_max(dtype, reduce)
    sizes = tiles(call, tuned_as, dtype, edges.target, n_edges, dim_size, features, operands)
    if sizes is None:
        return None
    size_class, numbers = sizes
    size_class += tuple([size % VECTOR == 0 for size in features])
    return size_class, (*numbers, n_sources, *map(divisor, features[1:]))
