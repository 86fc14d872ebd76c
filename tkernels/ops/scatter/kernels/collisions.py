"""Atomic reduction of a tile, with colliding rows first combined in registers.

Atomics on one address run one after another, so collisions set a scatter's speed.

Where rows are wide, a thread holds several consecutive ones. It adds up a *run* of equal neighbours
as it goes, and sends it when the slot changes. Narrow rows must lie in neighbouring threads to be
loaded in whole sectors, and there a run takes a scan, which is dear.

The host sees no values. Each tile therefore compares a sample of its indices with the next two, and

1. if runs are long and rows narrow, scans them, leaving the last row of each to stand for it;
2. or, if a slot comes back after another, reduces all rows bound for the commonest slot to one.

Of many values for one slot, few can be the maximum or minimum. A load shows that with no atomic.
"""

import triton
import triton.language as tl

from tkernels.ops.scatter.kernels.accumulators import combine, identity
from tkernels.ops.scatter.kernels.slots import DROPPED, Slots, slot_of
from tkernels.runtime.kernels import address
from tkernels.runtime.layout import Strided

SAMPLE = tl.constexpr(32)
"""Rows compared with their neighbours: one for each lane, so that counting needs no barrier."""

VOTERS = tl.constexpr(16)
"""The rows from a tile's start whose commonest slot is taken for the hot one."""

LONG_RUN, LONG_SCALAR_RUN = tl.constexpr(4), tl.constexpr(2)
"""The mean length from which runs are scanned, with vector atomics and without. Set by counts."""

CROWDED = tl.constexpr(8)
"""The mean number of rows a slot from which each atomic is preceded by a load. Not timed."""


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
def _reduce_rows(value: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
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
def _repeats(slots: Slots, first_row: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """How many sampled rows share a slot with the next row, and how many only with the second."""
    row = first_row + tl.arange(0, SAMPLE) * ROWS // SAMPLE
    slot = slot_of(slots, row, True)
    returns = tl.where(slot == slot_of(slots, row + 2, True), 1 << 8, 0)
    votes = tl.where(slot == slot_of(slots, row + 1, True), 1, returns)
    counts = tl.sum(tl.where(slot != DROPPED, votes, 0))
    return counts & 0xFF, counts >> 8


@triton.jit
def _most_frequent(slots: Slots, first_row: tl.tensor) -> tl.tensor:
    """The slot that occurs most often among the tile's first rows; DROPPED if none repeats."""
    lane = tl.arange(0, VOTERS)
    sample = slot_of(slots, first_row + lane, True)
    others = slot_of(slots, first_row + lane[:, None], True)
    count = tl.sum(((others == sample) & (sample != DROPPED)).to(tl.int32), 0)
    vote = tl.max(count * VOTERS + lane, 0)
    return slot_of(slots, first_row + vote % VOTERS, vote >= 2 * VOTERS)


@triton.jit
def _without_losers(
    target: Strided,
    slot: tl.tuple,
    col: tl.tensor,
    in_cols: tl.tensor,
    value: tl.tuple,
    REDUCE: tl.constexpr,
) -> tl.tuple:
    """The identity for values that are beaten already. What a slot holds can only get better."""
    left: tl.tuple = ()
    for i in tl.static_range(len(slot)):
        held = tl.load(
            address(target, 0, slot[i], col), (slot[i] != DROPPED) & in_cols, volatile=True
        )
        wins = value[i] > held if REDUCE == "max" else value[i] < held
        left += (tl.where(wins, value[i], identity(REDUCE, held.dtype)),)
    return left


@triton.jit
def _send_hot(
    target: Strided,
    hot: tl.tensor,
    slot: tl.tuple,
    col: tl.tensor,
    in_cols: tl.tensor,
    value: tl.tuple,
    REDUCE: tl.constexpr,
) -> tl.tuple:
    """One atomic for all the rows that go to `hot`. It returns the slots without those."""
    total = tl.broadcast_to(identity(REDUCE, value[0].dtype), value[0].shape)
    others: tl.tuple = ()
    for i in tl.static_range(len(slot)):
        total = tl.where(slot[i] == hot, combine(total, value[i], REDUCE), total)
        others += (tl.where(slot[i] == hot, DROPPED, slot[i]),)
    ptr, mask = address(target, 0, hot, col), in_cols & (hot != DROPPED)
    _atomic(ptr, _reduce_rows(total, REDUCE), mask, REDUCE)
    return others


@triton.jit
def _add_up_runs(slot: tl.tuple, value: tl.tuple, REDUCE: tl.constexpr) -> tl.tuple:
    """Within a thread's rows. The last of a run gets its total, and the others lose their slot."""
    ends: tl.tuple = ()
    totals: tl.tuple = (value[0],)
    for i in tl.static_range(1, len(slot)):
        continues = slot[i] == slot[i - 1]
        ends += (tl.where(continues, DROPPED, slot[i - 1]),)
        totals += (tl.where(continues, combine(totals[i - 1], value[i], REDUCE), value[i]),)
    return ends + slot[len(slot) - 1 :], totals


@triton.jit
def accumulate(
    target: Strided,
    slots: Slots,
    first_row: tl.tensor,
    slot: tl.tuple,
    col: tl.tensor,
    in_cols: tl.tensor,
    value: tl.tuple,
    REDUCE: tl.constexpr,
) -> None:
    """Reduce a tile into `target`. Max and min take integers.

    Row `r * DEPTH + i` of the tile is row `r` of `value[i]`, and goes to row `r` of `slot[i]`.
    """
    DEPTH: tl.constexpr = len(value)
    ROWS: tl.constexpr = value[0].shape[0] * DEPTH
    LONG: tl.constexpr = LONG_RUN if value[0].dtype == tl.float32 else LONG_SCALAR_RUN
    continuing, returning = _repeats(slots, first_row, ROWS)
    has_runs, has_hot = (SAMPLE - continuing) * LONG <= SAMPLE, returning > 0
    if ROWS > DEPTH and continuing == SAMPLE:  # perhaps one run through several threads' rows
        has_hot = slot_of(slots, first_row, True) == slot_of(slots, first_row + ROWS - 1, True)
        has_runs = ~has_hot

    # These are not nested. Triton's layout pass may fail to converge on nested branches that each
    # yield many tensors, in some runs and not in others.
    if DEPTH == 1 and has_runs:
        lane = tl.arange(0, ROWS)[:, None]
        starts = slot[0] != slot_of(slots, first_row + lane - 1, lane > 0)
        ends = slot[0] != slot_of(slots, first_row + lane + 1, lane < ROWS - 1)
        value, slot = (_scan_runs(value[0], starts, REDUCE),), (tl.where(ends, slot[0], DROPPED),)
    if has_hot & ~has_runs:
        hot = _most_frequent(slots, first_row)
        slot = _send_hot(target, hot, slot, col, in_cols, value, REDUCE)
    slot, value = _add_up_runs(slot, value, REDUCE)
    if REDUCE != "add" and slots.n_rows // CROWDED >= slots.n_slots:
        value = _without_losers(target, slot, col, in_cols, value, REDUCE)
    for i in tl.static_range(DEPTH):
        _atomic(address(target, 0, slot[i], col), value[i], (slot[i] != DROPPED) & in_cols, REDUCE)
