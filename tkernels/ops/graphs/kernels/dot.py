"""The gradient of the edges' weights: for each, a dot product of the rows at its two ends."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.graphs.kernels.terms import is_best
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, is_within, slot_of
from tkernels.ops.scatter.kernels.terms import widen
from tkernels.runtime.kernels import address, convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


class Rows(NamedTuple):
    """Each is a Strided of nodes or edges x heads x features."""

    at_source: Any
    at_target: Any
    best: Any  # if not None, only the features count in which the edge's message equals this
    weight: Any  # of that message. Given with `best`


@triton.jit
def edge_dot_kernel(
    out_ptr: tl.tensor, rows: Rows, sources: Slots, targets: Slots, order: Strided | None,
    heads: Divisor, n_features: tl.tensor, PAIRS: tl.constexpr, FEATURES: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes some (edge, head) pairs. A dropped edge gets 0.

    In the `order` of either end, neighbouring edges read the same row there, which stays in cache.
    """
    edge, head = divide(program_index(n_features) * PAIRS + tl.arange(0, PAIRS)[:, None], heads)
    real = edge < sources.n_rows
    if order is not None:
        listed = tl.load(address(order, 0, edge, 0), real, 0)
        real &= is_within(listed, sources.n_rows)
        edge = listed.to(edge.dtype)
    source, target = slot_of(sources, edge, real), slot_of(targets, edge, real)
    kept = (source != DROPPED) & (target != DROPPED)
    if rows.best is not None:
        weight = tl.load(address(rows.weight, edge, head, 0), kept, 0)

    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    total = tl.zeros([PAIRS, FEATURES], tl.float64 if DTYPE == tl.float64 else tl.float32)
    for first in range(0, n_features, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, :]
        mask = kept & (feature < n_features)
        x = tl.load(address(rows.at_source, source, head, feature), mask, 0)
        y = tl.load(address(rows.at_target, target, head, feature), mask, 0)
        product = widen(x) * widen(y)
        if rows.best is not None:
            best = tl.load(address(rows.best, target, head, feature), mask, 0)
            product = tl.where(is_best(weight, x, best), product, 0)
        total += product
    total = tl.sum(total, 1, keep_dims=True)
    tl.store(out_ptr + edge * heads.value + head, convert(total, DTYPE), real)
