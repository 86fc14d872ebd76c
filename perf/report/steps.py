"""The README's picture: what a detector's step launches and waits for, before and after."""

from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from .curves import STYLE, rendered
from .tables import Row

_PANELS = {
    "Operators or launches": ("Stock operators", "Our launches"),
    "Waits for the GPU": ("Stock syncs", "Our syncs"),
}
_BARS = ("stock", "#a9b2bd", -0.19), ("after accelerate", "#0072b2", 0.19)


def picture(steps: Sequence[Row]) -> bytes:
    """As SVG. Each pair of bars has its own scale, so the counts are written beside them."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(8.2, 3.9), layout="constrained")
        for axes, (title, columns) in zip(
            figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True
        ):
            counts = [[int(row[name].replace(",", "")) for row in steps] for name in columns]
            for name, values, (label, colour, shift) in zip(columns, counts, _BARS, strict=True):
                shares = [value / stock for value, stock in zip(values, counts[0], strict=True)]
                places = [number + shift for number in range(len(steps))]
                bars = axes.barh(places, shares, 0.38, color=colour, label=label)
                axes.bar_label(bars, [row[name] for row in steps], padding=3, fontsize=8.5)
            axes.set(xlim=(0, 1.15), xticks=[], ylim=(len(steps) - 0.5, -0.5))
            axes.set_yticks(range(len(steps)), [row["Step"].replace("/", ", ") for row in steps])
            axes.set_title(title, loc="left", fontsize=11)
            axes.spines["bottom"].set_visible(False)
        figure.legend(
            *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
        )
        return rendered(figure, "svg")
