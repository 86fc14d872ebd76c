"""The tables that the terminal, the dashboard and the docs share, as rows of text."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perf.report import units
from perf.results import Latest, Measurement, Run, Timing
from perf.static.budgets import Rivals
from perf.static.figures import Counts, Figures, RivalFigures, Work
from perf.targets import Goal, Target, Verdict
from perf.workload import Workload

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
        "tkernels": units.seconds(ours.median()) if ours.status == "ok" else ours.status,
        "Spread": units.percent(ours.spread()),
        "Rate": units.rate(measurement.rate(ours)),
        "Of ceiling": units.percent(run.share(measurement, ours)),
        "Best rival": rival.name if rival else "none ran",
        "Its time": units.seconds(rival.median() if rival else None),
        "Speed-up": units.times(measurement.speedup(rival)) + on_wall,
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
        "Atomics": f"{work.atomics_issued:,}",
        "Sectors read": f"{work.sectors_read:,}",
        "Sectors written": f"{work.sectors_written:,}",
        "Floor": f"{work.floor:,}",
        "Over the floor": units.times(moved / work.floor),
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
