"""The tables that the terminal, the dashboard and the docs share, as rows of text."""

import collections
import itertools
import statistics
from collections.abc import Iterable, Iterator, Mapping

from ..results import (
    COMPILED,
    HOST,
    NOISY,
    OURS,
    TRAINING,
    Clock,
    Latest,
    Measurement,
    Run,
    Timing,
    disagree,
)
from ..static.budgets import Rivals
from ..static.figures import Counts, Figures, RivalFigures, Work
from . import units

Row = dict[str, str]


def our_time(measurement: Measurement, clock: Clock | None = None) -> str:
    """The median, marked if it is noisy. If there is none, the status says why."""
    ours = measurement.ours
    if ours.status != "ok":
        return ours.status
    return units.seconds(ours.median(clock)).marked("noisy", measurement.is_time_noisy(clock))


def speedup_over(measurement: Measurement, rival: Timing | None, clock: Clock | None = None) -> str:
    if measurement.is_speedup_noisy(rival, clock):
        return NOISY
    has_other_clock = rival is not None and measurement.fair_clock(rival, clock) != clock
    return units.times(measurement.speedup(rival, clock)).marked("wall", has_other_clock)


def _median(rival: Timing, clock: Clock | None = None) -> str:
    return units.seconds(rival.median(clock)).marked("noisy", rival.is_noisy(clock))


def timing_row(run: Run, measurement: Measurement, timing: Timing) -> Row:
    on_gpu = {"Device": _median(timing, "device"), "Host": _median(timing, "host")}
    status = "" if timing.status == "ok" else f"{timing.status}: "
    timer = ["no graph: device time includes the host's"] if timing.timer == "events" else []
    return {
        "Contender": timing.name,
        **(on_gpu if run.environment.gpu else {}),
        "Wall": _median(timing, "wall"),
        "Spread": units.percent(timing.spread()),
        "Rate": units.rate(measurement.rate(timing)).marked("noisy", timing.is_noisy()),
        "Of ceiling": units.percent(run.share(measurement, timing)).marked(
            "noisy", timing.is_noisy()
        ),
        "First call": units.seconds(timing.first_call),
        "Peak": units.size(timing.peak_bytes),
        "Note": status + "; ".join(filter(None, [timing.note, *timer])),
    }


def summary_row(run: Run, measurement: Measurement) -> Row:
    """Both times are on the clock of the speed-up between them."""
    ours, rival = measurement.ours, measurement.best_rival
    clock = measurement.fair_clock(rival) if rival and ours.samples() else None
    is_noisy = measurement.is_time_noisy()
    return {
        "Workload": measurement.key,
        "Speed-up": speedup_over(measurement, rival),
        "tkernels": our_time(measurement, clock),
        "Spread": units.percent(ours.spread(clock)),
        "Rate": units.rate(measurement.rate(ours)).marked("noisy", is_noisy),
        "Of ceiling": units.percent(run.share(measurement, ours)).marked("noisy", is_noisy),
        "Best rival": rival.name if rival else "none ran",
        "Its time": _median(rival, clock) if rival else units.ABSENT,
    }


