"""The Hungarian algorithm's search, by shortest augmenting paths.

The side with fewer real entries are the *agents*, and the other side the *tasks*. Agents join one
at a time, each by the cheapest chain of moves: it takes a task, whose holder takes another, and so
on to a free task. That keeps the matching optimal for the agents so far. A task's *label* is the
cost of the cheapest known chain that ends by taking it. Its *price* is its dual variable, which
makes `label - price` a distance that never falls along a chain, so Dijkstra's search applies.

If forbidden pairs leave no free task in reach, the matching cannot grow. The newcomer then enters
only if a chain that ends by dismissing some holder lowers the total. This is what a huge cost for
going unmatched would give, but adding such a cost would round away digits of the real ones.

A huge cost that is paid for a while and then *shed* by a dismissal also rounds those away. So if
what was shed dwarfs all that is still paid, there is another *round*, in which the agents that
were left out come last.

A limit caps every cost. An agent that ends up paying the cap is reported as unmatched. One
that has no pair below the limit does not join at all.

A program has one lane for each task, and all its state is in registers. The steps of a search
depend on each other, so what counts is the latency of one: a row of costs, then the least distance.

A task and its holder travel through a reduction together, as one *move*:

    bit  28     27 .. 14    13 .. 0
        held      task       holder

The least move is that of the first free task, or else that of the first held one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.matching import hungarian_reference
from tkernels.runtime.kernels import convert

FIELD = tl.constexpr(14)
NOBODY = tl.constexpr(2**14 - 1)  # the holder of a free task, and the task of a newcomer
HELD = tl.constexpr(2**28)
NO_MOVE = tl.constexpr(2**31 - 1)  # NOBODY in both fields

LATE = tl.constexpr(2**13)  # added to the turn of an agent that the last round left out
NEXT_ROUND = tl.constexpr(2**14)  # added to the turn of an agent that has had it in this round
NEVER = tl.constexpr(2**31 - 1)  # the turn of a lane with no agent

INF = tl.constexpr(float("inf"))
INF_HIGH = tl.constexpr(0x7FF00000)  # its upper 32 bits
MAGNITUDE = tl.constexpr(2**63 - 1)
OUTWEIGHS = tl.constexpr(hungarian_reference.OUTWEIGHS)
RETRY_RATIO = tl.constexpr(2.0**10)
"""A shed cost this many times the largest that is still paid calls for another round."""


class Objective(NamedTuple):
    scale: Any  # of every cost; negative to maximise
    limit: Any  # negated to maximise, but not scaled; or None


class Costs(NamedTuple):
    """One problem, as agents x tasks. Triton 3.6 cannot return it, since it may hold a None."""

    ptr: Any
    agent_stride: Any
    task_stride: Any
    lanes: Any  # each lane's offset in a row; 0 where it has no task, so that loads need no mask
    objective: Any
    floor: Any  # stands in for -inf


@triton.jit
def pack(task: tl.tensor, holder: tl.tensor) -> tl.tensor:
    return tl.where(holder == NOBODY, 0, HELD) | (task << FIELD) | holder


@triton.jit
def task_of(move: tl.tensor) -> tl.tensor:
    return (move >> FIELD) & NOBODY


@triton.jit
def holder_of(move: tl.tensor) -> tl.tensor:
    return move & NOBODY


@triton.jit
def signed(cost: tl.tensor, objective: Objective) -> tl.tensor:
    """The cost with the sign that is minimised.

    It is not scaled, and is float64 only if it came so.
    """
    cost = convert(cost, tl.float64 if cost.dtype == tl.float64 else tl.float32)
    return cost * tl.where(objective.scale < 0, -1.0, 1.0)


@triton.jit
def load_costs(costs: Costs, agent: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """An agent's scaled costs, in float64.

    A forbidden pair is NaN or +inf, and neither is ever less than a label.
    """
    cost, objective = tl.load(costs.ptr + (agent * costs.agent_stride + offset)), costs.objective
    if objective.limit is None:
        cost = convert(cost, tl.float64) * objective.scale
    else:
        cost = tl.minimum(signed(cost, objective), objective.limit) * tl.abs(objective.scale)
    return tl.where(cost < costs.floor, costs.floor, cost)


@triton.jit
def tightened(objective: Objective, largest: tl.tensor) -> tl.tensor:
    """The limit, lowered if it dwarfs the `largest` cost below it: that moves no optimum."""
    enough = tl.where(largest == 0, 1.0, largest / tl.abs(objective.scale)) * -OUTWEIGHS
    return tl.minimum(objective.limit, enough.to(objective.limit.dtype))


@triton.jit
def floor_for(objective: Objective, largest: tl.tensor) -> tl.tensor:
    """What stands in for -inf, given the largest finite cost below any limit."""
    if objective.limit is not None:
        limit = tl.abs(objective.limit * objective.scale)
        largest = tl.where((limit < INF) & (limit > largest), limit, largest)
    return tl.where(largest == 0, 1.0, largest) * OUTWEIGHS


@triton.jit
def _at(values: tl.tensor, moves: tl.tensor, move: tl.tensor) -> tl.tensor:
    """The value in the lane of a move's task. The largest block has no registers for a gather."""
    if values.shape[0] > 2048:
        values = tl.where(moves == move, values, 0)
    else:
        values = tl.gather(values, tl.zeros([1], tl.int32) + task_of(move), 0)
    return tl.sum(values)


