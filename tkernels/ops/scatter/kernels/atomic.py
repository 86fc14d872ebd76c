"""Scatter by atomics, and the passes around them.

    add, mean, max, min     clear or widen [-> accumulate counts] -> accumulate [-> finalize]
    max and min with arg    clear -> accumulate packed pairs [-> accumulate tags] -> unpack
    softmax                 clear -> accumulate maxima -> accumulate exponentials -> gather
    update                  clear -> accumulate the last row's number -> copy

Given `touched`, a pass over slots visits only those that receive anything, unless visiting all is
shorter, so an in-place call takes time in proportion to its updates.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tkernels.ops.scatter.kernels import edges, packing
from tkernels.ops.scatter.kernels.accumulators import decode, encode, finalize, identity
from tkernels.ops.scatter.kernels.collisions import accumulate
from tkernels.ops.scatter.kernels.slots import (
    DROPPED,
    Slots,
    Tiling,
    look_up,
    pass_round,
    report_dropped,
    slot_of,
    slot_tile,
    tile,
    tile_numbers,
)
from tkernels.ops.scatter.kernels.terms import Operands, evaluate, of_slots
from tkernels.runtime.kernels import address, convert
from tkernels.runtime.layout import Strided


@triton.jit
def clear_kernel(
    targets: tl.tuple,
    reductions: tl.tuple,
    touched: Slots | None,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Start each target from the identity of its reduction. Some have one value for each slot."""
    slot, col, mask = slot_tile(touched, tiling, ROWS, COLS)
    for i in tl.static_range(len(targets)):
        ptr = address(targets[i], 0, slot, col)
        start = identity(reductions[i], ptr.dtype.element_ty)
        tl.store(ptr, start, mask if len(targets[i].cols) > 0 else mask & (col == 0))


