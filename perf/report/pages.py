"""The dashboard and the performance page of the docs."""

import base64
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2

from perf import results
from perf.report import limits, tables, units
from perf.report.curves import Curve, curves
from perf.results import Latest, Run
from perf.static import budgets
from perf.static.budgets import Rivals
from perf.workload import Workload

NO_GPU = "H100 (not measured)"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("perf.report"),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.globals.update(tables=tables, units=units)
_TEMPLATES.filters.update(
    base64=lambda data: base64.b64encode(data).decode(),
    cell=lambda text: re.sub(r"([|<\[])", r"\\\1", " ".join(text.split())),
)


class Point(NamedTuple):
    commit: str
    date: str
    seconds: float


class View(NamedTuple):
    """All that is known of one kind of hardware."""

    hardware: str
    runs: list[Run]
    measured: Latest

    @property
    def is_gpu(self) -> bool:
        return all(run.environment.gpu for run in self.runs)

    @property
    def current_runs(self) -> list[Run]:
        """Those that some figure still comes from."""
        return [run for run in self.runs if any(run is x for x, _ in self.measured.values())]

    @property
    def curves(self) -> Iterator[Curve]:
        return curves(self.hardware, self.measured)

    def with_fallback(self, others: Latest) -> Latest:
        return others | self.measured

    def history(self, key: str) -> list[Point]:
        """Oldest first, while the workload had the shapes that it has now."""
        return [
            Point(run.environment.commit, run.environment.date[:10], seconds)
            for run in self.runs
            for each in run.measurements
            if each.key == key and each.shapes == self.measured[key][1].shapes
            if (seconds := each.ours.median())
        ]


def views(runs: Sequence[Run]) -> list[View]:
    """H100s first, then other GPUs. Where no GPU has a run, an empty view says so."""
    found = [
        View(hardware, [run for run in runs if run.environment.hardware == hardware], measured)
        for hardware, measured in results.latest(runs).items()
    ]
    if not any(view.is_gpu for view in found):
        found.append(View(NO_GPU, [], {}))
    return sorted(found, key=lambda view: (not view.is_gpu, "H100" not in view.hardware))


def _host_costs(runs: Sequence[Run]) -> Latest:
    """These need no GPU, so the last run of each stands for any hardware that lacks one."""
    return {
        each.key: (run, each) for run in runs for each in run.measurements if each.family == "host"
    }


def _static(workloads: Sequence[Workload]) -> dict[str, Any]:
    """What both pages show of the committed budgets."""
    known, rivals = budgets.load_all(), Rivals.load()
    newest = known[0].workloads
    return {
        "tritons": [each.triton for each in known],
        "limits": list(limits.rows(workloads, known)),
        "static": [
            (each, tables.static_row(each.key, newest[each.key], rivals))
            for each in workloads
            if each.key in newest
        ],
        "steps": [
            tables.step_row(each.name, newest[each.key].counts, rivals.workloads[each.key]["stock"])
            for each in workloads
            if each.is_step and each.key in newest
        ],
        "work": [
            (each, tables.work_row(each.key, work))
            for each in workloads
            if each.key in newest and (work := newest[each.key].work)
        ],
    }


def dashboard(runs: Sequence[Run], workloads: Sequence[Workload]) -> str:
    labels = {(workload.family, workload.dtype_name) for workload in workloads}
    labels |= {(each.family, each.dtype) for run in runs for each in run.measurements}
    return _TEMPLATES.get_template("dashboard.html").render(
        views=views(runs),
        workloads=workloads,
        host_costs=_host_costs(runs),
        **_static(workloads),
        families=sorted({family for family, _ in labels}),
        dtypes=sorted({dtype for _, dtype in labels}),
    )


def performance(runs: Sequence[Run], workloads: Sequence[Workload]) -> str:
    """Targets are judged on the first view."""
    found = views(runs)
    measured = found[0].with_fallback(_host_costs(runs))
    samples = {workload.goal: workload.key for workload in reversed(workloads) if workload.goal}
    return _TEMPLATES.get_template("performance.md").render(
        views=found,
        targets=list(tables.target_rows(tables.judge(workloads, measured))),
        samples=set(samples.values()),
        **_static(workloads),
    )
