"""The Hungarian algorithm (shortest augmenting paths) in plain torch: the CPU path.

The side with fewer real entries are the *agents*, and the other side the *tasks*. Agents join one
at a time, each by the cheapest chain of moves: it takes a task, whose holder takes another, and so
on to a free task. That keeps the matching optimal for the agents so far. A task's *label* is the
cost of the cheapest known chain that ends by taking it. Its *price* is its dual variable, which
makes `label - price` a distance that never falls along a chain, so Dijkstra's search applies.

If forbidden pairs leave no free task in reach, the matching cannot grow. The newcomer then enters
only if a chain that ends by dismissing some holder lowers the total. This is what a huge cost for
going unmatched would give, without the digits that it would take from the real costs.

A huge cost that is held for a while and then *shed* by a dismissal takes those digits too. So if
what was shed dwarfs all that is still paid, there is another *round*, in which the agents that
were left out come last.

The kernel does the same float64 operations in the same order, so the two agree on ties.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tkernels.ops.matching.reference import UNMATCHED, for_each_problem, scores_at

SCALE = 2.0**-32
"""Leaves room above the largest float64 for sums and for OUTWEIGHS. It is exact down to 1e-298."""

OUTWEIGHS = -(2.0**14)
"""Times a problem's largest finite cost, this stands in for the infinity on the good side.

Two totals of up to 4,096 finite costs differ by less. More would only take more of their digits.
"""

RETRY_RATIO = 2.0**10
"""A shed cost this many times the largest that is still paid calls for another round."""

_START = -1  # what a chain's first task was reached from


def linear_assignment(
    cost: Tensor, offsets: Tensor | None, row_mask: Any, col_mask: Any, maximize: bool
) -> tuple[Tensor, ...]:
    def solve(cost: Tensor, real: Tensor, col_mask: Tensor | None) -> tuple[Tensor, ...]:
        scaled = (cost.double() * (-SCALE if maximize else SCALE)).masked_fill_(~real, math.inf)
        if scaled.numel() > 0:
            largest = scaled.nan_to_num(0, 0, 0).abs_().amax((-2, -1), keepdim=True)
            scaled.clamp_(min=OUTWEIGHS * largest.masked_fill_(largest == 0, 1))
        tall = real.any(-1).sum(-1) > real.any(-2).sum(-1)
        row_to_col = torch.full(cost.shape[:-1], UNMATCHED)
        col_to_row = torch.full(cost.mT.shape[:-1], UNMATCHED)
        if cost.numel() > 0 and not tall.all():
            row_to_col[~tall], col_to_row[~tall] = _assign(scaled[~tall])
        if tall.any():
            col_to_row[tall], row_to_col[tall] = _assign(scaled.mT[tall].contiguous())
        return row_to_col, col_to_row, scores_at(cost, col_to_row)

    # Without NaN, the valid pairs are those that the masks allow.
    cost = cost.masked_fill(cost.isnan(), -math.inf if maximize else math.inf)
    return for_each_problem(solve, cost, offsets, row_mask, col_mask, per_row=1)


def _assign(cost: Tensor) -> tuple[Tensor, Tensor]:
    """Each agent's task and each task's agent, for `[problems, agents, tasks]` in lockstep."""
    holder, shed = _round(cost)
    again = shed > RETRY_RATIO * scores_at(cost, holder).abs().amax(1)
    while again.any():
        order = (_tasks(holder[again], cost.shape[1]) < 0).argsort(dim=1, stable=True)
        turn, shed_now = _round(cost[again].take_along_dim(order.unsqueeze(2), 1))
        holder[again] = order.gather(1, turn.clamp(min=0)).where(turn >= 0, UNMATCHED)
        shed_before, shed = shed, torch.zeros_like(shed).masked_scatter_(again, shed_now)
        again = (shed < 0.5 * shed_before) & (
            shed > RETRY_RATIO * scores_at(cost, holder).abs().amax(1)
        )
    return _tasks(holder, cost.shape[1]), holder


def _tasks(holder: Tensor, n_agents: int) -> Tensor:
    tasks = torch.full((len(holder), n_agents + 1), UNMATCHED)  # free ones land in the first column
    return tasks.scatter_(1, holder + 1, torch.arange(holder.shape[1]).expand_as(holder))[:, 1:]


def _round(cost: Tensor) -> tuple[Tensor, Tensor]:
    """Admit all agents, in order. Returns the holders, and the most that one dismissal saved."""
    count, _, n_tasks = cost.shape
    price, shed = cost.new_zeros(count, n_tasks), cost.new_zeros(count, 1)
    holder = torch.full((count, n_tasks), UNMATCHED)
    for agent in (cost.amin((0, 2)) < math.inf).nonzero().flatten().tolist():
        label, source, closed, end, reach = _search(agent, cost, price, holder)
        if reach.max() == math.inf:
            change = (label - scores_at(cost, holder)).where(closed & (reach == math.inf), math.inf)
            change, dismissed = change.min(1, keepdim=True)
            end = end.where(reach < math.inf, dismissed.where(change < 0, _START))
            reach, shed = (label - price).gather(1, end.clamp(min=0)), shed.maximum(-change)
        price = price.minimum(label - reach).where(closed & (end >= 0), price)
        _move_along(agent, end, source, holder)
    return holder, shed[:, 0]


def _move_along(agent: int, end: Tensor, source: Tensor, holder: Tensor) -> None:
    """From the chain's `end` backwards, give each task to the holder of the one before."""
    while end.max() >= 0:
        at, moving = end.clamp(min=0), end >= 0
        end = source.gather(1, at).where(moving, _START)
        mover = holder.gather(1, end.clamp(min=0)).where(end >= 0, agent)
        holder.scatter_(1, at, mover.where(moving, holder[:, :1]))


def _search(agent: int, cost: Tensor, price: Tensor, holder: Tensor) -> tuple[Tensor, ...]:
    """Labels, the task before each, the tasks passed, and the nearest free task and its distance.

    The distance is infinite if no free task is in reach.
    """
    problems = torch.arange(len(cost))
    label = cost[:, agent]
    source = torch.full_like(holder, _START)
    closed = torch.zeros_like(holder, dtype=torch.bool)
    preference = (holder < 0) + 1  # among equals a free task, which ends the search
    while True:
        distance = (label - price).masked_fill_(closed, math.inf)
        reach = distance.amin(1, keepdim=True)
        task = (preference * (distance == reach)).argmax(1, keepdim=True)
        mover = holder.gather(1, task)
        searching = (mover >= 0) & (reach < math.inf)
        if not searching.any():
            return label, source, closed, task, reach
        closed.scatter_add_(1, task, searching)
        costs = cost[problems, mover[:, 0]]
        onward = (label.gather(1, task) - costs.gather(1, task)).where(searching, math.inf) + costs
        better = (onward < label).masked_fill_(closed, False)
        label, source = onward.where(better, label), task.where(better, source)
