"""The sizes and dtypes to sweep, for each search space.

Neighbouring sizes are at most eight times apart, so that those between are in reach of an entry.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tkernels.ops.matching.configs import HUNGARIAN_BLOCKS
from tkernels.ops.scatter.configs import GATHER_TILE, TILES
from tkernels.tuning.space import Sizes

from . import recipes


@dataclass(frozen=True)
class Grid:
    recipe: Callable[..., object]  # takes `Inputs`, and the sizes by name
    axes: Mapping[str, Sequence[int]]
    tiny: tuple[int, ...]  # one point, for the interpreter
    dtypes: Sequence[str] = ("float32",)
    largest: int = 2**27  # the product of the sizes
    complete: Sequence[str] = ()  # axes with no sizes between those listed

    def swept(self, tiny: bool) -> list[Sizes]:
        return self._points([[n] for n in self.tiny] if tiny else list(self.axes.values()))

    def between(self, tiny: bool) -> list[Sizes]:
        """Halfway between neighbours on every axis, which is as far from an entry as can be."""
        if tiny:
            return self._points([[2 * self.tiny[0]], *([n] for n in self.tiny[1:])])
        return self._points(
            [axis if name in self.complete else _halfway(axis) for name, axis in self.axes.items()]
        )

    def _points(self, axes: Sequence[Sequence[int]]) -> list[Sizes]:
        points = (at for at in itertools.product(*axes) if math.prod(at) <= self.largest)
        return [dict(zip(self.axes, point, strict=True)) for point in points]


def _halfway(axis: Sequence[int]) -> list[int]:
    return [round(math.sqrt(a * b)) for a, b in itertools.pairwise(axis)]


_FLOATS = ("float32", "float16", "bfloat16")
_ELEMENTS = (6_144, 49_152, 393_216, 3_145_728, 25_165_824, 100_663_296)
_MATRICES = {"rows": (384, 2_304, 13_824, 82_944), "cols": (16, 64, 384, 2_304, 13_824)}
_BOXES = {"rows": (8, 40, 300, 2_000), "cols": (100, 400, 2_000, 8_732, 40_000, 201_600)}
_DETECTIONS = {"images": (1, 6, 32), "boxes": (100, 400, 2_000, 8_732, 30_000)}
_EDGES = {"rows": (6_000, 40_000, 250_000, 1_600_000), "cols": (1, 4, 16, 64, 256)}

GRIDS = {
    "iou_rows": Grid(recipes.iou_rows, _BOXES, (2, 70), _FLOATS[:2]),
    "iou_pairs": Grid(recipes.iou_pairs, {"pairs": _ELEMENTS[:-1]}, (200,)),
    "iou_pairs_backward": Grid(recipes.iou_pairs_backward, {"pairs": _ELEMENTS[:-2]}, (60,)),
    "box_bidding": Grid(recipes.box_bidding, _BOXES, (2, 20), largest=2**29),
    "box_assign": Grid(recipes.box_assign, _BOXES, (1, 12), largest=2**29),
    "task_aligned": Grid(
        recipes.task_aligned, {"boxes": (40, 320, 2_560), "points": (2_100, 8_400, 33_600)}, (1, 12)
    ),
    "nms_compare": Grid(recipes.nms, _DETECTIONS, (1, 6), largest=2**19),
    "nms_settle": Grid(recipes.nms, _DETECTIONS, (1, 6), largest=2**19),
    "bidding": Grid(recipes.bidding, _BOXES, (2, 20)),
    "assign": Grid(recipes.assign, {**_BOXES, "cols": (20, *_BOXES["cols"])}, (2, 12)),
    "augment": Grid(
        recipes.augment,
        {"problems": (2, 12, 96, 768), "side": HUNGARIAN_BLOCKS},
        (1, 32),
        largest=2**19,
        complete=["side"],
    ),
    **{
        space.name: Grid(
            partial(recipes.scatter_tile, kind, crowded),
            _EDGES,
            (64 if crowded == "hot" else 16, 1),
            ("float32", "bfloat16"),
        )
        for (kind, crowded), space in TILES.items()
    },
    GATHER_TILE.name: Grid(recipes.scatter_backward, _EDGES, (16, 1), ("float32", "bfloat16")),
    "scatter_owner": Grid(recipes.scatter_owner, _EDGES, (2, 1), ("float32", "bfloat16")),
    "gather_owner": Grid(
        recipes.gather_owner,
        {**_EDGES, "cols": (1, 4, 16, 32, 64, 128, 256)},
        (2, 1),
        ("float32", "bfloat16"),
    ),
    "elementwise_flat": Grid(recipes.flat, {"elements": _ELEMENTS}, (1_024,), _FLOATS),
    "elementwise_gathered": Grid(recipes.gathered, {"elements": _ELEMENTS}, (600,), _FLOATS),
    "elementwise_rows": Grid(recipes.by_rows, _MATRICES, (2, 32), _FLOATS),
    "elementwise_transposed": Grid(recipes.transposed, _MATRICES, (16, 16), _FLOATS[::2]),
}
