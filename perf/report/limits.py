"""The static targets, judged on the committed figures."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from perf.report import units
from perf.report.tables import Row
from perf.static import budgets
from perf.static.budgets import Budgets
from perf.workload import Workload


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
        """Larger is nearer to the limit, or further beyond it."""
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


def rows(workloads: Iterable[Workload], known: Sequence[Budgets]) -> Iterator[Row]:
    """For each operator and figure, the worst case over its workloads and the Triton releases."""
    groups: dict[tuple[str, str], list[_Case]] = {}
    for workload in workloads:
        for recorded in (each for each in known if workload.key in each.workloads):
            values = recorded.workloads[workload.key].values()
            for figure, limit in {**budgets.UNIVERSAL, **workload.limits}.items():
                case = _Case(workload.key, recorded.triton, figure, values[figure], limit)
                groups.setdefault((_subject(workload, figure), figure), []).append(case)
    for (subject, figure), cases in groups.items():
        worst = max(cases, key=lambda case: case.strain)
        missed = len({case.key for case in cases if case.misses})
        show = units.size if figure.endswith("_bytes") else units.plain
        yield {
            "Workloads": subject,
            "Figure": figure.replace("_", " "),
            "Verdict": f"missed by {missed}" if missed else "met",
            "Worst": show(worst.value),
            "Limit": f"{'≥' if budgets.is_floor(figure) else '≤'} {show(worst.limit)}",
            "Where": f"{worst.key}, Triton {worst.triton}",
        }
