"""Throughput against size, with the rivals and the ceiling."""

import collections
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from ..results import COMPILED, OURS, Latest, Measurement, Run, latest
from ..workloads import size_unit

STYLE = {
    "text.parse_math": False,  # labels come from files
    "svg.fonttype": "none",
    "svg.hashsalt": "perf",  # the same results give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLOURS = {OURS: "#0072b2", COMPILED: "#009e73"}
_OTHER_COLOURS = ("#d55e00", "#cc79a7", "#e69f00", "#8a9a00", "#7b3294", "#8c613c", "#6b7580")
_BROKEN = "wrong or failed"

Sweep = list[tuple[Run, Measurement]]
"""One workload at each of its sizes, the smallest first."""


def slug(label: str) -> str:
    """Safe in a file's name."""
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:100]


def rendered(figure: Figure, extension: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=extension, dpi=130, metadata={"Date": None})
    return file.getvalue()


def _contenders(sweep: Sweep) -> list[str]:
    return [*dict.fromkeys(x.name for _, each in sweep for x in each.timings if each.rate(x))]


@dataclass(frozen=True)
class Curve:
    """A size at which a contender has no time is a gap in its line."""

    hardware: str
    points: Sweep
    colours: Mapping[str, str]  # by contender

    @property
    def contenders(self) -> list[str]:
        return _contenders(self.points)

    @property
    def size_label(self) -> str:
        return size_unit(self.first.family, self.first.name) or "size"

    @property
    def first(self) -> Measurement:
        return self.points[0][1]

    @property
    def title(self) -> str:
        return f"{self.first.name}, {self.first.dtype}"

    @property
    def slug(self) -> str:
        return f"{slug(self.hardware)}-{slug(self.title)}"

    def save(self, folder: Path, extension: str) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"{self.slug}.{extension}"
        path.write_bytes(self.render(extension))
        return path

    def render(self, extension: str) -> bytes:
        with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
            return rendered(self.figure(), extension)

    def figure(self) -> Figure:
        """Medians, with bars between the quartiles."""
        figure = Figure(figsize=(5.6, 3.7), layout="constrained")
        axes = figure.subplots()
        sizes, lines = [each.size or 0 for _, each in self.points], {}
        for name in self.contenders:
            low, middle, high = np.transpose([_quartiles(each, name) for _, each in self.points])
            lines[name] = axes.errorbar(
                sizes,
                middle,
                (middle - low, high - middle),
                marker="o",
                markersize=4,
                linewidth=2.2 if name == OURS else 1.2,
                color=self.colours[name],
            )
        handles: list[Any] = [*lines.values()]
        labels = [*lines]
        if broken := [each.size or 0 for _, each in self.points if each.is_broken]:
            at_bottom = axes.get_xaxis_transform()
            handles += axes.plot(broken, [0.04] * len(broken), "rx", transform=at_bottom)
            labels.append(_BROKEN)
        run, largest = self.points[-1]
        if ceiling := run.ceilings.get(largest.ceiling or ""):
            handles.append(axes.axhline(ceiling / 1e9, color="black", linestyle=":"))
            labels.append(f"{largest.ceiling} rate")
        clock = "device" if run.environment.gpu else "wall"
        axes.set(xscale="log", yscale="log", xlabel=self.size_label, ylabel=f"GB/s, {clock} time")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
            axis.set_minor_formatter(NullFormatter())
        low, high = np.log10(axes.get_ylim())
        axes.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
        axes.set_title(f"{self.title}\n{self.hardware}", loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.legend(handles, labels, frameon=False, fontsize=9)
        return figure


def _quartiles(measurement: Measurement, contender: str) -> list[float]:
    """Of its rate in GB/s, in ascending order. NaN, which is not drawn, if it has no rate."""
    timing = measurement.timing(contender)
    if not measurement.rate(timing):
        return [np.nan] * 3
    return [measurement.bytes / 1e9 / x for x in np.percentile(timing.samples(), (75, 50, 25))]


def _sweeps(measured: Latest) -> Iterator[Sweep]:
    """Of each workload that was tried at two sizes or more, and has a rate at one at least."""
    sweeps = collections.defaultdict(list)
    for run, each in sorted(measured.values(), key=lambda found: found[1].size or 0):
        if each.size and (each.is_broken or each.rate(each.ours)):
            sweeps[each.name, each.dtype].append((run, each))
    return (sweeps[x] for x in sorted(sweeps) if len(sweeps[x]) > 1 and _contenders(sweeps[x]))


def _colours(charts: Sequence[Sequence[str]]) -> dict[str, str]:
    """One for each contender in all charts: the least used that none in a chart with it has."""
    colours = dict(_COLOURS)
    for name in dict.fromkeys(name for chart in charts for name in chart if name not in _COLOURS):
        taken = {colours.get(other) for chart in charts if name in chart for other in chart}
        uses = collections.Counter(colours.values())
        colours[name] = min(_OTHER_COLOURS, key=lambda colour: (colour in taken, uses[colour]))
    return colours


def all_curves(runs: Iterable[Run]) -> list[Curve]:
    found = [(name, x) for name, measured in latest(runs).items() for x in _sweeps(measured)]
    colours = _colours([_contenders(sweep) for _, sweep in found])
    return [Curve(hardware, sweep, colours) for hardware, sweep in found]
