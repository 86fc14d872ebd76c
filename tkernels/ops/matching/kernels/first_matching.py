"""Cheap starts for the search in `augmenting_paths.py`, which spare it many of its steps."""

import triton
import triton.language as tl

from tkernels.ops.matching.kernels.augmenting_paths import INF, NOBODY, Costs, signed

PRICE_RANGE = tl.constexpr(2.0**24)
"""A first price over this many times the smallest cost would take too many of its digits."""


@triton.jit
def _signed(costs: Costs, ptr: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Within the limit, and NaN where masked."""
    cost = signed(tl.load(ptr, mask, float("nan")), costs.objective)
    if costs.objective.limit is not None:
        cost = tl.where(mask, tl.minimum(cost, costs.objective.limit), cost)
    return cost


@triton.jit
def _count(real: tl.tensor) -> tl.tensor:
    """Lanes up to the last that is real."""
    return tl.max(tl.where(real, tl.arange(0, real.shape[0]) + 1, 0))


@triton.jit
def _afresh(x: tl.tensor) -> tl.tensor:
    """`x`, without the register layout of its tile, which Triton would spread to its users."""
    return tl.gather(x, tl.arange(0, x.shape[0]), 0)


@triton.jit
def survey(costs: Costs, agents: tl.tensor, tasks: tl.tensor) -> tl.tuple:
    """Each task's least cost, the largest finite magnitude below any limit, and whether the
    least costs suit as prices.
    """
    least = tl.zeros(tasks.shape, _signed(costs, costs.ptr, False).dtype) + INF
    largest, smallest, finite = tl.zeros_like(least), least, tl.full(tasks.shape, True, tl.int1)
    lane = tl.arange(0, agents.shape[0])
    agent = tl.min(tl.where(agents, lane, NOBODY))
    while agent != NOBODY:
        cost = _signed(costs, costs.ptr + (agent * costs.agent_stride + costs.lanes), tasks)
        is_finite = tl.abs(cost) < INF
        least, finite = tl.minimum(least, cost), finite & (is_finite | ~tasks)
        if costs.objective.limit is not None:
            is_finite &= cost < costs.objective.limit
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
