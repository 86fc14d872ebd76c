"""The tables that the terminal, the dashboard and the docs share, as rows of text."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..results import COMPILED, HOST, OURS, TRAINING, Latest, Measurement, Run, Timing
from ..static.budgets import Rivals
from ..static.figures import Counts, Figures, RivalFigures, Work
from ..targets import Goal, Target, Verdict
from ..workload import Workload
from . import units

Row = dict[str, str]


def timing_row(run: Run, measurement: Measurement, timing: Timing) -> Row:
    on_gpu = {
        "Device": units.seconds(timing.median("device")),
        "Host": units.seconds(timing.median("host")),
    }
    status = "" if timing.status == "ok" else f"{timing.status}: "
    timer = ["no graph: device time includes the host's"] if timing.timer == "events" else []
    return {
        "Contender": timing.name,
        **(on_gpu if run.environment.gpu else {}),
        "Wall": units.seconds(timing.median("wall")),
        "Spread": units.percent(timing.spread()),
        "Rate": units.rate(measurement.rate(timing)),
        "Of ceiling": units.percent(run.share(measurement, timing)),
        "First call": units.seconds(timing.first_call),
        "Peak": units.size(timing.peak_bytes),
        "Note": status + "; ".join(filter(None, [timing.note, *timer])),
    }


def summary_row(run: Run, measurement: Measurement) -> Row:
    ours, rival = measurement.ours, measurement.best_rival
    on_wall = " (wall)" if rival and measurement.fair_clock(rival) else ""
    return {
        "Workload": measurement.key,
        "Speed-up": units.times(measurement.speedup(rival)) + on_wall,
        "tkernels": units.seconds(ours.median()) if ours.status == "ok" else ours.status,
        "Spread": units.percent(ours.spread()),
        "Rate": units.rate(measurement.rate(ours)),
        "Of ceiling": units.percent(run.share(measurement, ours)),
        "Best rival": rival.name
        if rival
        else units.ABSENT
        if measurement.family == HOST
        else "none ran",
        "Its time": units.seconds(rival.median() if rival else None),
    }


def operator_rows(measured: Latest) -> Iterator[Row]:
    groups = collections.defaultdict(list)
    for _, each in measured.values():
        if each.family != HOST:
            operator = each.family if each.family == "elementwise" else each.name.partition("/")[0]
            groups[operator].append(each)
    for name, group in groups.items():
        speedups = [x for each in group if (x := each.speedup(each.best_rival))]
        broken = sum(each.is_broken for each in group)
        yield {
            "Operator": name,
            "Workloads": f"{len(group)}" + (f", {broken} broken" if broken else ""),
            "Least": units.times(min(speedups, default=None)),
            "Geometric mean": units.times(
                statistics.geometric_mean(speedups) if speedups else None
            ),
            "Most": units.times(max(speedups, default=None)),
        }


def training_rows(measured: Latest) -> Iterator[Row]:
    """In wall time, which is what a user waits for."""
    for _, each in measured.values():
        if each.family == TRAINING:
            ours, stock, compiled = each.ours, each.timing("stock"), each.timing(COMPILED)
            yield {
                "Model": each.name.partition("/")[2],
                "Precision": each.dtype,
                "Stock": units.seconds(stock.median("wall")),
                "Compiled": units.seconds(compiled.median("wall")),
                "Accelerated": ours.status
                if each.is_broken
                else units.seconds(ours.median("wall")),
                "Over stock": units.times(each.speedup(stock, "wall")),
                "Stock memory": units.size(stock.peak_bytes),
                "Accelerated memory": units.size(ours.peak_bytes),
            }


def host_row(measurement: Measurement) -> Row:
    yardstick = measurement.rivals[0] if measurement.rivals else None
    speedup, ours = measurement.speedup(yardstick), measurement.ours
    return {
        "Call": measurement.name,
        "tkernels": units.seconds(ours.median()) if ours.status == "ok" else ours.status,
        "Yardstick": yardstick.name if yardstick else units.ABSENT,
        "Times its cost": units.times(speedup and 1 / speedup),
    }


def script_seconds(measurement: Measurement) -> tuple[float, float] | None:
    """What a script spends on calls like this one, and would spend with the best rival."""
    ours, theirs = measurement.ours.median("wall"), [x.median("wall") for x in measurement.rivals]
    if not (measurement.calls and ours and any(theirs)):
        return None
    return measurement.calls * ours, measurement.calls * min(filter(None, theirs))


def script_rows(measurements: Iterable[Measurement]) -> Iterator[Row]:
    """By operator, and then all together. Calls that no rival ran are counted apart."""
    groups = collections.defaultdict(list)
    for each in (each for each in measurements if each.calls):
        groups[each.name.partition("/")[0]].append(each)
    for name, group in (
        [*groups.items(), ("all", [*itertools.chain(*groups.values())])] if groups else ()
    ):
        totals = [seconds for each in group if (seconds := script_seconds(each))]
        ours, theirs = map(sum, zip(*totals, strict=True)) if totals else (None, None)
        yield {
            "Operator": name,
            "Calls": f"{sum(each.calls for each in group if script_seconds(each)):,}",
            "tkernels": units.seconds(ours),
            "Best rivals": units.seconds(theirs),
            "Speed-up": units.times(ours and theirs and theirs / ours),
            "Calls not compared": f"{sum(x.calls for x in group if not script_seconds(x)):,}",
        }


def static_row(key: str, figures: Figures, rivals: Rivals) -> Row:
    values = figures.values()
    widths = (values[f"{access}_bits"] or None for access in ("load", "store", "reduce"))
    theirs = (
        f"{name}: {each.operators}, {each.syncs}, {units.size(each.scratch_bytes)}"
        for name, each in rivals.workloads.get(key, {}).items()
    )
    atomics = f"{figures.atomics}, hot {figures.hot_atomics}" if figures.atomics else None
    return {
        "Workload": key,
        "Launches": str(figures.counts.launches),
        "Syncs": str(figures.counts.syncs),
        "Scratch": units.size(figures.counts.scratch_bytes),
        "Traffic": units.times(figures.counts.traffic),
        "Registers": str(values["registers"]),
        "Spills": units.size(values["spilled_bytes"]),
        "Load/store/atomic bits": "/".join(map(units.plain, widths)),
        "Instructions": units.plain(figures.instructions),
        "Pressure": units.percent(figures.pressure),
        "Atomics": units.plain(atomics),
        "Atomics reach": units.size(figures.atomic_bytes or None),
        "Bound by (model)": figures.bound,
        "Rivals: operators, syncs, scratch": "; ".join(theirs),
    }


def step_row(name: str, ours: Counts, stock: RivalFigures) -> Row:
    return {
        "Step": name,
        "Stock operators": f"{stock.operators:,}",
        "Our launches": f"{ours.launches:,}",
        "Stock syncs": f"{stock.syncs:,}",
        "Our syncs": str(ours.syncs),
    }


def work_row(key: str, work: Work) -> Row:
    moved = work.sectors_read + work.sectors_written
    return {
        "Workload": key,
        "Counted on": work.shapes,
        "Issued": f"{work.issued:,}",
        "Path": f"{work.path:,}",
        "Chain": units.count(work.chain),
        "Atomics": f"{work.atomics_issued:,}",
        "Sectors read": f"{work.sectors_read:,}",
        "Sectors written": f"{work.sectors_written:,}",
        "Floor": f"{work.floor:,}",
        "Over the floor": units.times(moved / work.floor),
    }


def compared_work_rows(
    ours: Mapping[str, Figures], theirs: Mapping[str, Mapping[str, Work]]
) -> Iterator[Row]:
    """For each workload that has a counted rival, a row for each contender."""
    for key, figures in ours.items():
        if figures.work and key in theirs:
            for name, work in {OURS: figures.work, **theirs[key]}.items():
                yield {
                    "Workload": key.partition(":")[0] if name == OURS else "",
                    "Kernels": name,
                    "Issued": units.count(work.issued),
                    "Path": units.count(work.path),
                    "Chain": units.count(work.chain),
                    "Sectors": units.count(work.sectors_read + work.sectors_written),
                }


class Judged(NamedTuple):
    workload: Workload
    goal: Goal
    target: Target
    verdict: Verdict


def judge(workloads: Iterable[Workload], measured: Latest) -> Iterator[Judged]:
    for workload in workloads:
        if goal := workload.goal:
            for target in goal.targets:
                yield Judged(workload, goal, target, goal.judge(target, measured.get(workload.key)))


def target_rows(judged: Iterable[Judged]) -> Iterator[Row]:
    """A row for each target, which is met only if all its workloads meet it."""
    groups: dict[tuple[Goal, Target], list[Verdict]] = {}
    for each in judged:
        groups.setdefault((each.goal, each.target), []).append(each.verdict)
    for (goal, target), verdicts in groups.items():
        outcomes = [verdict.outcome for verdict in verdicts]
        outcome = next(each for each in ("missed", "not measured", "met") if each in outcomes)
        evidence = verdicts[0].evidence
        if len(verdicts) > 1:
            counts = (f"{outcomes.count(each)} {each}" for each in sorted(set(outcomes)))
            evidence = ", ".join(counts) if len(set(outcomes)) > 1 else f"all {len(verdicts)}"
        yield {
            "Workloads": goal.subject,
            "Target": str(target),
            "Verdict": outcome,
            "Measured": evidence,
        }
