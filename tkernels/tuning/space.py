"""A kernel's search space and its heuristic, declared in one place."""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from tkernels.runtime.call import Gpu
from tkernels.runtime.layout import next_power_of_2

Config = Mapping[str, int]
"""Block sizes by the kernel's own parameter names, and `num_warps`."""

Sizes = Mapping[str, int]
"""A problem, by the names that its heuristic takes."""

UNTUNED: Mapping[str, Config] = {"*": {}}
"""Add this to a plan's forced configurations, and every other space takes its heuristic."""


def _capitals_and_warps(config: Config, **sizes: int) -> Hashable:
    return frozenset(item for item in config.items() if item[0].isupper() or item[0] == "num_warps")


@dataclass(frozen=True, eq=False)
class Space:
    """The configurations of one kernel, or of a few that must agree on their blocks.

    Args:
        values: What each parameter may be.
        heuristic: The configuration for a GPU and a problem, whose sizes come by name.
        allows: Whether a combination of values may be used. Every allowed one must give the
            right result on every problem.
        bucket: Coarsens a size. A tuned configuration serves all sizes in its own buckets.
        form: What of a configuration is compiled in, given the sizes by name. By default,
            `num_warps` and the names in capitals.
        departures: How many ways a table may have of replacing one of the heuristic's compiled
            forms by another, for one dtype, within the limit of 12 compilations of a kernel.
    """

    name: str
    values: Mapping[str, tuple[int, ...]]
    heuristic: Callable[..., Config]
    allows: Callable[[Config], bool] = lambda config: True
    bucket: Callable[[int], int] = next_power_of_2
    form: Callable[..., Hashable] = _capitals_and_warps
    departures: int = 2

    def __contains__(self, config: Config) -> bool:
        return (
            config.keys() == self.values.keys()
            and all(config[name] in values for name, values in self.values.items())
            and self.allows(config)
        )

    @functools.cached_property
    def sizes(self) -> tuple[str, ...]:
        """The names of a problem's sizes."""
        return tuple(inspect.signature(self.heuristic).parameters)[2:]

    @property
    def family(self) -> str:
        """The name that this space shares with its variants."""
        return self.name.partition(":")[0]

    def variant(self, label: str, departures: int | None = None) -> "Space":
        """The same configurations, for calls whose best one is likely to be another."""
        departures = self.departures if departures is None else departures
        return replace(self, name=f"{self.name}:{label}", departures=departures)

    def candidates(self) -> list[Config]:
        combinations = itertools.product(*self.values.values())
        configs = (dict(zip(self.values, values, strict=True)) for values in combinations)
        return [config for config in configs if self.allows(config)]


def spell(values: Mapping[str, int]) -> str:
    """Sizes or a configuration, for people."""
    return " ".join(f"{name}={value}" for name, value in values.items())


def programs_to_fill(gpu: Gpu) -> int:
    """Programs of four warps, enough to hide memory latency on every multiprocessor."""
    return 4 * gpu.multiprocessors


class Variants(dict[tuple[str, ...], Space]):
    """A space and its variants, by whatever tells their calls apart."""
