"""Throughput against size, with the rivals and the ceiling."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from ..results import COMPILED, OURS, Latest, Measurement, Run, latest

STYLE = {
    "text.parse_math": False,  # labels come from files
    "svg.fonttype": "none",
    "svg.hashsalt": "perf",  # the same results give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_COLOURS = {OURS: "#0072b2", COMPILED: "#009e73"}
_OTHER_COLOURS = ("#d55e00", "#cc79a7", "#e69f00", "#56b4e9")


def slug(label: str) -> str:
    """Safe in a file's name."""
    return re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:100]


def rendered(figure: Figure, extension: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=extension, dpi=130, metadata={"Date": None})
    return file.getvalue()


@dataclass(frozen=True)
class Curve:
    hardware: str
    points: list[tuple[Run, Measurement]]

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
        names = dict.fromkeys(t.name for _, m in self.points for t in m.timings if m.rate(t))
        others = (name for name in names if name not in _COLOURS)
        colours = {**dict(zip(others, _OTHER_COLOURS, strict=False)), **_COLOURS}
        lines = {}
        for name in names:
            timed = [m for _, m in self.points if m.rate(m.timing(name))]
            quartiles = [np.percentile(m.timing(name).samples(), (75, 50, 25)) for m in timed]
            low, middle, high = np.array([m.bytes / 1e9 for m in timed]) / np.transpose(quartiles)
            lines[name] = axes.errorbar(
                [m.size or 0 for m in timed],
                middle,
                (middle - low, high - middle),
                marker="o",
                markersize=4,
                linewidth=2.2 if name == OURS else 1.2,
                color=colours.get(name, "grey"),
            )
        handles, labels = [*lines.values()], [*lines]
        run, largest = self.points[-1]
        if ceiling := run.ceilings.get(largest.ceiling or ""):
            handles.append(axes.axhline(ceiling / 1e9, color="black", linestyle=":"))  # type: ignore[arg-type]
            labels.append(f"{largest.ceiling} rate")
        clock = "device" if run.environment.gpu else "wall"
        axes.set(xscale="log", yscale="log", xlabel="size", ylabel=f"GB/s, {clock} time")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
            axis.set_minor_formatter(NullFormatter())
        low, high = np.log10(axes.get_ylim())
        axes.set_ylim(10 ** np.floor(low), 10 ** np.ceil(high))
        axes.set_title(f"{self.title}\n{self.hardware}", loc="left", fontsize=10)
        axes.grid(alpha=0.25)
        axes.legend(handles, labels, frameon=False, fontsize=9)
        return figure


def curves(hardware: str, measured: Latest) -> Iterator[Curve]:
    """One for each workload that was timed at two sizes or more."""
    sweeps: dict[tuple[str, str], list[tuple[Run, Measurement]]] = {}
    for run, measurement in sorted(measured.values(), key=lambda found: found[1].size or 0):
        if measurement.size and measurement.rate(measurement.ours):
            sweeps.setdefault((measurement.name, measurement.dtype), []).append((run, measurement))
    return (Curve(hardware, sweeps[name]) for name in sorted(sweeps) if len(sweeps[name]) > 1)


def all_curves(runs: Iterable[Run]) -> list[Curve]:
    return [curve for found in latest(runs).items() for curve in curves(*found)]
