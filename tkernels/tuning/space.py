"""A kernel's search space and its heuristic, declared in one place."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tkernels.runtime.plan import Gpu

Config = Mapping[str, int]
"""Block sizes by the kernel's own parameter names, and `num_warps`."""


@dataclass(frozen=True)
class Space:
    """The configurations of one kernel, or of a few that must agree on their blocks.

    Args:
        values: What each parameter may be.
        heuristic: The configuration for a GPU and a problem, whose sizes come by name.
        allows: Whether a combination of values may be used. Every allowed one must give the
            right result on every problem.
    """

    name: str
    values: Mapping[str, tuple[int, ...]]
    heuristic: Callable[..., Config]
    allows: Callable[[Config], bool] = lambda config: True

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.values.keys()
            and all(config[name] in values for name, values in self.values.items())
            and self.allows(config)
        )

    def candidates(self) -> list[Config]:
        combinations = itertools.product(*self.values.values())
        configs = (dict(zip(self.values, values, strict=True)) for values in combinations)
        return [config for config in configs if self.allows(config)]


def fills(gpu: Gpu, programs: int) -> bool:
    """Whether there are programs enough to hide memory latency on every multiprocessor."""
    return programs >= 4 * gpu.multiprocessors
