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
from tkernels.ops.matching.kernels.first_matching import claim_nearest, survey
from tkernels.ops.matching.kernels.problems import (
    UNMATCHED,
    Problems,
    batch_row,
    real_columns,
    real_rows,
    row_range,
)
from tkernels.runtime.kernels import address, program_index
from tkernels.runtime.layout import Strided

MAX_SIDE = tl.constexpr(checks.MAX_SIDE)
TOO_TALL = tl.constexpr(f"linear_assignment: a problem must have at most {checks.MAX_SIDE} rows")
OUTWEIGHS = tl.constexpr(hungarian_reference.OUTWEIGHS)


@triton.jit
def _match(
    costs: Costs, agents: tl.tensor, tasks: tl.tensor, is_square: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Each task's move in the best matching.

    If every task is sure to be taken, any first prices will do, and each task's least cost halves
    the steps (Jonker and Volgenant's column reduction). Otherwise a free task's price must be 0.
    """
    price = tl.where(tasks, 0.0, -INF).to(tl.float64)
    holders, placed = tl.full(tasks.shape, NOBODY, tl.int32), tl.zeros(tasks.shape, tl.int1)
    # -inf is raised to `floor`. Even if no real cost is, a masked one may be: it must stay finite.
    is_priced, floor = False, tl.full([], -(2.0**1000), tl.float64)
    if is_square:
        least, _, is_priced = survey(costs, agents, tasks)
        price = tl.where(is_priced & tasks, least, price)
    if not is_priced:
        holders, placed, may_be_infinite = claim_nearest(costs, agents, tasks, GROUP)
        if may_be_infinite:
            largest = survey(costs, agents, tasks)[1]
            floor = tl.where(largest == 0, 1.0, largest) * OUTWEIGHS
    costs = Costs(costs.ptr, costs.agent_stride, costs.task_stride, costs.lanes, costs.scale, floor)
    return solve(costs, agents, placed, price, holders)


@triton.jit
def hungarian_kernel(
    row_to_col_ptr: tl.tensor, col_to_row_ptr: tl.tensor, col_scores_ptr: tl.tensor,
    cost: Strided, problems: Problems, scale: tl.tensor, fewest_rows: tl.tensor,
    BLOCK: tl.constexpr, GROUP: tl.constexpr,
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
    excess = tl.sum(rows.to(tl.int32) - cols.to(tl.int32))
    tall = excess > 0  # then the columns are the agents
    agents, tasks = tl.where(tall, cols, rows), tl.where(tall, rows, cols)
    row_stride, col_stride = cost.rows[0].stride, cost.cols[0].stride
    task_stride = tl.where(tall, row_stride, col_stride)
    costs = Costs(
        address(cost, problem, first, 0),
        tl.where(tall, col_stride, row_stride),
        task_stride,
        tl.where(tasks, lane, 0) * task_stride,
        scale,
        None,
    )
    moves = _match(costs, agents, tasks, excess == 0, GROUP)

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
