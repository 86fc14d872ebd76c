"""The search of `augmenting_paths.py`, for more tasks than one program's registers can hold.

The state is in memory, where it stays in the multiprocessor's cache, and each step passes over it
a tile at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.augmenting_paths import (
    INF,
    NO_MOVE,
    NOBODY,
    RETRY_RATIO,
    Costs,
    holder_of,
    least,
    load_costs,
    pack,
    paid,
    signed,
    task_of,
)

CLOSED = tl.constexpr(2**30)
"""Set in a task's source once its label is final. It lies above the fields of a move."""

PAIRED = tl.constexpr(1)
"""Until the search needs the sources, they note which agents have a pair below the limit."""

FIRST, LAST, ABSENT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""An agent's turn in a round. Those that the round before left out come last."""


class State(NamedTuple):
    """The search's arrays, padded to whole tiles. `turn_ptr` is by agent, the others by task."""

    label_ptr: Any
    price_ptr: Any  # -inf where there is no task, which puts it out of reach
    source_ptr: Any  # the move that leads to the task
    holder_ptr: Any
    turn_ptr: Any


@triton.jit
def part_of(state: State, start: tl.tensor) -> State:
    return State(
        state.label_ptr + start,
        state.price_ptr + start,
        state.source_ptr + start,
        state.holder_ptr + start,
        state.turn_ptr + start,
    )


@triton.jit
def enrol(state: State, index: tl.tensor, agents: tl.tensor, tasks: tl.tensor) -> None:
    """The first state of one tile."""
    tl.store(state.price_ptr + index, tl.where(tasks, 0.0, -INF))
    tl.store(state.source_ptr + index, 0)
    tl.store(state.holder_ptr + index, NOBODY)
    tl.store(state.turn_ptr + index, tl.where(agents, FIRST, ABSENT))


@triton.jit
def _row(costs: Costs, agent: tl.tensor, task: tl.tensor, n_tasks: tl.tensor) -> tl.tensor:
    return load_costs(costs, agent, tl.where(task < n_tasks, task, 0) * costs.task_stride)


@triton.jit
def _held(costs: Costs, task: tl.tensor, holder: tl.tensor) -> tl.tensor:
    """What each task costs its holder, or 0 if it is free."""
    held = holder != NOBODY
    return tl.where(held, paid(costs, tl.where(held, pack(task, holder), 0)), 0.0)


@triton.jit
def _lesser(
    values: tl.tensor, moves: tl.tensor, others: tl.tensor, other_moves: tl.tensor
) -> tl.tuple:
    """The lesser value in each lane, with its move. As in `least`, the lesser move wins a tie."""
    is_less = (others < values) | ((others == values) & (other_moves < moves))
    return tl.where(is_less, others, values), tl.where(is_less, other_moves, moves)


