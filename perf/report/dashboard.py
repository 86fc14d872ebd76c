"""The dashboard's data. Every verdict and figure is made here, and the page only arranges them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import comparison
from ..results import HOST, Measurement, Run
from ..static import budgets
from ..static.budgets import Rivals
from ..targets import LEVEL
from ..workload import Workload
from . import limits, tables, units
from .curves import Curve
from .pages import TEMPLATES, View, views
from .tables import Row

Item = dict[str, Any]


def _item(workload: Workload | Measurement, cells: Row, **rest: Any) -> Item:
    """A row of a table, with what the filters go by."""
    dtype = workload.dtype_name if isinstance(workload, Workload) else workload.dtype
    labels = {"key": workload.key, "family": workload.family, "dtype": dtype}
    return {**labels, "cells": [*cells.items()], **rest}


def _label(run: Run) -> str:
    return f"{run.environment.commit}, {run.environment.date[:16].replace('T', ' ')}"


def _change(view: View, then: Run, old: Measurement) -> Item:
    """From an earlier measurement to the latest. Wall time counts only on the same host."""
    now, new = view.measured[old.key]
    limits = comparison.usual_threshold(now), comparison.alpha_for(len(view.measured), now)
    changes = [
        each
        for each in comparison.between(old, new, new.key, *limits)
        if each.clock != "wall" or then.environment.cpu == now.environment.cpu
    ] or [comparison.Change(new.key, "not compared")]
    change = next((each for each in changes if each.is_regression), changes[0])
    verdict: str = "fixed" if old.is_broken and not new.is_broken else change.outcome
    is_wall = view.is_gpu and change.clock == "wall"
    return {
        "verdict": verdict,
        "ratio": change.ratio,
        "cells": [
            ("Workload", new.key),
            ("Verdict", verdict),
            ("New time over old", units.times(change.ratio) + " (wall)" * is_wall),
            ("Before", _time(old, change.clock)),
            ("Now", _time(new, change.clock)),
            ("Since", _label(then)),
        ],
    }


def _time(measurement: Measurement, clock: Any = None) -> str:
    ours = measurement.ours
    return units.seconds(ours.median(clock)) if ours.status == "ok" else ours.status


def _history(view: View, latest: Measurement, earlier: list[tuple[int, Measurement]]) -> list[Item]:
    """A run that was wrong, failed or had other inputs has no time to draw."""
    points = []
    for number, each in earlier:
        run, is_alike = view.runs[number], each.shapes == latest.shapes or latest.is_broken
        note = each.ours.note if each.is_broken else "" if is_alike else f"inputs {each.shapes}"
        speedup = units.times(each.speedup(each.best_rival))
        cells = {"Run": _label(run), "tkernels": _time(each), "Speed-up": speedup, "Note": note}
        points.append(
            {
                "run": number,
                "commit": run.environment.commit,
                "seconds": each.ours.median() if is_alike else None,
                "isBroken": each.is_broken,
                "cells": [*cells.items()],
                "change": None if each is latest else _change(view, run, each),
            }
        )
    return points


def _standing(measurement: Measurement, speedup: float | None) -> str:
    if measurement.is_broken:
        return "broken"
    if speedup is None:
        return "no rival"
    return "behind" if speedup < LEVEL else "ahead" if speedup > 1 / LEVEL else "level"


def _latest_script(view: View) -> Run | None:
    """Calls are added up for one recording only."""
    return next((x for x in view.runs[::-1] if any(each.calls for each in x.measurements)), None)


def _script(view: View) -> Item | None:
    if (run := _latest_script(view)) is None:
        return None
    rows = [{"cells": [*row.items()]} for row in tables.script_rows(run.measurements)]
    return {"label": _label(run), "rows": rows}


def _workloads(view: View) -> Iterator[Item]:
    by_key: dict[str, list[tuple[int, Measurement]]] = {}
    for number, run in enumerate(view.runs):
        for each in run.measurements:
            by_key.setdefault(each.key, []).append((number, each))
    script = _latest_script(view)
    for run, each in view.measured.values():
        speedup = each.speedup(each.best_rival)
        yield _item(
            each,
            tables.host_row(each) if each.family == HOST else tables.summary_row(run, each),
            operator=each.name.partition("/")[0],
            speedup=speedup,
            standing=_standing(each, speedup),
            note=each.ours.note if each.is_broken else "",
            about=f"Inputs {each.shapes or 'unknown'}. Timed at {_label(run)}.",
            script=tables.script_seconds(each) if run is script else None,
            contenders=[[*tables.timing_row(run, each, x).items()] for x in each.timings],
            history=_history(view, each, by_key[each.key]),
        )


def _curve(curve: Curve) -> Item:
    run, largest = curve.points[-1]
    names = dict.fromkeys(x.name for _, each in curve.points for x in each.timings if each.rate(x))
    return _item(
        largest,
        {},
        key=f"{largest.name}:{largest.dtype}",
        sizes=[each.size for _, each in curve.points],
        series=[(name, [x.rate(x.timing(name)) for _, x in curve.points]) for name in names],
        ceiling=(largest.ceiling, run.ceilings.get(largest.ceiling or "")),
    )


def _targets(view: View, workloads: Sequence[Workload]) -> Iterator[Item]:
    """Only by what was timed on this hardware. A CPU has none."""
    for each in tables.judge(workloads, view.measured) if view.is_gpu else ():
        outcome, evidence = each.verdict
        cells = {
            "Workload": each.workload.key,
            "Target": str(each.target),
            "Verdict": outcome,
            "Measured": evidence,
            "Goal": each.goal.subject.replace("`", ""),
        }
        yield _item(each.workload, cells, verdict=outcome)


def _run(run: Run) -> Item:
    at, broken = run.environment, sum(each.is_broken for each in run.measurements)
    versions = [*at.versions.items(), *([("driver", at.driver)] if at.driver else ())]
    cells = {
        "Run": _label(run),
        "Timed": str(len(run.measurements) - broken),
        "Broken": str(broken),
        "Not reached": str(len(run.left_out)),
        "Copy rate": units.rate(run.ceilings.get("copy")),
        "Fill rate": units.rate(run.ceilings.get("fill")),
        "Command": at.command,
        "Versions": ", ".join(map(" ".join, versions)),
    }
    return {"label": _label(run), "cells": [*cells.items()]}


def _static(workloads: Sequence[Workload]) -> Item:
    known, rivals = budgets.load_all(), Rivals.load()
    counted = [(x, known[0].workloads[x.key]) for x in workloads if x.key in known[0].workloads]
    return {
        "tritons": [each.triton for each in known],
        "figures": [_item(x, tables.static_row(x.key, found, rivals)) for x, found in counted],
        "work": [
            _item(x, tables.work_row(x.key, found.work)) for x, found in counted if found.work
        ],
        "limits": [
            _item(x, row, verdict=row["Verdict"])
            for x, _ in counted
            for row in limits.of_one(x, known)
        ],
    }


def _asset(name: str) -> str:
    return Path(__file__).with_name("templates").joinpath(name).read_text(encoding="utf-8")


def page(runs: Sequence[Run], workloads: Sequence[Workload]) -> str:
    hardware = [
        {
            "name": view.hardware,
            "isGpu": view.is_gpu,
            "isH100": view.is_h100,
            "runs": [*map(_run, view.runs)],
            "workloads": [*_workloads(view)],
            "script": _script(view),
            "curves": [*map(_curve, view.curves)],
            "targets": [*_targets(view, workloads)],
        }
        for view in views(runs)
    ]
    data = {"hardware": hardware, "static": _static(workloads)}
    return TEMPLATES.get_template("dashboard.html").render(data=data, asset=_asset)
