"""The dashboard's data. Every verdict and figure is made here, and the page only arranges them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import comparison
from ..results import HOST, NOISY, OURS, Measurement, Run
from ..static import budgets
from ..static.budgets import Rivals
from ..targets import LEVEL
from ..workload import Workload
from . import limits, tables, units, verdicts
from .curves import Curve, all_curves
from .history import History, Point
from .pages import TEMPLATES, Hardware, by_hardware
from .tables import Row

Item = dict[str, Any]


def _cells(row: Row) -> list[tuple[str, str, float | None]]:
    """Each is a heading, a text, and the value that it sorts by if it is a figure."""
    return [
        (heading, text, text.value if isinstance(text, units.Quantity) else None)
        for heading, text in row.items()
    ]


def _labels(workload: Workload | Measurement) -> Item:
    """What the filters go by."""
    dtype = workload.dtype_name if isinstance(workload, Workload) else workload.dtype
    return {"key": workload.key, "family": workload.family, "dtype": dtype}


def _item(workload: Workload | Measurement, row: Row, **fields: Any) -> Item:
    return {**_labels(workload), "cells": _cells(row), **fields}


def _label(run: Run) -> str:
    return f"{run.environment.commit}, {run.environment.date[:16].replace('T', ' ')}"


def _change(history: History, baseline: int) -> Item:
    """From `history.earlier[baseline]` to the latest measurement."""
    old, new = history.earlier[baseline], history.latest
    change = history.change(old, new)
    verdict = "fixed" if history.is_fixed_since(old) else change.outcome
    is_wall = new.run.environment.gpu is not None and change.clock == "wall"
    onsets = history.onsets(baseline) if change.is_regression else []

    def time(seconds: float | None, point: Point) -> str:
        if seconds is None:
            return tables.our_time(point.measurement)
        return units.seconds(seconds).marked("wall", is_wall)

    row = {
        "Workload": new.measurement.key,
        "Verdict": verdict,
        "Began at": ", worse at ".join(x.environment.commit for x in onsets) or units.ABSENT,
        "New time over old": units.times(change.ratio).marked("wall", is_wall),
        "Before": time(change.old_seconds, old),
        "Now": time(change.new_seconds, new),
        "Compared with": _label(old.run),
    }
    return {"verdict": verdict, "ratio": change.ratio, "cells": _cells(row)}


def _history(hardware: Hardware, latest: Point, points: list[Point]) -> Iterator[Item]:
    """A run that was wrong, failed or had other inputs has no time to draw."""
    place = next(i for i, point in enumerate(points) if point.run is latest.run)
    history = History(
        points[:place], latest, comparison.alpha_for(len(hardware.measured), latest.run)
    )
    baseline = history.baseline()
    for i, (run, each) in enumerate([*history.earlier, latest, *points[place + 1 :]]):
        is_alike = each.shapes == latest.measurement.shapes or latest.measurement.is_broken
        other_inputs = "" if is_alike else f"inputs {each.shapes}"
        is_host = each.family == HOST
        time = tables.host_time(each, run.measurements) if is_host else tables.our_time(each)
        row = {
            "Run": _label(run),
            "tkernels": time,
            "Speed-up": tables.speedup_over(each, each.best_rival),
            "Note": other_inputs if each.ours.samples() else each.ours.note,
        }
        yield {
            "run": next(number for number, other in enumerate(hardware.runs) if other is run),
            "commit": run.environment.commit,
            "seconds": each.ours.median() if is_alike else None,
            "isBroken": each.is_broken,
            "isNoisy": time == NOISY or each.is_time_noisy(),
            "isBaseline": i == baseline,
            "cells": _cells(row),
            "change": _change(history, i) if i < place else None,
        }


def _standing(measurement: Measurement) -> str:
    rival = measurement.best_rival
    if measurement.ours.status != "ok":
        return "broken" if measurement.is_broken else "not run"
    if (speedup := measurement.speedup(rival)) is None:
        return NOISY if measurement.is_speedup_noisy(rival) else "no rival"
    return "behind" if speedup < LEVEL else "ahead" if speedup > 1 / LEVEL else "level"


def _latest_script(hardware: Hardware) -> Run | None:
    """The last run of a recorded script. Adding up the calls of several would mix scripts."""
    return next(
        (x for x in hardware.runs[::-1] if any(each.calls for each in x.measurements)), None
    )


def _script(hardware: Hardware) -> Item | None:
    if (run := _latest_script(hardware)) is None:
        return None
    rows = [{"cells": _cells(row)} for row in tables.script_rows(run.measurements)]
    return {"label": _label(run), "rows": rows}


def _workloads(hardware: Hardware) -> Iterator[Item]:
    points: dict[str, list[Point]] = {}
    for run in hardware.runs:
        for each in run.measurements:
            points.setdefault(each.key, []).append(Point(run, each))
    script = _latest_script(hardware)
    for run, each in hardware.measured.values():
        yield _item(
            each,
            (tables.host_row if each.family == HOST else tables.summary_row)(run, each),
            operator=each.operator,
            speedup=each.speedup(each.best_rival),
            standing=_standing(each),
            note=each.ours.note if each.is_broken else "",
            about=f"Inputs {each.shapes or 'unknown'}. Timed at {_label(run)}.",
            script=tables.script_seconds(each) if run is script else None,
            contenders=[_cells(tables.timing_row(run, each, x)) for x in each.timings],
            history=[*_history(hardware, Point(run, each), points[each.key])],
        )


def _series(curve: Curve, name: str) -> Item:
    measured = [each for _, each in curve.points]
    return {
        "name": name,
        "colour": curve.colours[name],
        "rates": [each.rate(each.timing(name)) for each in measured],
        "areNoisy": [_is_noisy(each, name) for each in measured],
    }


def _is_noisy(measurement: Measurement, name: str) -> bool:
    return measurement.is_time_noisy() if name == OURS else measurement.timing(name).is_noisy()


def _curve(curve: Curve) -> Item:
    run, largest = curve.points[-1]

    def rate(measurement: Measurement, name: str) -> str:
        if (timing := measurement.timing(name)).status != "ok":
            return timing.status
        return units.rate(measurement.rate(timing)).marked("noisy", _is_noisy(measurement, name))

    rows = (
        {curve.size_label.capitalize(): units.count(each.size)}
        | {name: rate(each, name) for name in curve.contenders}
        for _, each in curve.points
    )
    return {
        **_labels(largest),
        "key": f"{largest.name}:{largest.dtype}",
        "sizeLabel": curve.size_label,
        "sizes": [each.size for _, each in curve.points],
        "areBroken": [each.is_broken for _, each in curve.points],
        "series": [_series(curve, name) for name in curve.contenders],
        "ceiling": (largest.ceiling, run.ceilings.get(largest.ceiling or "")),
        "rows": [{"cells": _cells(row)} for row in rows],
    }


def _target(whole: verdicts.WholeTarget) -> Item:
    """A whole target. Its parts are its workloads, by which it is filtered."""
    parts = [
        _item(
            workload,
            {
                "Workload": workload.key,
                "Target": str(whole.target),
                "Verdict": outcome,
                "Measured": evidence,
            },
            verdict=outcome,
        )
        for workload, (outcome, evidence) in whole.parts
    ]
    return {
        "family": parts[0]["family"],
        "verdict": whole.outcome,
        "cells": _cells(whole.row() | {"Workloads": whole.goal.subject.replace("`", "")}),
        "parts": parts,
    }


def _run(run: Run) -> Item:
    at, broken = run.environment, sum(each.is_broken for each in run.measurements)
    versions = [*at.versions.items(), *([("driver", at.driver)] if at.driver else ())]
    cells = {
        "Run": _label(run),
        "Timed": units.count(sum(each.ours.status == "ok" for each in run.measurements)),
        "Broken": units.count(broken),
        "Not reached": units.count(len(run.left_out)),
        "Copy rate": units.rate(run.ceilings.get("copy")),
        "Fill rate": units.rate(run.ceilings.get("fill")),
        "Command": at.command,
        "Versions": ", ".join(map(" ".join, versions)),
    }
    return {"label": _label(run), "cells": _cells(cells)}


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
    curves = all_curves(runs)
    items = [
        {
            "name": hardware.name,
            "isGpu": hardware.is_gpu,
            "isH100": hardware.is_h100,
            "runs": [*map(_run, hardware.runs)],
            "workloads": [*_workloads(hardware)],
            "script": _script(hardware),
            "curves": [_curve(each) for each in curves if each.hardware == hardware.name],
            "targets": [*map(_target, verdicts.on_targets(workloads, hardware.measured))],
        }
        for hardware in by_hardware(runs)
    ]
    data = {"hardware": items, "static": _static(workloads)}
    return TEMPLATES.get_template("dashboard.html").render(data=data, asset=_asset)
