"""What a row contributes to its slot, or takes from it.

A *term* is an elementwise function of operands shaped like the rows, and of others shaped like the
slots. Kernels take it as a compile-time argument, so its values are never stored. Those that
gradients use have a twin in `formulas.py`. One whose first parameter is named `position` is given
the row's position along the axis.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.scatter.kernels import packing
from tkernels.ops.scatter.kernels.accumulators import decode, identity
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, position_of
from tkernels.runtime.kernels import address, exact_divide


class Operands(NamedTuple):
    """A term's arguments, in order."""

    positioned: Any  # whether the first is the row's position along the scattered axis
    are_edges: Any  # whether the rows are a graph's edges
    per_row: Any
    per_slot: Any
    edges: Any  # an `edges.Edges` if they are


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) if x.dtype.is_fp16() or x.dtype.is_bf16() else x


@triton.jit
def of_rows(
    operands: Operands, slots: Slots | None, row: tl.tensor, col: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    values = (position_of(slots, row),) if operands.positioned else ()
    for i in tl.static_range(len(operands.per_row)):
        values += (widen(tl.load(address(operands.per_row[i], 0, row, col), mask, 0)),)
    return values


@triton.jit
def of_slots(operands: Operands, slot: tl.tensor, col: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The terms of edges take these as they are stored, for they compare with rounded values."""
    values: tl.tuple = ()
    for i in tl.static_range(len(operands.per_slot)):
        x = tl.load(address(operands.per_slot[i], 0, slot, col), mask & (slot != DROPPED), 0)
        values += (x if operands.are_edges else widen(x),)
    return values


@triton.jit
def evaluate(
    TERM: tl.constexpr,
    operands: Operands,
    slots: Slots,
    row: tl.tensor,
    slot: tl.tensor,
    col: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """Rows are loaded whatever their slots are, so that they need not wait for the indices."""
    arguments = of_rows(operands, slots, row, col, mask) + of_slots(operands, slot, col, mask)
    return tl.broadcast_to(TERM(*arguments), mask.shape)


@triton.jit
def itself(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def negated(x: tl.tensor) -> tl.tensor:
    return x * -1


@triton.jit
def one(position: tl.tensor) -> tl.tensor:
    return tl.full(position.shape, 1, tl.int32)


@triton.jit
def mean_share(grad: tl.tensor, count: tl.tensor) -> tl.tensor:
    return exact_divide(grad, tl.maximum(count, 1).to(grad.dtype))


@triton.jit
def row_position(position: tl.tensor) -> tl.tensor:
    return position


# Extremes


@triton.jit
def tied(x: tl.tensor, best: tl.tensor) -> tl.tensor:
    """A NaN always is: it made the result NaN."""
    return (x == best) | (x != x)


@triton.jit
def packed_for_max(position: tl.tensor, x: tl.tensor) -> tl.tensor:
    return packing.pack(position, x, "max")


@triton.jit
def packed_for_min(position: tl.tensor, x: tl.tensor) -> tl.tensor:
    return packing.pack(position, x, "min")


@triton.jit
def tag_if_tied(position: tl.tensor, x: tl.tensor, key: tl.tensor) -> tl.tensor:
    is_best = tied(x, decode(key, x.dtype))
    return tl.where(is_best, packing.tag(position, x), identity("min", tl.int64))


@triton.jit
def share_if_tied(x: tl.tensor, best: tl.tensor, share: tl.tensor) -> tl.tensor:
    return tl.where(tied(x, best), share, 0)


@triton.jit
def all_to_arg(position: tl.tensor, grad: tl.tensor, arg: tl.tensor) -> tl.tensor:
    return tl.where(position == arg, grad, 0)


# Products


@triton.jit
def is_zero(x: tl.tensor) -> tl.tensor:
    return x == 0


@triton.jit
def factor(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, 1, x)


@triton.jit
def cofactor(x: tl.tensor, product: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """The product of the others, from that of the non-zero factors and the number of zeros."""
    return tl.where(zeros > (x == 0).to(tl.int32), 0, exact_divide(product, factor(x)))


# Exponentials. A `maximum` is a float or its key.


@triton.jit
def shifted_exp(x: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    return libdevice.exp(x - decode(maximum, x.dtype))


@triton.jit
def softmax(x: tl.tensor, maximum: tl.tensor, total: tl.tensor) -> tl.tensor:
    return exact_divide(shifted_exp(x, maximum), total)


@triton.jit
def log_softmax(x: tl.tensor, maximum: tl.tensor, total: tl.tensor) -> tl.tensor:
    return x - decode(maximum, x.dtype) - libdevice.log(total)


@triton.jit
def times(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * y


@triton.jit
def softmax_gradient(grad: tl.tensor, y: tl.tensor, dot: tl.tensor) -> tl.tensor:
    return y * (grad - dot)


@triton.jit
def log_softmax_gradient(grad: tl.tensor, y: tl.tensor, total: tl.tensor) -> tl.tensor:
    return grad - libdevice.exp(y) * total


@triton.jit
def logsumexp_gradient(x: tl.tensor, maximum: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """-inf has no weight, even in a slot that holds nothing else."""
    return tl.where(x == float("-inf"), 0, shifted_exp(x, maximum) * grad)


OF_GRADIENTS = {"place": row_position, "weight": shifted_exp} | {
    term.__name__: term
    for term in (
        itself, negated, one, mean_share, tied, share_if_tied, all_to_arg, is_zero, factor,
        cofactor, times, softmax_gradient, log_softmax_gradient, logsumexp_gradient,
    )
}  # fmt: skip
"""By the names that `formulas.FORMULAS` and exported programs give them."""