def operator_rows(measured: Latest) -> Iterator[Row]:
    groups = collections.defaultdict(list)
    for _, each in measured.values():
        if each.family != HOST:
            groups[each.family if each.family == "elementwise" else each.operator].append(each)
    for name, group in groups.items():
        speedups = [x for each in group if (x := each.speedup(each.best_rival))]
        left_out = {
            "broken": sum(each.is_broken for each in group),
            NOISY: sum(each.is_speedup_noisy(each.best_rival) for each in group),
        }
        reasons = (f"{count} {reason}" for reason, count in left_out.items() if count)
        yield {
            "Operator": name,
            "Workloads": ", ".join([str(len(group)), *reasons]),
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
            stock = each.timing("stock")
            yield {
                "Model": each.name.partition("/")[2],
                "Precision": each.dtype,
                "Stock": _median(stock, "wall"),
                "Compiled": _median(each.timing(COMPILED), "wall"),
                "Accelerated": our_time(each, "wall"),
                "Over stock": speedup_over(each, stock, "wall"),
                "Stock memory": units.size(stock.peak_bytes),
                "Accelerated memory": units.size(each.ours.peak_bytes),
            }


def host_time(measurement: Measurement, same_run: Iterable[Measurement]) -> str:
    """A call's time, unless the machine ran at another pace than for the run's other calls.

    A machine can stay slow for all the rounds of one call, and the spread does not show that. The
    yardstick does, since it is the same work beside every call.
    """
    others = (each.rivals[0].median() for each in same_run if each.family == HOST and each.rivals)
    usual = statistics.median_low([*filter(None, others)] or [0])
    is_off_pace = any(disagree(each.median(), usual) for each in measurement.rivals[:1])
    is_noisy = measurement.ours.samples() and (is_off_pace or measurement.is_time_noisy())
    return NOISY if is_noisy else our_time(measurement)


def cost_over(measurement: Measurement, yardstick: Timing | None) -> str:
    """The inverse of a speed-up: our time over the yardstick's."""
    speedup = measurement.speedup(yardstick)
    return (
        NOISY if measurement.is_speedup_noisy(yardstick) else units.times(speedup and 1 / speedup)
    )


def host_row(run: Run, measurement: Measurement) -> Row:
    yardstick = measurement.rivals[0] if measurement.rivals else None
    return {
        "Call": measurement.name,
        "tkernels": host_time(measurement, run.measurements),
        "Yardstick": yardstick.name if yardstick else units.ABSENT,
        "Times its cost": cost_over(measurement, yardstick),
    }


def script_seconds(measurement: Measurement) -> tuple[float, float] | None:
    """What a script spends on calls like this one, and would spend with the best rival.

    None if no rival ran, or if the comparison is too noisy.
    """
    timed = [(seconds, x) for x in measurement.rivals if (seconds := x.median("wall"))]
    if not (measurement.calls and timed and (ours := measurement.ours.median("wall"))):
        return None
    theirs, rival = min(timed, key=lambda pair: pair[0])
    if measurement.is_speedup_noisy(rival, "wall"):
        return None
    return measurement.calls * ours, measurement.calls * theirs


def script_rows(measurements: Iterable[Measurement]) -> Iterator[Row]:
    """By operator, and then all together. Calls with no `script_seconds` are counted apart."""
    groups = collections.defaultdict(list)
    for each in (each for each in measurements if each.calls):
        groups[each.operator].append(each)
    for name, group in (
        [*groups.items(), ("all", [*itertools.chain(*groups.values())])] if groups else ()
    ):
        totals = [seconds for each in group if (seconds := script_seconds(each))]
        ours, theirs = map(sum, zip(*totals, strict=True)) if totals else (None, None)
        yield {
            "Operator": name,
            "Calls": units.count(sum(each.calls for each in group if script_seconds(each))),
            "tkernels": units.seconds(ours),
            "Best rivals": units.seconds(theirs),
            "Speed-up": units.times(ours and theirs and theirs / ours),
            "Calls not compared": units.count(sum(x.calls for x in group if not script_seconds(x))),
        }


def static_row(key: str, figures: Figures, rivals: Rivals) -> Row:
    values = figures.values()
    widths = (values[f"{access}_bits"] or None for access in ("load", "store", "reduce"))
    theirs = (
        f"{name}: {each.operators}, {each.syncs}, {units.size(each.scratch_bytes)}"
        for name, each in rivals.workloads.get(key, {}).items()
    )
    atomics = units.Quantity(f"{figures.atomics}, hot {figures.hot_atomics}", figures.atomics)
    return {
        "Workload": key,
        "Launches": units.count(figures.counts.launches),
        "Syncs": units.count(figures.counts.syncs),
        "Scratch": units.size(figures.counts.scratch_bytes),
        "Traffic": units.times(figures.counts.traffic),
        "Registers": units.plain(values["registers"]),
        "Spills": units.size(values["spilled_bytes"]),
        "Load/store/atomic bits": "/".join(map(units.plain, widths)),
        "Instructions": units.plain(figures.instructions),
        "Pressure": units.percent(figures.pressure),
        "Atomics": atomics if figures.atomics else units.ABSENT,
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
        "Issued": units.count(work.issued),
        "Path": units.count(work.path),
        "Chain": units.count(work.chain),
        "Atomics": units.count(work.atomics_issued),
        "Sectors read": units.count(work.sectors_read),
        "Sectors written": units.count(work.sectors_written),
        "Floor": units.count(work.floor),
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
