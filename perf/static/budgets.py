"""Two things hold a workload's static figures.

A *limit* is a target. It is part of the declaration, and holds under every compiler. A *budget* is
the figure as last committed, for one release of Triton, so that nothing gets worse unnoticed.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar

from .. import documents
from .figures import Figures, RivalFigures, Values, Work

FOLDER = Path(__file__).parents[1] / "budgets"

UNIVERSAL = {"syncs": 0, "spilled_bytes": 0}
"""The limits of every workload."""

_LEEWAY = {
    **dict.fromkeys(("registers", "code", "instructions", "issued", "path", "chain"), 1.05),
    **dict.fromkeys(("sectors_read", "sectors_written", "atomics_issued", "atomic_bytes"), 1.05),
}
"""Registers, scheduling and the order of programs move a little with edits of no substance."""


@dataclass
class Budgets:
    FORMAT: ClassVar[str] = "tkernels static budgets"
    VERSION: ClassVar[int] = 1

    triton: str  # major.minor
    workloads: dict[str, Figures]
    rival_work: dict[str, dict[str, Work]] = field(default_factory=dict)  # by workload and rival

    @property
    def release(self) -> list[int]:
        return [int(part) for part in self.triton.split(".")]

    def save(self, folder: Path = FOLDER) -> None:
        documents.save(folder / f"triton-{self.triton}.json", self)


@dataclass
class Rivals:
    """Counted once and kept, since some must be run at full size to be counted."""

    FORMAT: ClassVar[str] = "tkernels static figures of rivals"
    VERSION: ClassVar[int] = 1

    workloads: dict[str, dict[str, RivalFigures]]

    @classmethod
    def load(cls, folder: Path = FOLDER) -> "Rivals":
        path = folder / "rivals.json"
        return documents.load(path, cls) if path.exists() else cls({})

    def save(self, folder: Path = FOLDER) -> None:
        documents.save(folder / "rivals.json", self)


def load_all(folder: Path = FOLDER) -> list[Budgets]:
    """The newest Triton first."""
    found = [documents.load(path, Budgets) for path in folder.glob("triton-*.json")]
    return sorted(found, key=lambda budgets: budgets.release, reverse=True)


def is_floor(name: str) -> bool:
    """Widths and numbers of programs may not fall. No other figure may rise."""
    return name.endswith(("_bits", "_programs"))


def breaks(name: str, value: float | None, bound: float) -> bool:
    return value is None or (value < bound if is_floor(name) else value > bound)


def beyond_limits(values: Values, limits: Mapping[str, float]) -> Iterator[str]:
    for name, limit in {**UNIVERSAL, **limits}.items():
        if name in values and breaks(name, values[name], limit):
            yield f"{name} is {values[name]}, and the limit is {limit:.10g}"


def beyond_recorded(values: Values, recorded: Values) -> Iterator[str]:
    for name, value in values.items():
        budget = recorded.get(name)
        if isinstance(budget, int | float) and breaks(name, value, budget * _LEEWAY.get(name, 1)):
            yield f"{name} is {value}, and the budget is {budget}"


def beyond_budget(figures: Figures, budget: Figures) -> Iterator[str]:
    """Kernel by kernel, so that a good one cannot hide a bad one."""
    overall = "instructions", "atomics", "hot_atomics", "atomic_bytes"
    own = {name: getattr(figures, name) for name in overall}
    own |= figures.work.values() if figures.work else {}
    yield from beyond_recorded(asdict(figures.counts) | own, budget.values())
    names, budgeted = ([kernel.name for kernel in each.kernels] for each in (figures, budget))
    if names != budgeted:
        yield f"the kernels are {', '.join(names)}, and the budget is for {', '.join(budgeted)}"
        return
    for kernel, recorded in zip(figures.kernels, budget.kernels, strict=True):
        for fault in beyond_recorded(asdict(kernel), asdict(recorded)):
            yield f"in {kernel.name}, {fault}"
