"""The one elementwise kernel. The operator is compiled in, and the layout is in the strides."""

import triton
import triton.language as tl

from tkernels.ops.elementwise.table import Types
from tkernels.runtime.device import address, convert, divide, program_index, step
from tkernels.runtime.layout import Divisor, Strided


@triton.jit
def _read(x: Strided, at: tl.tuple, inside: tl.tuple, MASKED: tl.constexpr) -> tl.tensor:
    """An operand's part of a tile, loaded once along the axes on which it is broadcast."""
    if not x.ptr.dtype.is_ptr():
        value = x.ptr  # a number
    else:
        ptr = step(step(step(x.ptr, x.batch, at[0]), x.rows, at[1]), x.cols, at[2])
        if not MASKED or len(x.rows) + len(x.cols) == 0:
            value = tl.load(ptr)
        elif len(x.rows) == 0:
            value = tl.load(ptr, inside[1], 0)
        elif len(x.cols) == 0:
            value = tl.load(ptr, inside[0], 0)
        else:
            value = tl.load(ptr, inside[0] & inside[1], 0)
    return value


@triton.jit
def _tile(
    out: Strided, a: Strided, b: Strided, params: tl.tuple, types: Types,
    at: tl.tuple, inside: tl.tuple, FUNCTION: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    ptr = address(out, at[0], at[1], at[2])
    x = convert(convert(_read(a, at, inside, MASKED), types.a), types.math)
    y = convert(convert(_read(b, at, inside, MASKED), types.b), types.math)
    value = FUNCTION(tl.broadcast(x, ptr)[0], tl.broadcast(y, ptr)[0], *params)
    value = convert(convert(value, types.result), out.ptr.dtype.element_ty)
    tl.store(ptr, value, inside[0] & inside[1] if MASKED else None)


@triton.jit
def binary_kernel(
    out: Strided, a: Strided, b: Strided, params: tl.tuple, types: Types,
    n_rows: tl.tensor, n_cols: tl.tensor, row_tiles: Divisor, col_tiles: Divisor,
    FUNCTION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, EDGE_COLS: tl.constexpr,
) -> None:  # fmt: skip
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