@triton.jit
def widen_kernel(
    totals: Strided,
    data: Strided,
    touched: Slots,
    tiling: Tiling,
    REDUCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Start the accumulators from `data`."""
    slot, col, mask = slot_tile(touched, tiling, ROWS, COLS)
    total = encode(tl.load(address(data, 0, slot, col), mask), REDUCE, totals.ptr.dtype.element_ty)
    tl.store(address(totals, 0, slot, col), total, mask)


@triton.jit
def accumulate_kernel(
    totals: Strided,
    operands: Operands,
    slots: Slots,
    tiling: Tiling,
    TERM: tl.constexpr,
    REDUCE: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """LANES threads share DEPTH consecutive rows, which they hold in as many tensors."""
    DTYPE: tl.constexpr = totals.ptr.dtype.element_ty
    # Knowing that the first row is even, the compiler would load pairs from it, and lay all values
    # out for that, where scalar atomics need neighbouring columns in neighbouring lanes.
    first_row = tl.multiple_of(tile_numbers(tiling)[0] * ROWS, 1 if DEPTH > 1 else ROWS)
    _, col = tile(tiling, ROWS, COLS)
    top, in_cols = first_row + tl.arange(0, ROWS // DEPTH)[:, None] * DEPTH, col < tiling.n_cols
    batch: tl.tuple = ()
    for i in tl.static_range(0, DEPTH, LANES):
        batch += (top + i + tl.arange(0, LANES)[None, :] % DEPTH,)
    slot_batch = look_up(slots, batch)
    slot = pass_round(slot_batch, 0, DEPTH)
    if operands.are_edges:
        source_batch = look_up(operands.edges.sources, batch)
        source = pass_round(source_batch, 0, DEPTH)
        weight = edges.weights_of(operands.edges, batch, source_batch, DEPTH)

    value: tl.tuple = ()
    for i in tl.static_range(DEPTH):
        if operands.are_edges:
            of_slot = of_slots(operands, slot[i], col, in_cols)
            term = edges.evaluate(
                TERM, operands.edges, top + i, source[i], of_slot, tiling, COLS, weight[i : i + 1]
            )
        else:
            mask = (top + i < slots.n_rows) & in_cols
            term = evaluate(TERM, operands, slots, top + i, slot[i], col, mask)
        term = encode(term, REDUCE, DTYPE)
        if operands.are_edges and DTYPE.is_int():
            term = tl.where(source[i] != DROPPED, term, identity(REDUCE, DTYPE))
        value += (term,)

    for i in tl.static_range(len(batch)):
        report_dropped(slots, batch[i], slot_batch[i])
        if operands.are_edges:
            report_dropped(operands.edges.sources, batch[i], source_batch[i])
    accumulate(totals, slots, first_row, slot, col, in_cols, value, REDUCE)


@triton.jit
def finalize_kernel(
    out: Strided,
    totals: Strided,
    counts: Strided | None,
    touched: Slots | None,
    tiling: Tiling,
    REDUCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """From accumulators to results. Given `touched`, an empty slot keeps what `out` holds."""
    slot, col, mask = slot_tile(touched, tiling, ROWS, COLS)
    total = tl.load(address(totals, 0, slot, col), mask)
    if counts is not None:
        count = tl.load(address(counts, 0, slot, col), mask, 0)
        if touched is not None:
            mask &= count > 0
    elif touched is None:
        count = (total != identity(REDUCE, total.dtype)).to(tl.int32)
    else:
        count = tl.full([], 1, tl.int32)  # what `out` held
    value = finalize(total, count, REDUCE, out.ptr.dtype.element_ty)
    tl.store(address(out, 0, slot, col), value, mask)


@triton.jit
def unpack_kernel(
    values: Strided,
    arg: Strided,
    keys: Strided | None,
    winners: Strided,
    length: tl.tensor,
    tiling: Tiling,
    REDUCE: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """`winners` holds packed pairs, or only their tags if there are `keys`."""
    slot, col, mask = slot_tile(None, tiling, ROWS, COLS)
    packed = tl.load(address(winners, 0, slot, col), mask)
    if keys is None:
        key = packing.key_of(packed, REDUCE)
    else:
        key = tl.load(address(keys, 0, slot, col), mask)
    value, position = packing.unpack(key, packed, length, values.ptr.dtype.element_ty)
    tl.store(address(values, 0, slot, col), value, mask)
    tl.store(address(arg, 0, slot, col), position, mask)


@triton.jit
def logsumexp_kernel(
    out: Strided,
    maxima: Strided,
    totals: Strided,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    slot, col, mask = slot_tile(None, tiling, ROWS, COLS)
    key = tl.load(address(maxima, 0, slot, col), mask)
    total = tl.load(address(totals, 0, slot, col), mask)
    maximum = decode(key, total.dtype)
    # Beside an infinite maximum the weights are NaN.
    value = tl.where(tl.abs(maximum) == float("inf"), maximum, maximum + libdevice.log(total))
    value = tl.where(key == identity("max", key.dtype), 0, value)
    tl.store(address(out, 0, slot, col), convert(value, out.ptr.dtype.element_ty), mask)


@triton.jit
def gather_kernel(
    out: Strided,
    operands: Operands,
    slots: Slots,
    tiling: Tiling,
    TERM: tl.constexpr,
    IF_DROPPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The reverse of accumulating: each row gets its term."""
    first_row, col = tile(tiling, ROWS, COLS)
    row = first_row + tl.arange(0, ROWS)[:, None]
    slot, mask = slot_of(slots, row, True), (row < slots.n_rows) & (col < tiling.n_cols)
    value = evaluate(TERM, operands, slots, row, slot, col, mask)
    value = tl.where(slot != DROPPED, value, IF_DROPPED)
    tl.store(address(out, 0, row, col), convert(value, out.ptr.dtype.element_ty), mask)


@triton.jit
def copy_kernel(
    data: Strided,
    updates: Strided,
    winners: Strided,
    slots: Slots,
    tiling: Tiling,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The winners write their whole slices. The others are not even read."""
    first_row, col = tile(tiling, ROWS, COLS)
    row = first_row + tl.arange(0, ROWS)[:, None]
    slot = slot_of(slots, row, True)
    won = tl.load(address(winners, 0, slot, 0), slot != DROPPED, DROPPED) == row
    mask = won & (col < tiling.n_cols)
    tl.store(address(data, 0, slot, col), tl.load(address(updates, 0, row, col), mask), mask)
