"""Cheap starts for the search in `augmenting_paths.py`, which spare it many of its steps."""

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.augmenting_paths import INF, NOBODY, Costs, signed

PRICE_RANGE = tl.constexpr(2.0**24)
"""A first price over this many times the smallest cost would round away too much of that cost."""


@triton.jit
def _signed(costs: Costs, ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The costs to minimise, capped at the limit, and NaN where masked."""
    cost = signed(tl.load(ptr, mask, float("nan")), costs.objective)
    if costs.objective.limit is not None:
        cost = tl.where(mask, tl.minimum(cost, costs.objective.limit), cost)
    return cost


@triton.jit
def _count(real: tl.tensor) -> tl.tensor:
    """The number of lanes up to and including the last real one."""
    return tl.max(tl.where(real, tl.arange(0, real.shape[0]) + 1, 0))


@triton.jit
def _afresh(x: tl.tensor) -> tl.tensor:
    """`x`, without the register layout of its tile, which Triton would spread to its users."""
    return tl.gather(x, tl.arange(0, x.shape[0]), 0)


@triton.jit
def within_limit(costs: Costs, agents: tl.tensor, tasks: tl.tensor) -> tl.tuple:
    """Of the pairs below the limit: which agents have one, how many each task has, and the largest
    finite magnitude.

    Each task notes its pairs in a word with a bit for each agent, so 32 agents share a reduction.
    """
    lane, n_agents = tl.arange(0, agents.shape[0]), _count(agents)
    largest = tl.zeros(tasks.shape, costs.objective.limit.dtype)
    is_paired, n_pairs = tl.zeros_like(agents), tl.zeros_like(lane)
    for first in range(0, n_agents, 32):
        own_bit = tl.where(agents & (lane // 32 == first // 32), 1 << (lane % 32), 0)
        real, pairs = tl.reduce_or(own_bit, 0), tl.zeros_like(lane)
        for agent in range(first, tl.minimum(first + 32, n_agents)):
            bit = 1 << (agent - first)
            if real & bit:
                row = tl.load(costs.ptr + (agent * costs.agent_stride + costs.lanes))
                cost = signed(row, costs.objective)
                is_below = cost < costs.objective.limit
                pairs, n_pairs = tl.where(is_below, pairs | bit, pairs), n_pairs + is_below
                largest = tl.maximum(largest, tl.where(is_below & (cost > -INF), tl.abs(cost), 0))
        is_paired |= (tl.reduce_or(tl.where(tasks, pairs, 0), 0) & own_bit) != 0
    largest = tl.max(tl.where(tasks, largest, 0))
    return is_paired, tl.where(tasks, n_pairs, 0), largest * tl.abs(costs.objective.scale)


@triton.jit
def survey(costs: Costs, agents: tl.tensor, tasks: tl.tensor) -> tl.tuple:
    """Each task's least cost, the largest finite magnitude, and whether those suit as prices."""
    least = tl.zeros(tasks.shape, _signed(costs, costs.ptr, False).dtype) + INF
    largest, smallest, finite = tl.zeros_like(least), least, tl.full(tasks.shape, True, tl.int1)
    lane = tl.arange(0, agents.shape[0])
    agent = tl.min(tl.where(agents, lane, NOBODY))
    while agent != NOBODY:
        cost = _signed(costs, costs.ptr + (agent * costs.agent_stride + costs.lanes), tasks)
        is_finite = tl.abs(cost) < INF
        least, finite = tl.minimum(least, cost), finite & (is_finite | ~tasks)
        largest = tl.where(is_finite, tl.maximum(largest, tl.abs(cost)), largest)
        smallest = tl.where(is_finite & (cost != 0), tl.minimum(smallest, tl.abs(cost)), smallest)
        agent = tl.min(tl.where(agents & (lane > agent), lane, NOBODY))
    suits = finite & (~tasks | (tl.abs(least) <= tl.min(smallest) * PRICE_RANGE))
    scale = tl.abs(costs.objective.scale)
    return least * scale, tl.max(largest) * scale, tl.min(suits.to(tl.int32)) > 0


@triton.jit
def claim_nearest(
    costs: Costs, agents: tl.tensor, tasks: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Every agent claims its cheapest task, GROUP at a time, and the first to claim one holds it.

    Returns each task's holder, which agents hold a task, and whether a cost may be -inf. Masked
    tasks before the last real one are read like any other, and claims on them come to nothing.
    """
    lane = tl.arange(0, tasks.shape[0])
    holders, claimed = tl.full(lane.shape, NOBODY, tl.int32), tl.zeros_like(lane)
    n_tasks, may_be_infinite = _count(tasks), tl.zeros([GROUP], tl.int32)
    for first in range(0, _count(agents), GROUP):
        agent = first + tl.arange(0, GROUP)
        real = tl.gather(agents.to(tl.int32), agent, 0)[:, None] != 0
        rows = costs.ptr + (first + tl.arange(0, GROUP)[:, None]) * costs.agent_stride
        best = tl.zeros([GROUP, 32], _signed(costs, costs.ptr, False).dtype) + INF
        nearest = tl.full(best.shape, NOBODY, tl.int32)
        for start in range(0, n_tasks, 32):
            task = start + tl.arange(0, 32)[None, :]
            cost = _signed(costs, rows + task * costs.task_stride, real & (task < n_tasks))
            best, nearest = tl.minimum(best, cost), tl.where(cost < best, task, nearest)
        least = tl.min(best, 1)
        nearest = _afresh(tl.min(tl.where(best == least[:, None], nearest, NOBODY), 1))
        may_be_infinite |= (least == -INF).to(tl.int32)
        claims = tl.where(nearest[:, None] == lane[None, :], agent[:, None], NOBODY)
        holders = tl.minimum(holders, tl.min(claims, 0))
        claimed = tl.where(lane >= first, tl.gather(nearest, lane % GROUP, 0), claimed)
    holders = tl.where(tasks, _afresh(holders), NOBODY)
    # An agent that claimed NOBODY looks at some task, whose holder is not that agent.
    placed = tl.gather(holders, claimed % lane.shape[0], 0) == lane
    return holders, placed, tl.max(may_be_infinite) > 0
