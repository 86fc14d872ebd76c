"""The kernels of `linear_assignment`: one program solves one problem."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching import checks
from tkernels.ops.matching.kernels import tiled_paths
from tkernels.ops.matching.kernels.augmenting_paths import (
    INF,
    NOBODY,
    Costs,
    Objective,
    floor_for,
    holder_of,
    signed,
    solve,
    task_of,
    tightened,
)
from tkernels.ops.matching.kernels.first_matching import claim_nearest, survey, within_limit
from tkernels.ops.matching.kernels.problems import (
    UNMATCHED,
    Problems,
    batch_row,
    real_columns,
    real_rows,
    row_range,
)
from tkernels.ops.matching.kernels.tiled_paths import State
from tkernels.runtime.kernels import address, program_index
from tkernels.runtime.layout import Strided

MAX_SIDE = tl.constexpr(checks.MAX_SIDE)
TOO_TALL = tl.constexpr(f"linear_assignment: a problem must have at most {checks.MAX_SIDE} rows")
FEW_PAIRS = tl.constexpr(3)
"""If some task has fewer pairs than this below the limit, as in tracking, first prices are skipped.

Most agents can then just claim their nearest task.
"""


class Results(NamedTuple):
    row_to_col_ptr: Any
    col_to_row_ptr: Any
    col_scores_ptr: Any


class OrientedProblem(NamedTuple):
    """One problem of the batch, and which of its sides are the agents."""

    number: Any
    first: Any  # its first row
    n_rows: Any
    tall: Any  # it has more real rows than columns, so the columns are the agents


@triton.jit
def _oriented(cost: Strided, problem: OrientedProblem) -> tl.tuple:
    """The problem's first cost, the stride between agents and that between tasks."""
    row_stride, col_stride = cost.rows[0].stride, cost.cols[0].stride
    agent_stride = tl.where(problem.tall, col_stride, row_stride)
    task_stride = tl.where(problem.tall, row_stride, col_stride)
    return address(cost, problem.number, problem.first, 0), agent_stride, task_stride


@triton.jit
def _results_of(out: Results, problems: Problems, problem: OrientedProblem) -> Results:
    by_row = batch_row(problems, problem.number, problem.first)
    by_col = problem.number * problems.n_cols
    return Results(
        out.row_to_col_ptr + by_row, out.col_to_row_ptr + by_col, out.col_scores_ptr + by_col
    )


@triton.jit
def _store_unmatched(out: Results, index: tl.tensor, n_rows: tl.tensor, n_cols: tl.tensor) -> None:
    tl.store(out.row_to_col_ptr + index, UNMATCHED, index < n_rows)
    tl.store(out.col_to_row_ptr + index, UNMATCHED, index < n_cols)
    tl.store(out.col_scores_ptr + index, 0.0, index < n_cols)


@triton.jit
def _store_pairs(
    out: Results,
    cost: Strided,
    objective: Objective,
    problem: OrientedProblem,
    task: tl.tensor,
    holder: tl.tensor,
) -> None:
    held = holder != NOBODY
    row, col = _swapped(problem, holder, task)
    value = tl.load(address(cost, problem.number, problem.first + row, col), held)
    if objective.limit is not None:
        held &= signed(value, objective) < objective.limit
    tl.store(out.row_to_col_ptr + row, col, held)
    tl.store(out.col_to_row_ptr + col, row, held)
    tl.store(out.col_scores_ptr + col, value, held)


