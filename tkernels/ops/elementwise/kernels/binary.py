"""The one elementwise kernel. The operator is compiled in, and the layout is in the strides."""

import triton
import triton.language as tl

from tkernels.ops.elementwise.definitions import Types
from tkernels.runtime.kernels import address, convert, divide, program_index, step
from tkernels.runtime.layout import Divisor, Strided

_LANES_GO_DOWN = tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.")))


@triton.jit
def _in_lanes(x: Strided, tile: tl.tensor) -> tl.tensor:
    """`tile`, flattened if `x` is better accessed so. It holds pointers, a mask or values.

    Where neither axis is contiguous, Triton before 3.8 lays a warp's lanes down the rows, though
    neighbouring columns are closer in memory. A flattened tile has its lanes along the columns.
    """
    if _LANES_GO_DOWN and len(x.rows) > 0 and len(x.cols) > 0:
        if isinstance(x.rows[0].stride, tl.tensor) and isinstance(x.cols[0].stride, tl.tensor):
            tile = tl.ravel(tile)
    return tile


@triton.jit
def _read(x: Strided, at: tl.tuple, inside: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    """An operand's part of a tile, loaded once along the axes on which it is broadcast.

    `at` is the tile's (batch, rows, columns), and `inside` the masks of its (rows, columns).
    """
    if not x.ptr.dtype.is_ptr():
        value = x.ptr  # a number
    else:
        ptr = step(step(step(x.ptr, x.batch, at[0]), x.rows, at[1]), x.cols, at[2])
        if len(x.rows) + len(x.cols) == 0:
            value = tl.load(ptr)
        elif len(x.rows) == 0:
            value = tl.load(ptr, inside[1], 0) if MASKED else tl.load(ptr)
        elif len(x.cols) == 0:
            value = tl.load(ptr, inside[0], 0) if MASKED else tl.load(ptr)
        elif MASKED:
            value = tl.load(_in_lanes(x, ptr), _in_lanes(x, inside[0] & inside[1]), 0)
            value = tl.reshape(value, ptr.shape)
        else:
            value = tl.reshape(tl.load(_in_lanes(x, ptr)), ptr.shape)
    return value


@triton.jit
def _tile(
    out: Strided,
    a: Strided,
    b: Strided,
    params: tl.tuple,
    types: Types,
    at: tl.tuple,
    inside: tl.tuple,
    FUNCTION: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    """Load, compute and store one tile. `at` and `inside` are as in `_read`."""
    ptr = address(out, at[0], at[1], at[2])
    # Triton computes in the layout of the last load. If that were a transposed operand's, the
    # other operand and the result would both be turned through shared memory, instead of it alone.
    if len(b.cols) > 0 and isinstance(b.cols[0].stride, tl.tensor):
        y = _read(b, at, inside, MASKED)
        x = _read(a, at, inside, MASKED)
    else:
        x = _read(a, at, inside, MASKED)
        y = _read(b, at, inside, MASKED)
    x, y = convert(convert(x, types.a), types.math), convert(convert(y, types.b), types.math)
    value = FUNCTION(tl.broadcast(x, ptr)[0], tl.broadcast(y, ptr)[0], *params)
    value = convert(convert(value, types.result), out.ptr.dtype.element_ty)
    mask = _in_lanes(out, inside[0] & inside[1]) if MASKED else None
    tl.store(_in_lanes(out, ptr), _in_lanes(out, value), mask)


@triton.jit
def binary_kernel(
    out: Strided,
    a: Strided,
    b: Strided,
    params: tl.tuple,
    types: Types,
    n_rows: tl.tensor,
    n_cols: tl.tensor,
    row_tiles: Divisor,
    col_tiles: Divisor,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    EDGE_COLS: tl.constexpr,
) -> None:
    """out = FUNCTION(a, b, *params), one tile a program. Flat layouts have a single row.

    Under a mask that may end in mid-vector every access is scalar, so whole tiles go without one.
    The columns left over are cut into tiles of EDGE_COLS: scalar accesses take more registers.
    """
    batch, row_tile, col_tile = 0, 0, program_index(n_cols)
    if row_tiles is not None:
        row_tile, col_tile = divide(col_tile, col_tiles)
        batch, row_tile = divide(row_tile, row_tiles)
    row = row_tile * ROWS
    if ROWS > 1:
        row += tl.arange(0, ROWS)[:, None]
    whole_tiles = n_cols // COLS
    if (col_tile < whole_tiles) & ((row_tile + 1) * ROWS <= n_rows):
        col = col_tile * COLS + tl.arange(0, COLS)
        _tile(out, a, b, params, types, (batch, row, col), (), FUNCTION, MASKED=False)
    else:
        first = whole_tiles * COLS + (col_tile - whole_tiles) * EDGE_COLS
        edge = first + tl.arange(0, EDGE_COLS)
        inside = (row < n_rows, edge < n_cols)
        _tile(out, a, b, params, types, (batch, row, edge), inside, FUNCTION, MASKED=True)
