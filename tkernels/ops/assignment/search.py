"""One agent's search for the cheapest chain of moves. `reference.py` explains the method.

A program has one lane for each task, and all its state is in registers. The steps of a search
depend on each other, so what counts is the latency of one: a row of costs, then the least distance.

A task and its holder travel through a reduction together, as one *move*:

    bit  26     25 .. 13    12 .. 0
        held      task       holder

The least move is that of the first free task, or else that of the first held one.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tkernels.ops.assignment import reference
from tkernels.runtime.device import convert

FIELD = tl.constexpr(13)
NOBODY = tl.constexpr(2**13 - 1)  # the holder of a free task, and the task of a newcomer
HELD = tl.constexpr(2**26)
NO_MOVE = tl.constexpr(2**31 - 1)  # NOBODY in both fields

INF = tl.constexpr(float("inf"))
INF_HIGH = tl.constexpr(0x7FF00000)  # its upper 32 bits
MAGNITUDE = tl.constexpr(2**63 - 1)
FLOOR = tl.constexpr(reference.FLOOR)


class Costs(NamedTuple):
    """One problem, as agents x tasks."""

    ptr: Any
    agent_stride: Any
    task_stride: Any
    lanes: Any  # each lane's offset in a row; 0 where it has no task, so that loads need no mask
    scale: Any  # negative to maximise


@triton.jit
def pack(task: tl.tensor, holder: tl.tensor) -> tl.tensor:
    return tl.where(holder == NOBODY, 0, HELD) | task << FIELD | holder


@triton.jit
def task_of(move: tl.tensor) -> tl.tensor:
    return move >> FIELD & NOBODY


@triton.jit
def holder_of(move: tl.tensor) -> tl.tensor:
    return move & NOBODY


@triton.jit
def _load(costs: Costs, agent: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """In float64. A forbidden pair is NaN or +inf, and neither is ever less than a label."""
    cost = convert(tl.load(costs.ptr + (agent * costs.agent_stride + offset)), tl.float64)
    cost *= costs.scale
    return tl.where(cost < FLOOR, FLOOR, cost)


@triton.jit
def _at(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """The value in the one lane that is chosen."""
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit
def _least(values: tl.tensor, moves: tl.tensor) -> tl.tensor:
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
def admit(costs: Costs, agent: tl.tensor, price: tl.tensor, moves: tl.tensor) -> tl.tuple:
    """Each task's price and move once `agent` has joined. A lane with no task has price -inf.

    Each pass of the search closes a task, and each link of a chain leads to a task that was closed
    earlier, so both loops end whatever the costs are.
    """
    label = _load(costs, agent, costs.lanes)
    label = tl.where(label < INF, label, INF)
    move = _least(label - price, moves)
    source = pack(NOBODY, agent)  # the move that leads to `move`
    if holder_of(move) == NOBODY:  # most agents find their nearest task free
        moves = tl.where(moves == move, pack(task_of(move), agent), moves)
    else:
        sources, closed = tl.full(moves.shape, source, tl.int32), tl.zeros(moves.shape, tl.int1)
        while holder_of(move) != NOBODY:
            taken = _load(costs, holder_of(move), costs.lanes)
            left = _load(costs, holder_of(move), task_of(move) * costs.task_stride)
            closed |= moves == move
            onward = _at(label, moves == move) - left + taken
            better = (onward < label) & ~closed
            label, sources = tl.where(better, onward, label), tl.where(better, move, sources)
            move = _least(tl.where(closed, INF, label - price), moves)

        if move == NO_MOVE:  # no free task is in reach: dismiss a holder, if that lowers the total
            change = label - _load(costs, tl.where(closed, holder_of(moves), agent), costs.lanes)
            move = _least(tl.where(closed & (change < 0), change, INF), moves)
        lowered = label - _at(label - price, moves == move)
        price = tl.where(closed & (move != NO_MOVE) & (lowered < price), lowered, price)

        while task_of(move) != NOBODY:
            source = _at(sources, moves == move)
            moves = tl.where(moves == move, pack(task_of(move), holder_of(source)), moves)
            move = source
    return price, moves
