"""The configuration look-up. It runs when a plan is made, so a cached call pays nothing for it."""

from typing import NamedTuple

import torch

from tkernels.runtime.plan import Plan
from tkernels.tuning.space import Config, Space


class Choice(NamedTuple):
    """A configuration, the problem that it was chosen for, and where it came from."""

    space: Space
    dtype: torch.dtype
    sizes: dict[str, int]
    config: Config
    source: str


def choose(plan: Plan, space: Space, dtype: torch.dtype, **sizes: int) -> Config:
    """The configuration of `space` for this problem, which is also noted in the plan."""
    if space.name in plan.overrides:
        config, source = plan.overrides[space.name], "override"
    else:
        config, source = space.heuristic(plan.gpu, dtype, **sizes), "heuristic"
    if config not in space:
        raise ValueError(f"{dict(config)} is not in the search space of {space.name}")
    plan.choices.append(Choice(space, dtype, sizes, config, source))
    return config
