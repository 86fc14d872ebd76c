"""The performance page of the docs, and what the dashboard shares with it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from .. import results
from ..results import HOST, Latest, Run
from ..static import budgets
from ..static.budgets import Rivals
from ..workload import Workload
from . import limits, tables, units, verdicts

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


class Hardware(NamedTuple):
    """All that is known of one kind of hardware."""

    name: str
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
        """The runs that hold some workload's latest measurement, the host cost aside."""
        sources = [run for run, each in self.measured.values() if each.family != HOST]
        return [run for run in self.runs if any(run is source for source in sources)]


def by_hardware(runs: Sequence[Run]) -> list[Hardware]:
    """H100s first, then other GPUs, then CPUs."""
    found = [
        Hardware(name, [run for run in runs if run.environment.hardware == name], measured)
        for name, measured in results.latest(runs).items()
    ]
    return sorted(found, key=lambda hardware: (not hardware.is_gpu, not hardware.is_h100))


def step_rows(workloads: Sequence[Workload]) -> list[tables.Row]:
    newest, rivals = budgets.load_all()[0].workloads, Rivals.load().workloads
    return [
        tables.step_row(each.name, newest[each.key].counts, rivals[each.key]["stock"])
        for each in workloads
        if "stock" in rivals.get(each.key, {})
    ]


def _host_rows(run: Run, runs: Sequence[Run]) -> list[tables.Row]:
    """The calls of `run`, each checked against the earlier runs of the same code."""
    measured = results.latest(runs)[run.environment.hardware]
    return [tables.host_row(*measured[x.key]) for x in run.measurements if x.family == HOST]


def performance(runs: Sequence[Run], workloads: Sequence[Workload]) -> str:
    """Targets are judged on the first H100. The host's figures are those of its latest run."""
    found, known = by_hardware(runs), budgets.load_all()
    h100 = next((hardware for hardware in found if hardware.is_h100), None)
    on_h100 = h100.measured if h100 else {}
    host_run = next((x for x in runs[::-1] if any(m.family == HOST for m in x.measurements)), None)
    return TEMPLATES.get_template("performance.md").render(
        max_spread=results.MAX_SPREAD,
        agreement=results.AGREEMENT,
        all_hardware=found,
        h100=h100,
        training=[*tables.training_rows(on_h100)],
        targets=[each.row() for each in verdicts.on_targets(workloads, on_h100)],
        host=host_run and host_run.environment,
        host_rows=_host_rows(host_run, runs) if host_run else [],
        tritons=[each.triton for each in known],
        limits=[*limits.rows(workloads, known)],
        steps=step_rows(workloads),
        compared=[*tables.compared_work_rows(known[0].workloads, known[0].rival_work)],
    )