@triton.jit
def _excess(rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """How many more real rows there are than real columns."""
    return tl.sum(rows.to(tl.int32) - cols.to(tl.int32))


@triton.jit
def _swapped(problem: OrientedProblem, a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Rows and columns as agents and tasks, or the reverse."""
    return tl.where(problem.tall, b, a), tl.where(problem.tall, a, b)


@triton.jit
def _matchable(
    cost: Strided, objective: Objective, problem: OrientedProblem, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    """The rows and columns that have a pair below the limit, the limit tightened, and whether
    some task has too few such pairs for first prices to help.
    """
    agents, tasks = _swapped(problem, rows, cols)
    ptr, agent_stride, task_stride = _oriented(cost, problem)
    lanes = tl.where(tasks, tl.arange(0, tasks.shape[0]), 0) * task_stride
    costs = Costs(ptr, agent_stride, task_stride, lanes, objective, None)
    agents, n_pairs, largest = within_limit(costs, agents, tasks)
    rows, cols = _swapped(problem, agents, n_pairs > 0)
    is_sparse = tl.min(tl.where(n_pairs > 0, n_pairs, FEW_PAIRS)) < FEW_PAIRS
    return rows, cols, tightened(objective, largest), is_sparse


@triton.jit
def _match(
    costs: Costs, agents: tl.tensor, tasks: tl.tensor, may_price: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """Each task's move in the best matching.

    If every task is sure to be taken, any first prices will do, and each task's least cost halves
    the steps (Jonker and Volgenant's column reduction). Otherwise a free task's price must be 0.
    """
    price = tl.where(tasks, 0.0, -INF).to(tl.float64)
    holders, placed = tl.full(tasks.shape, NOBODY, tl.int32), tl.zeros(tasks.shape, tl.int1)
    # `floor` replaces a cost of -inf. It is needed even if no real cost is -inf: a masked one may
    # be.
    is_priced, floor = False, tl.full([], -(2.0**1000), tl.float64)
    if may_price:
        least, _, is_priced = survey(costs, agents, tasks)
        price = tl.where(is_priced & tasks, least, price)
    if not is_priced:
        holders, placed, may_be_infinite = claim_nearest(costs, agents, tasks, GROUP)
        if may_be_infinite:
            floor = floor_for(costs.objective, survey(costs, agents, tasks)[1])
    ptr, agent_stride, task_stride = costs.ptr, costs.agent_stride, costs.task_stride
    costs = Costs(ptr, agent_stride, task_stride, costs.lanes, costs.objective, floor)
    return solve(costs, agents, placed, price, holders)


@triton.jit
def hungarian_kernel(
    out: Results,
    cost: Strided,
    problems: Problems,
    objective: Objective,
    fewest_rows: tl.tensor,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Solves the problems that have from `fewest_rows` to BLOCK rows. BLOCK covers the columns."""
    number = program_index(problems.n_cols)
    first, end = row_range(problems, number)
    n_rows = tl.maximum(end - first, 0)
    if (n_rows < fewest_rows) | (n_rows > BLOCK):
        return

    lane = tl.arange(0, BLOCK)
    rows = real_rows(problems, number, first + lane, end)
    cols = real_columns(problems, number, lane)
    is_sparse = False
    if objective.limit is not None:  # a row or column with no pair below it is as good as masked
        problem = OrientedProblem(number, first, n_rows, _excess(rows, cols) > 0)
        rows, cols, limit, is_sparse = _matchable(cost, objective, problem, rows, cols)
        objective = Objective(objective.scale, limit)
    excess = _excess(rows, cols)
    problem = OrientedProblem(number, first, n_rows, excess > 0)
    agents, tasks = _swapped(problem, rows, cols)
    ptr, agent_stride, task_stride = _oriented(cost, problem)
    lanes = tl.where(tasks, lane, 0) * task_stride
    costs = Costs(ptr, agent_stride, task_stride, lanes, objective, None)
    moves = _match(costs, agents, tasks, (excess == 0) & (not is_sparse), GROUP)

    # `task` equals `lane`, but has the register layout of `moves`.
    out, task = _results_of(out, problems, problem), task_of(moves)
    _store_unmatched(out, task, n_rows, problems.n_cols)
    tl.debug_barrier()  # the matched pairs overwrite that, from other threads
    _store_pairs(out, cost, objective, problem, task, holder_of(moves))


@triton.jit
def _solve_in_tiles(
    out: Results,
    cost: Strided,
    problems: Problems,
    objective: Objective,
    state: State,
    number: tl.tensor,
    first: tl.tensor,
    n_rows: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    lane, side = tl.arange(0, TILE), tl.maximum(n_rows, problems.n_cols)
    excess = tl.zeros([TILE], tl.int32)
    for start in range(0, side, TILE):
        excess += real_rows(problems, number, first + start + lane, first + n_rows).to(tl.int32)
        excess -= real_columns(problems, number, start + lane).to(tl.int32)
    problem = OrientedProblem(number, first, n_rows, tl.sum(excess) > 0)
    out = _results_of(out, problems, problem)
    for start in range(0, side, TILE):
        rows = real_rows(problems, number, first + start + lane, first + n_rows)
        cols = real_columns(problems, number, start + lane)
        agents, tasks = _swapped(problem, rows, cols)
        tiled_paths.enrol(state, start + lane, agents, tasks)
        _store_unmatched(out, start + lane, n_rows, problems.n_cols)
    tl.debug_barrier()

    n_agents = tl.where(problem.tall, problems.n_cols, n_rows).to(tl.int32)
    n_tasks = tl.where(problem.tall, n_rows, problems.n_cols).to(tl.int32)
    ptr, agent_stride, task_stride = _oriented(cost, problem)
    costs = Costs(ptr, agent_stride, task_stride, None, objective, None)
    largest = tiled_paths.largest_finite(costs, state, n_agents, n_tasks, TILE)
    if objective.limit is not None:
        tiled_paths.excuse_unpaired(state, n_agents, TILE)
        objective = Objective(objective.scale, tightened(objective, largest))
    costs = Costs(ptr, agent_stride, task_stride, None, objective, floor_for(objective, largest))
    tiled_paths.solve(costs, state, n_agents, n_tasks, TILE)
    for start in range(0, n_tasks, TILE):
        holder = tl.load(state.holder_ptr + start + lane)
        _store_pairs(out, cost, objective, problem, start + lane, holder)
    tl.debug_barrier()  # the next problem overwrites the state


@triton.jit
def tiled_hungarian_kernel(
    out: Results,
    cost: Strided,
    problems: Problems,
    objective: Objective,
    fewest_rows: tl.tensor,
    state: State,
    TILE: tl.constexpr,
) -> None:
    """Solves the problems that have `fewest_rows` or more. The programs take them in turn."""
    program = program_index(problems.n_cols)
    state = tiled_paths.part_of(state, program * MAX_SIDE)
    for turn in range(program, problems.count, tl.num_programs(0)):
        number = tl.cast(turn, program.dtype)
        first, end = row_range(problems, number)
        n_rows = tl.maximum(end - first, 0)
        if problems.offsets is not None:
            tl.device_assert(n_rows <= MAX_SIDE, TOO_TALL)
        if (n_rows >= fewest_rows) & (n_rows <= MAX_SIDE):
            _solve_in_tiles(out, cost, problems, objective, state, number, first, n_rows, TILE)
