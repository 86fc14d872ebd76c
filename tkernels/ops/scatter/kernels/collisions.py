"""Atomic reduction of a tile, with colliding rows first combined in registers.

Atomics on one address run one after another, so collisions set a scatter's speed. The host sees no
values; each tile therefore samples its own indices, and only on finding a repeat does it

1. reduce all rows bound for the sample's commonest slot to one, and
2. scan runs of equal neighbours, leaving the last row of each to stand for the run.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.accumulators import identity
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, slot_of
from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided

SAMPLE = tl.constexpr(16)
"""Enough that a slot which takes half of all rows is missed in fewer than 1 tile in 3,000."""


@triton.jit
def _run_sum(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tl.tuple:
    return tl.where(b_starts, b, a + b), a_starts | b_starts


@triton.jit
def _run_max(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tl.tuple:
    return tl.where(b_starts, b, tl.maximum(a, b)), a_starts | b_starts


@triton.jit
def _run_min(a: tl.tensor, a_starts: tl.tensor, b: tl.tensor, b_starts: tl.tensor) -> tl.tuple:
    return tl.where(b_starts, b, tl.minimum(a, b)), a_starts | b_starts


@triton.jit
def _scan_runs(value: tl.tensor, starts: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    pair = (value, tl.broadcast_to(starts, value.shape))
    if REDUCE == "add":
        value, _ = tl.associative_scan(pair, 0, _run_sum)
    elif REDUCE == "max":
        value, _ = tl.associative_scan(pair, 0, _run_max)
    else:
        value, _ = tl.associative_scan(pair, 0, _run_min)
    return value


@triton.jit
def _reduce_rows(value: tl.tensor, chosen: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    value = tl.where(chosen, value, identity(REDUCE, value.dtype))
    if REDUCE == "add":
        total = tl.sum(value, 0, keep_dims=True)
    elif REDUCE == "max":
        total = tl.max(value, 0, keep_dims=True)
    else:
        total = tl.min(value, 0, keep_dims=True)
    return total


@triton.jit
def _atomic(ptr: tl.tensor, value: tl.tensor, mask: tl.tensor, REDUCE: tl.constexpr) -> None:
    """Relaxed and with the result unused, this is one instruction that nothing waits for."""
    if value.dtype.is_int():  # never vectors, so a mask for each element costs nothing
        mask &= value != identity(REDUCE, value.dtype)
    if REDUCE == "add":
        tl.atomic_add(ptr, value, mask, sem="relaxed")
    elif REDUCE == "max":
        tl.atomic_max(ptr, value, mask, sem="relaxed")
    else:
        tl.atomic_min(ptr, value, mask, sem="relaxed")


@triton.jit
def _most_frequent(slots: Slots, first_row: tl.tensor) -> tl.tensor:
    """The slot that occurs most often among the tile's first rows; DROPPED if none repeats."""
    lane = tl.arange(0, SAMPLE)
    sample = slot_of(slots, first_row + lane, True)
    others = slot_of(slots, first_row + lane[:, None], True)
    count = tl.sum(((others == sample) & (sample != DROPPED)).to(tl.int32), 0)
    vote = tl.max(count * SAMPLE + lane, 0)
    return slot_of(slots, first_row + vote % SAMPLE, vote >= 2 * SAMPLE)


@triton.jit
def accumulate(
    target: Strided, slots: Slots, first_row: tl.tensor, slot: tl.tensor,
    col: tl.tensor, in_cols: tl.tensor, value: tl.tensor, REDUCE: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce `value` [ROWS, COLS] into `target` at `slot` [ROWS, 1]. Max and min take integers."""
    ROWS: tl.constexpr = value.shape[0]
    tl.static_assert(ROWS >= SAMPLE)
    pending = slot != DROPPED
    hot = _most_frequent(slots, first_row)
    if hot != DROPPED:
        _atomic(
            address(target, 0, hot, col), _reduce_rows(value, slot == hot, REDUCE), in_cols, REDUCE
        )
        pending &= slot != hot

        lane = tl.arange(0, ROWS)[:, None]
        continues = pending & (slot == slot_of(slots, first_row + lane - 1, lane > 0))
        if tl.max(continues.to(tl.int32)) > 0:
            value = _scan_runs(value, ~continues, REDUCE)
            pending &= slot != slot_of(slots, first_row + lane + 1, lane < ROWS - 1)
    _atomic(address(target, 0, slot, col), value, pending & in_cols, REDUCE)