@triton.jit
def largest_finite(
    costs: Costs, state: State, n_agents: tl.tensor, n_tasks: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The largest finite magnitude among the real costs.

    Under a limit only the costs below it count, and their agents are marked PAIRED.
    """
    objective = costs.objective
    largest = tl.zeros([TILE], signed(tl.load(costs.ptr, False), objective).dtype)
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        real = tl.load(state.price_ptr + task) == 0
        lanes = tl.where(real, task, 0) * costs.task_stride
        for agent in tl.range(n_agents, loop_unroll_factor=4):  # four loads in flight
            cost = signed(tl.load(costs.ptr + (agent * costs.agent_stride + lanes)), objective)
            counts = real & (tl.load(state.turn_ptr + agent) != ABSENT)
            if objective.limit is not None:
                counts &= cost < objective.limit
                tl.store(state.source_ptr + agent + tl.zeros_like(task), PAIRED, counts)
            largest = tl.maximum(largest, tl.where(counts & (tl.abs(cost) < INF), tl.abs(cost), 0))
    return tl.max(largest) * tl.abs(objective.scale)


@triton.jit
def excuse_unpaired(state: State, n_agents: tl.tensor, TILE: tl.constexpr) -> None:
    """An agent with no pair below the limit takes no turn."""
    tl.debug_barrier()
    for start in range(0, n_agents, TILE):
        agent = start + tl.arange(0, TILE)
        tl.store(state.turn_ptr + agent, ABSENT, tl.load(state.source_ptr + agent) != PAIRED)
    tl.debug_barrier()


@triton.jit
def _step(
    costs: Costs,
    state: State,
    move: tl.tensor,
    n_tasks: tl.tensor,
    IS_FIRST: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Closes the task of `move`, offers its holder the open ones, and returns the nearest."""
    so_far = tl.zeros([], tl.float64)
    if not IS_FIRST:
        so_far = tl.load(state.label_ptr + task_of(move)) - paid(costs, move)
    nearest, moves = tl.full([TILE], INF, tl.float64), tl.full([TILE], NO_MOVE, tl.int32)
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        onward = so_far + _row(costs, holder_of(move), task, n_tasks)
        price, holder = tl.load(state.price_ptr + task), tl.load(state.holder_ptr + task)
        if IS_FIRST:
            label, distance = tl.where(onward < INF, onward, INF), onward - price
            tl.store(state.label_ptr + task, label)
            tl.store(state.source_ptr + task, move)
        else:
            label, source = tl.load(state.label_ptr + task), tl.load(state.source_ptr + task)
            closes = task == task_of(move)
            is_open = (source < CLOSED) & ~closes
            better = is_open & (onward < label)
            tl.store(state.label_ptr + task, onward, better)
            tl.store(
                state.source_ptr + task, tl.where(closes, source | CLOSED, move), better | closes
            )
            distance = tl.where(is_open, tl.where(better, onward, label) - price, INF)
        nearest, moves = _lesser(nearest, moves, distance, pack(task, holder))
    tl.debug_barrier()
    return least(nearest, moves)


@triton.jit
def _best_dismissal(
    costs: Costs, state: State, n_tasks: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """The closed task whose holder's dismissal lowers the total most, or NO_MOVE."""
    best, moves = tl.full([TILE], INF, tl.float64), tl.full([TILE], NO_MOVE, tl.int32)
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        holder = tl.load(state.holder_ptr + task)
        change = tl.load(state.label_ptr + task) - _held(costs, task, holder)
        helps = (tl.load(state.source_ptr + task) >= CLOSED) & (change < 0)
        best, moves = _lesser(best, moves, tl.where(helps, change, INF), pack(task, holder))
    return least(best, moves)


@triton.jit
def _reprice(state: State, move: tl.tensor, n_tasks: tl.tensor, TILE: tl.constexpr) -> None:
    """Brings each closed task as far away as the one of `move`."""
    reach = tl.load(state.label_ptr + task_of(move)) - tl.load(state.price_ptr + task_of(move))
    tl.debug_barrier()
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        closed = tl.load(state.source_ptr + task) >= CLOSED
        price = tl.load(state.label_ptr + task) - reach
        tl.store(state.price_ptr + task, price, closed & (price < tl.load(state.price_ptr + task)))
    tl.debug_barrier()


@triton.jit
def _admit(
    costs: Costs, state: State, agent: tl.tensor, n_tasks: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Lets `agent` join, and returns what a dismissal saved.

    Each step closes a task, and each link of a chain leads to a task that was closed earlier.
    """
    move = _step(costs, state, pack(NOBODY, agent), n_tasks, True, TILE)
    saved = tl.zeros([], tl.float64)
    if holder_of(move) != NOBODY:
        while holder_of(move) != NOBODY:
            move = _step(costs, state, move, n_tasks, False, TILE)
        if move == NO_MOVE:
            move = _best_dismissal(costs, state, n_tasks, TILE)
            if move != NO_MOVE:
                saved = paid(costs, move) - tl.load(state.label_ptr + task_of(move))
        if move != NO_MOVE:
            _reprice(state, move, n_tasks, TILE)
    while task_of(move) != NOBODY:
        source = tl.load(state.source_ptr + task_of(move))
        tl.store(state.holder_ptr + task_of(move), holder_of(source))
        move = source
    tl.debug_barrier()
    return saved


@triton.jit
def _largest_paid(costs: Costs, state: State, n_tasks: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    largest = tl.zeros([TILE], tl.float64)
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        largest = tl.maximum(largest, tl.abs(_held(costs, task, tl.load(state.holder_ptr + task))))
    return tl.max(largest)


@triton.jit
def _start_again(state: State, n_agents: tl.tensor, n_tasks: tl.tensor, TILE: tl.constexpr) -> None:
    for start in range(0, n_agents, TILE):
        turn_ptr = state.turn_ptr + start + tl.arange(0, TILE)
        tl.store(turn_ptr, LAST, tl.load(turn_ptr) == FIRST)
    tl.debug_barrier()
    for start in range(0, n_tasks, TILE):
        task = start + tl.arange(0, TILE)
        holder, price = tl.load(state.holder_ptr + task), tl.load(state.price_ptr + task)
        tl.debug_barrier()
        tl.store(state.turn_ptr + holder, FIRST, holder != NOBODY)
        tl.store(state.holder_ptr + task, NOBODY)
        tl.store(state.price_ptr + task, 0.0, price > -INF)
    tl.debug_barrier()


@triton.jit
def solve(
    costs: Costs, state: State, n_agents: tl.tensor, n_tasks: tl.tensor, TILE: tl.constexpr
) -> None:
    """Leaves the best matching in the holders. Its rounds end as in `augmenting_paths.solve`."""
    shed_before, again = tl.full([], INF, tl.float64), True
    while again:
        shed = tl.zeros([], tl.float64)
        for turn in range(FIRST, ABSENT):
            for agent in range(n_agents):
                if tl.load(state.turn_ptr + agent) == turn:
                    shed = tl.maximum(shed, _admit(costs, state, agent, n_tasks, TILE))
        again, shed_before = (shed > 0) & (shed < 0.5 * shed_before), shed
        if again:
            again = shed > _largest_paid(costs, state, n_tasks, TILE) * RETRY_RATIO
        if again:
            _start_again(state, n_agents, n_tasks, TILE)
