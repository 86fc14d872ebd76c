"""The static targets, judged on the committed figures."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..static import budgets
from ..static.budgets import Budgets
from ..workload import Workload
from . import units
from .tables import Row

_SHOWN = "Figure", "Verdict", "Worst", "Limit"


class _Case(NamedTuple):
    key: str
    triton: str
    figure: str
    value: float | None
    limit: float

    @property
    def misses(self) -> bool:
        return budgets.breaks(self.figure, self.value, self.limit)

    @property
    def strain(self) -> float:
        """How far the value is beyond the limit, as a share of it. Negative if it is within."""
        if self.value is None:
            return math.inf
        excess = (self.value - self.limit) / (self.limit or 1)
        return -excess if budgets.is_floor(self.figure) else excess


def _subject(workload: Workload, figure: str) -> str:
    if figure in budgets.UNIVERSAL and not workload.limits.get(figure):
        return "All others" if figure == "syncs" else "All"
    if workload.family == "elementwise":
        return "Elementwise"
    return f"`{workload.operator}`" + (f", {workload.form}" if workload.form else "")


def _cases(workload: Workload, known: Sequence[Budgets]) -> Iterator[_Case]:
    for recorded in (each for each in known if workload.key in each.workloads):
        values = recorded.workloads[workload.key].values()
        for figure, limit in {**budgets.UNIVERSAL, **workload.limits}.items():
            yield _Case(workload.key, recorded.triton, figure, values[figure], limit)


def rows(workloads: Iterable[Workload], known: Sequence[Budgets]) -> Iterator[Row]:
    """For each operator and figure, the worst case over its workloads and the Triton releases."""
    groups: dict[tuple[str, str], list[_Case]] = {}
    for workload in workloads:
        for case in _cases(workload, known):
            groups.setdefault((_subject(workload, case.figure), case.figure), []).append(case)
    for (subject, figure), cases in groups.items():
        worst = max(cases, key=lambda case: case.strain)
        missed = len({case.key for case in cases if case.misses})
        show = units.size if figure.endswith("_bytes") else units.plain
        sign = "≥" if budgets.is_floor(figure) else "≤"
        yield {
            "Workloads": subject,
            "Figure": figure.replace("_", " "),
            "Verdict": f"missed by {missed}" if missed else "met",
            "Worst": show(worst.value),
            "Limit": units.Quantity(f"{sign} {show(worst.limit)}", worst.limit),
            "Where": f"{worst.key}, Triton {worst.triton}",
        }


def of_one(workload: Workload, known: Sequence[Budgets]) -> Iterator[Row]:
    """The workload's own limits. A limit that all workloads share is listed only if missed."""
    for row in rows([workload], known):
        if row["Figure"].replace(" ", "_") in workload.limits or row["Verdict"] != "met":
            verdict = {"Verdict": row["Verdict"].split()[0]}
            yield {"Workload": workload.key, **{name: row[name] for name in _SHOWN}} | verdict
