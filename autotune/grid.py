"""For each search space: a call that reaches it with any given sizes, and the sizes to sweep.

Neighbouring sizes are at most eight times apart, so that those between are in reach of an entry.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import tkernels
from autotune.inputs import Inputs
from tkernels.tuning.space import Sizes


@dataclass(frozen=True)
class Recipe:
    call: Callable[..., object]  # takes `Inputs`, and the sizes by name
    axes: Mapping[str, Sequence[int]]
    tiny: Sizes  # for the interpreter
    dtypes: Sequence[str] = ("float32", "float16", "bfloat16")
    largest: int = 2**27  # the product of the sizes

    def swept(self) -> list[Sizes]:
        return self._product(self.axes)

    def between(self) -> list[Sizes]:
        """Halfway between neighbours on every axis, which is as far from an entry as can be."""
        return self._product(
            {
                name: [math.isqrt(a * b) for a, b in itertools.pairwise(axis)]
                for name, axis in self.axes.items()
            }
        )

    def _product(self, axes: Mapping[str, Sequence[int]]) -> list[Sizes]:
        points = (at for at in itertools.product(*axes.values()) if math.prod(at) <= self.largest)
        return [dict(zip(axes, point, strict=True)) for point in points]


def _iou_rows(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.box_iou(make.boxes(rows), make.boxes(cols), out_dtype=make.dtype)


def _iou_pairs(make: Inputs, pairs: int) -> object:
    boxes = make.boxes(pairs), make.boxes(pairs)
    return tkernels.box_iou(*boxes, aligned=True, out_dtype=make.dtype)


def _flat(make: Inputs, elements: int) -> object:
    return tkernels.add(make.values(elements), make.values(elements))


def _gathered(make: Inputs, elements: int) -> object:
    """Rows that are short or of odd length."""
    cols = next((n for n in range(3, math.isqrt(elements) + 1) if elements % n == 0), 2)
    return tkernels.add(make.values(elements // cols, cols), make.values(cols))


def _rows(make: Inputs, rows: int, cols: int) -> object:
    """Rows of an odd length are tiled only if there are gaps between them."""
    padded = make.values(rows, cols + -cols % 16)
    return tkernels.add(padded[:, :cols], make.values(cols))


def _transposed(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.add(make.values(rows, cols), make.values(cols, rows).T)


def _bidding(make: Inputs, rows: int, cols: int) -> object:
    """`rows` counts those of all problems, each of which has no more rows than columns."""
    each = next(n for n in range(min(rows, cols), 0, -1) if rows % n == 0)
    return tkernels.bipartite_match(make.values(rows // each, each, cols))


def _assign(make: Inputs, rows: int, cols: int) -> object:
    return tkernels.argmax_match(make.values(_images(rows * cols), rows, cols), 0.5, 0.4)


def _images(work_each: int) -> int:
    """A training batch, unless one image is a lot of work already."""
    return 8 if work_each <= 2**24 else 1


def _scatter(make: Inputs, rows: int, cols: int, reduce: str = "add") -> object:
    slots = max(rows // 10, 1)
    indices = make.indices(rows, slots).unsqueeze(1)
    data, updates = make.values(slots, cols), make.values(rows, cols)
    return tkernels.scatter_nd_(data, indices, updates, reduce, deterministic=False)


def _scatter_owner(make: Inputs, rows: int, cols: int) -> object:
    return _scatter(make, rows, cols, "mul")


_ELEMENTS = (6_144, 49_152, 393_216, 3_145_728, 25_165_824, 100_663_296)
_SIDES = (48, 384, 3_072, 24_576)
_TRUTHS = (8, 40, 300, 2_000)
_ANCHORS = (100, 400, 2_000, 8_732, 40_000, 201_600)
_EDGES = {"rows": (4_000, 30_000, 200_000, 1_600_000), "cols": (1, 8, 64, 256)}
_FLOAT32 = ("float32",)

RECIPES = {
    "iou_rows": Recipe(
        _iou_rows,
        {"rows": _TRUTHS, "cols": _ANCHORS},
        {"rows": 2, "cols": 70},
        ("float32", "float16"),
    ),
    "iou_pairs": Recipe(_iou_pairs, {"pairs": _ELEMENTS[:-1]}, {"pairs": 200}, _FLOAT32),
    "elementwise_flat": Recipe(_flat, {"elements": _ELEMENTS}, {"elements": 1024}),
    "elementwise_gathered": Recipe(_gathered, {"elements": _ELEMENTS}, {"elements": 600}),
    "elementwise_rows": Recipe(
        _rows, {"rows": (*_SIDES[1:], 196_608), "cols": _SIDES[:-1]}, {"rows": 2, "cols": 32}
    ),
    "elementwise_transposed": Recipe(
        _transposed, {"rows": _SIDES[1:], "cols": _SIDES[:-1]}, {"rows": 16, "cols": 16}
    ),
    "bidding": Recipe(
        _bidding, {"rows": _TRUTHS, "cols": _ANCHORS}, {"rows": 2, "cols": 20}, _FLOAT32
    ),
    "assign": Recipe(
        _assign, {"rows": _TRUTHS, "cols": _ANCHORS}, {"rows": 2, "cols": 12}, _FLOAT32
    ),
    "scatter_tile": Recipe(_scatter, _EDGES, {"rows": 16, "cols": 1}, ("float32", "bfloat16")),
    "scatter_owner": Recipe(_scatter_owner, _EDGES, {"rows": 2, "cols": 1}, _FLOAT32),
}
