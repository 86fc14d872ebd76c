"""The kernel of `linear_assignment`: one program solves one problem."""

import triton
import triton.language as tl

from tkernels.ops.matching import checks, hungarian_reference
from tkernels.ops.matching.kernels.augmenting_paths import (
    INF,
    NOBODY,
    Costs,
    holder_of,
    solve,
    task_of,
)
from tkernels.ops.matching.kernels.problems import (
    UNMATCHED,
    Problems,
    batch_row,
    real_columns,
    real_rows,
    row_range,
)
from tkernels.runtime.kernels import address, convert, program_index
from tkernels.runtime.layout import Strided

MAX_SIDE = tl.constexpr(checks.MAX_SIDE)
TOO_TALL = tl.constexpr(f"linear_assignment: a problem must have at most {checks.MAX_SIDE} rows")
OUTWEIGHS = tl.constexpr(hungarian_reference.OUTWEIGHS)


@triton.jit
def _largest_finite(
    cost: Strided, problems: Problems, problem: tl.tensor, first: tl.tensor, end: tl.tensor,
    col: tl.tensor, cols: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The largest magnitude among a problem's finite costs."""
    DTYPE: tl.constexpr = tl.float64 if cost.ptr.dtype.element_ty == tl.float64 else tl.float32
    largest = tl.zeros(col.shape, DTYPE)
    for row in range(first, end):
        real = cols & real_rows(problems, problem, row, end)
        size = tl.abs(convert(tl.load(address(cost, problem, row, col), real, 0), DTYPE))
        largest = tl.where((size > largest) & (size < INF), size, largest)
    return tl.max(largest).to(tl.float64)


@triton.jit
def hungarian_kernel(
    row_to_col_ptr: tl.tensor, col_to_row_ptr: tl.tensor, col_scores_ptr: tl.tensor,
    cost: Strided, problems: Problems, scale: tl.tensor, fewest_rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Solves the problems that have from `fewest_rows` to BLOCK rows. BLOCK covers the columns."""
    problem = program_index(problems.n_cols)
    first, end = row_range(problems, problem)
    n_rows = tl.maximum(end - first, 0)
    if problems.offsets is not None and BLOCK == MAX_SIDE:
        tl.device_assert(n_rows <= MAX_SIDE, TOO_TALL)
    if (n_rows < fewest_rows) | (n_rows > BLOCK):
        return

    lane = tl.arange(0, BLOCK)
    rows = real_rows(problems, problem, first + lane, end)
    cols = real_columns(problems, problem, lane)
    tall = tl.sum(rows.to(tl.int32) - cols.to(tl.int32)) > 0  # then the columns are the agents
    agents, tasks = tl.where(tall, cols, rows), tl.where(tall, rows, cols)
    row_stride, col_stride = cost.rows[0].stride, cost.cols[0].stride
    task_stride = tl.where(tall, row_stride, col_stride)
    largest = _largest_finite(cost, problems, problem, first, end, lane, cols) * tl.abs(scale)
    costs = Costs(
        address(cost, problem, first, 0),
        tl.where(tall, col_stride, row_stride),
        task_stride,
        tl.where(tasks, lane, 0) * task_stride,
        scale,
        tl.where(largest == 0, 1.0, largest) * OUTWEIGHS,
    )
    moves = solve(costs, agents, tasks)

    task, holder = task_of(moves), holder_of(moves)  # `task` is `lane`, in the search's layout
    row_to_col_ptr += batch_row(problems, problem, first)
    col_to_row_ptr += problem * problems.n_cols
    col_scores_ptr += problem * problems.n_cols
    tl.store(row_to_col_ptr + task, UNMATCHED, task < n_rows)
    tl.store(col_to_row_ptr + task, UNMATCHED, task < problems.n_cols)
    tl.store(col_scores_ptr + task, 0.0, task < problems.n_cols)
    tl.debug_barrier()  # the matched pairs overwrite that, from other threads
    held = holder != NOBODY
    row, col = tl.where(tall, task, holder), tl.where(tall, holder, task)
    tl.store(row_to_col_ptr + row, col, held)
    tl.store(col_to_row_ptr + col, row, held)
    tl.store(col_scores_ptr + col, tl.load(address(cost, problem, first + row, col), held), held)