@triton.jit
def least(values: tl.tensor, moves: tl.tensor) -> tl.tensor:
    """The least move among those with the least value, or NO_MOVE if that is infinite.

    The values go as ordered integers, half at a time: a warp reduces 32 bits in one instruction,
    and 64 in five rounds of shuffles.
    """
    bits = values.to(tl.int64, bitcast=True)
    key = tl.where(bits < 0, -(bits & MAGNITUDE), bits)
    high, low = (key >> 32).to(tl.int32), key.to(tl.uint32)
    tied = (high == tl.min(high)) & (high < INF_HIGH)
    tied &= low == tl.min(tl.where(tied, low, 2**32 - 1))
    return tl.min(tl.where(tied, moves, NO_MOVE))


@triton.jit
def paid(costs: Costs, move: tl.tensor) -> tl.tensor:
    """What one held task costs its holder."""
    return load_costs(costs, holder_of(move), task_of(move) * costs.task_stride)


@triton.jit
def _held(costs: Costs, moves: tl.tensor) -> tl.tensor:
    """What each task costs its holder, or 0 if it is free."""
    held = holder_of(moves) != NOBODY
    holders = tl.where(held, holder_of(moves), 0)
    return tl.where(held, load_costs(costs, holders, costs.lanes), 0.0)


@triton.jit
def _admit(costs: Costs, agent: tl.tensor, price: tl.tensor, moves: tl.tensor) -> tl.tuple:
    """The prices and moves once `agent` has joined, who is left out, and what a dismissal saved.

    Each step of the search closes a task, and each link of a chain leads to a task that was closed
    earlier, so both loops end whatever the costs are.
    """
    label = load_costs(costs, agent, costs.lanes)
    label = tl.where(label < INF, label, INF)
    move = least(label - price, moves)
    source = pack(NOBODY, agent)  # the move that leads to `move`
    left_out, saved = holder_of(move), tl.zeros([], tl.float64)
    if holder_of(move) == NOBODY:  # most agents find their nearest task free
        moves = tl.where(moves == move, pack(task_of(move), agent), moves)
    else:
        sources, closed = tl.full(moves.shape, source, tl.int32), tl.zeros(moves.shape, tl.int1)
        while holder_of(move) != NOBODY:
            taken = load_costs(costs, holder_of(move), costs.lanes)
            left = paid(costs, move)
            closed |= moves == move
            onward = _at(label, moves, move) - left + taken
            better = (onward < label) & ~closed
            label, sources = tl.where(better, onward, label), tl.where(better, move, sources)
            move = least(tl.where(closed, INF, label - price), moves)

        if move == NO_MOVE:  # no free task is in reach: dismiss a holder, if that lowers the total
            change = label - _held(costs, moves)
            move = least(tl.where(closed & (change < 0), change, INF), moves)
        left_out = tl.where(move == NO_MOVE, agent, holder_of(move))
        if move != NO_MOVE:
            if left_out != NOBODY:
                saved = paid(costs, move) - _at(label, moves, move)
            reach = _at(label, moves, move) - _at(price, moves, move)
            price = tl.where(closed & (label - reach < price), label - reach, price)

        while task_of(move) != NOBODY:
            source = _at(sources, moves, move)
            moves = tl.where(moves == move, pack(task_of(move), holder_of(source)), moves)
            move = source
    return price, moves, left_out, saved


@triton.jit
def solve(
    costs: Costs, agents: tl.tensor, placed: tl.tensor, price: tl.tensor, holders: tl.tensor
) -> tl.tensor:
    """Each task's move in the best matching, from a start in which some `agents` are `placed`.

    A lane with no task has price -inf, which puts it out of reach. An agent's *turn* is its lane,
    plus LATE if the last round left it out. A round is repeated only if it shed less than half as
    much as the one before, so that ends.
    """
    lane = tl.arange(0, agents.shape[0])
    turns, moves = (
        tl.where(agents, lane + tl.where(placed, NEXT_ROUND, 0), NEVER),
        pack(lane, holders),
    )
    shed_before, again = tl.full([], INF, tl.float64), True
    while again:
        shed, turn = tl.zeros([], tl.float64), tl.min(turns)
        while turn < NEXT_ROUND:
            agent = turn % LATE
            price, moves, left_out, saved = _admit(costs, agent, price, moves)
            turns = tl.where(turns == turn, agent + NEXT_ROUND, turns)
            turns = tl.where(turns == left_out + NEXT_ROUND, turns + LATE, turns)
            shed, turn = tl.maximum(shed, saved), tl.min(turns)
        turns -= NEXT_ROUND
        again, shed_before = (shed > 0) & (shed < 0.5 * shed_before), shed
        if again:
            again = shed > tl.max(tl.abs(_held(costs, moves))) * RETRY_RATIO
        if again:  # undone rather than made afresh, which would keep a copy of each in registers
            price, moves = tl.where(price > -INF, 0.0, price), pack(task_of(moves), NOBODY)
    return moves
