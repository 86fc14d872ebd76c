"""Draws one image's boxes and the anchors matched to them."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from torch import Tensor

from tkernels.cli.demo.scenes import Scenes
from tkernels.cli.demo.targets import THRESHOLD, Targets
from tkernels.inputs.anchors import SSD_SIDE

_BOX = {"linewidth": 2.5}
_BEST = {"linewidth": 1.5, "linestyle": "--"}
_OTHER = {"linewidth": 0.6, "alpha": 0.35}


def draw(path: Path, scenes: Scenes, anchors: Tensor, targets: Targets) -> None:
    """Shows the first of the images whose number of boxes is nearest to five."""
    counts = [len(image.boxes) for image in scenes.images]
    number = min(range(len(counts)), key=lambda each: (counts[each] == 0, abs(counts[each] - 5)))
    image, matched = scenes.images[number], targets.boxes[number]
    best = targets.best_anchors.split(counts)[number].tolist()
    figure = Figure(figsize=(7, 7.4), layout="constrained")
    axes = figure.add_subplot(xlim=(0, SSD_SIDE), ylim=(SSD_SIDE, 0), aspect="equal")

    def outline(box: Tensor, colour: str, style: dict) -> None:
        x1, y1, x2, y2 = box.tolist()
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor=colour, **style))

    for index, (box, place) in enumerate(zip(image.boxes, image.classes.tolist(), strict=True)):
        colour = f"C{index % 10}"
        for anchor in (matched == index).nonzero().flatten().tolist():
            outline(anchors[anchor], colour, _BEST if anchor == best[index] else _OTHER)
        outline(box, colour, _BOX)
        x, y = box[:2].clamp(0, SSD_SIDE).tolist()
        label = {"color": "white", "va": "top", "bbox": {"color": colour, "pad": 1}}
        axes.text(x, y, scenes.class_names[place], label, parse_math=False, in_layout=False)
    title = f"Image {image.name}: {len(image.boxes)} boxes, {(matched >= 0).sum()} positive anchors"
    axes.set_title(title, parse_math=False)
    styles: dict[str, dict] = {
        "true box": _BOX,
        "its own anchor": _BEST,
        f"IoU of {THRESHOLD} or more": _OTHER,
    }
    handles = [Line2D([], [], color="black", label=name, **style) for name, style in styles.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)
