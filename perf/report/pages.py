"""The performance page of the docs, and what the dashboard shares with it."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from .. import results
from ..results import HOST, Latest, Run
from ..static import budgets
from ..static.budgets import Rivals
from ..workload import Workload
from . import limits, tables, units
from .curves import Curve, curves

TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals.update(tables=tables, units=units)
TEMPLATES.filters.update(cell=lambda text: re.sub(r"([|<\[])", r"\\\1", " ".join(text.split())))


class View(NamedTuple):
    """All that is known of one kind of hardware."""

    hardware: str
    runs: list[Run]
    measured: Latest

    @property
    def is_gpu(self) -> bool:
        return self.runs[0].environment.gpu is not None

    @property
    def is_h100(self) -> bool:
        return self.runs[0].environment.is_h100

    @property
    def current_runs(self) -> list[Run]:
        """Those that some speed-up still comes from. The host cost has a section of its own."""
        sources = [run for run, each in self.measured.values() if each.family != HOST]
        return [run for run in self.runs if any(run is source for source in sources)]

    @property
    def curves(self) -> Iterator[Curve]:
        return curves(self.hardware, self.measured)


def views(runs: Sequence[Run]) -> list[View]:
    """H100s first, then other GPUs."""
    found = [
        View(hardware, [run for run in runs if run.environment.hardware == hardware], measured)
        for hardware, measured in results.latest(runs).items()
    ]
    return sorted(found, key=lambda view: (not view.is_gpu, not view.is_h100))


def steps(workloads: Sequence[Workload]) -> list[tables.Row]:
    newest, rivals = budgets.load_all()[0].workloads, Rivals.load().workloads
    return [
        tables.step_row(each.name, newest[each.key].counts, rivals[each.key]["stock"])
        for each in workloads
        if "stock" in rivals.get(each.key, {})
    ]


def performance(runs: Sequence[Run], workloads: Sequence[Workload]) -> str:
    """Targets are judged on the first H100. The host's figures are those of its latest run."""
    found, known = views(runs), budgets.load_all()
    h100 = next((view for view in found if view.is_h100), None)
    on_gpu = [each for each in workloads if each.family != HOST]
    of_host = [run for run in runs if any(each.family == HOST for each in run.measurements)][-1:]
    host_costs = {each.key: (run, each) for run in of_host for each in run.measurements}
    return TEMPLATES.get_template("performance.md").render(
        views=found,
        h100=h100,
        training=[*tables.training_rows(h100.measured if h100 else {})],
        targets=[*tables.target_rows(tables.judge(on_gpu, h100.measured if h100 else {}))],
        host=of_host[0].environment if of_host else None,
        host_rows=[tables.host_row(x) for _, x in host_costs.values() if x.family == HOST],
        tritons=[each.triton for each in known],
        limits=[*limits.rows(workloads, known)],
        steps=steps(workloads),
        compared=[*tables.compared_work_rows(known[0].workloads, known[0].rival_work)],
    )
