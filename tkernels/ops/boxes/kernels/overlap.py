"""Box overlap kernels. They read almost nothing, so their ceiling is the rate of a plain fill."""

import triton
import triton.language as tl

from tkernels.ops.boxes.kernels.measures import Box, Measure, load_boxes, load_whole_boxes, overlap
from tkernels.ops.boxes.kernels.ratios import are_moderate
from tkernels.runtime.kernels import convert, divide, program_index
from tkernels.runtime.layout import Divisor, Strided


@triton.jit
def _has_moderate_corners(box: Box) -> tl.tensor:
    return are_moderate((box.x1, box.y1, box.x2, box.y2))


@triton.jit
def _transposed(x: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return x.reshape(VECTOR, x.shape[0] // VECTOR).trans().reshape(x.shape[0])


@triton.jit
def _load_tile(
    boxes: Strided,
    batch: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    measure: Measure,
    COLS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Box:
    """COLS upright boxes from `first` on, with zeros for any that are not among the `count`.

    A load deals whole boxes to the threads in turn, but a thread stores VECTOR neighbouring
    results. So boxes are loaded in transposed order, and no result has to change threads.
    """
    turn, stride = tl.arange(0, COLS), COLS // VECTOR
    index = first + turn % stride * VECTOR + turn // stride
    box = load_whole_boxes(boxes, batch, index, (index >= 0) & (index < count), measure)
    return Box(*[_transposed(field, VECTOR) for field in box])


@triton.jit
def iou_rows_kernel(
    out_ptr: tl.tensor,
    boxes1: Strided,
    boxes2: Strided,
    measure: Measure,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    rows_each: tl.tensor,
    row_groups: Divisor,
    col_tiles: Divisor,
    COLS: tl.constexpr,
    SKEW: tl.constexpr,
    CHECKS_RANGE: tl.constexpr,
) -> None:
    """A wide matrix: a tile of boxes2 stays in registers while `rows_each` of boxes1 go by.

    Vector stores need aligned addresses. If rows are a whole number of vectors, SKEW is 1.
    Otherwise it is the vector's length: rows SKEW apart start equally far into a vector, so a
    program takes only those, and slides its tile left by that `lead`.

        memory   |. . a a|a a a a|a a b b|b b b b|b b b b|     rows a and b, of 8 and 10
        lanes     0 1 2 3 4 5 6 7 8 9                          lead = 2
                      ---         ---                          fringe: stored one by one

    With CHECKS_RANGE, one test of the coordinates replaces the range check of each division in a
    row: see `moderate_share`.
    """
    rest, col_tile = divide(program_index(n_cols), col_tiles)
    batch, group = divide(rest, row_groups)
    first_row = group // SKEW * (SKEW * rows_each) + group % SKEW
    lead = (batch * n_rows + first_row) * n_cols % SKEW

    lane = col_tile * COLS + tl.arange(0, COLS)
    end = lead + n_cols
    inside = (lane >= lead) & (lane < end)
    if SKEW > 1:
        # `// SKEW * SKEW` is how the compiler learns of an alignment.
        low, high = (lead + SKEW - 1) // SKEW * SKEW, end // SKEW * SKEW
        whole = (lane >= low) & (lane < high)
        has_fringe = (col_tile == 0) | ((col_tile + 1) * COLS > high)
    if measure.is_rotated:
        columns = load_boxes(boxes2, batch, lane - lead, inside, measure)
    else:
        VECTOR: tl.constexpr = 128 // out_ptr.dtype.element_ty.primitive_bitwidth
        columns = _load_tile(boxes2, batch, col_tile * COLS - lead, n_cols, measure, COLS, VECTOR)
    if CHECKS_RANGE:
        is_moderate_tile = tl.min(_has_moderate_corners(columns).to(tl.int32)) > 0
        is_moderate_tile &= are_moderate((measure.offset,))

    for row in range(first_row, tl.minimum(n_rows, first_row + SKEW * rows_each), SKEW):
        box, is_moderate = load_boxes(boxes1, batch, row, None, measure), None
        if CHECKS_RANGE:
            is_moderate = is_moderate_tile & _has_moderate_corners(box) & (box.area > 0)
        value = overlap(box, columns, measure, is_moderate)
        value = convert(value, out_ptr.dtype.element_ty)
        start = (batch * n_rows + row) * n_cols
        if SKEW == 1:
            tl.store(out_ptr + start + lane, value, lane < n_cols)
        else:
            ptr = out_ptr + start // SKEW * SKEW + lane
            tl.store(ptr, value, whole)
            if has_fringe:
                tl.store(ptr, value, inside & ~whole)


@triton.jit
def iou_pairs_kernel(
    out_ptr: tl.tensor,
    boxes1: Strided,
    boxes2: Strided,
    measure: Measure,
    n_pairs: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Aligned boxes, and matrices too narrow for a tile: each lane fetches its own two boxes."""
    first = program_index(n_pairs) * BLOCK
    pair = first + tl.arange(0, BLOCK)
    source = tl.minimum(pair, n_pairs - 1)  # clamping is cheaper than masking each load
    a = load_whole_boxes(boxes1, 0, source, None, measure)
    b = load_whole_boxes(boxes2, 0, source, None, measure)
    value = convert(overlap(a, b, measure), out_ptr.dtype.element_ty)
    if first + BLOCK <= n_pairs:
        tl.store(out_ptr + pair, value)
    else:
        tl.store(out_ptr + pair, value, pair < n_pairs)
