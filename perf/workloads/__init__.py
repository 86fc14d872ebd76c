"""Every workload, declared once for timing, static budgets and reports alike."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from .. import PerfError
from ..workload import Workload
from . import (
    attention,
    boxes,
    detection,
    detr,
    elementwise,
    graph_layers,
    graphs,
    host,
    matching,
    rotated,
    scatter,
    training,
    yolo,
)

_FAMILIES = (
    training,
    boxes,
    rotated,
    matching,
    detection,
    detr,
    yolo,
    scatter,
    graphs,
    attention,
    graph_layers,
    elementwise,
    host,
)
_HINT = "`perf run --list` shows them"
_SIZE_UNITS = {
    "elementwise": "elements",
    "box_iou": "boxes",
    "box_iou_loss": "pairs of boxes",
    "nms": "boxes",
    "assign_boxes": "images",
    "assign_boxes/retinanet-boxes": "boxes",
    "argmax_match": "rows",
    "bipartite_match": "rows",
    "linear_assignment": "rows",
    "linear_assignment/detr-batch": "problems",
    "scatter": "rows",
    "gather_scatter": "edges",
}


def size_unit(family: str, name: str) -> str | None:
    """What a workload's size counts: as listed for its name, its operator or its family."""
    labels = name, name.partition("/")[0], family
    return next((_SIZE_UNITS[label] for label in labels if label in _SIZE_UNITS), None)


def declared() -> list[Workload]:
    return [workload for family in _FAMILIES for workload in family.workloads()]


def select(
    pool: list[Workload],
    families: Sequence[str] = (),
    patterns: Sequence[str] = (),
    dtypes: Sequence[str] = (),
) -> list[Workload]:
    """A pattern, with shell wildcards, matches an operator, a name or a whole key."""

    def labels(workload: Workload) -> tuple[tuple[str, ...], ...]:
        names = workload.operator, workload.name, workload.key
        return (workload.family,), names, (workload.dtype_name,)

    def matches(pattern: str, workload: Workload, kind: int) -> bool:
        return any(fnmatchcase(label, pattern) for label in labels(workload)[kind])

    chosen = pool
    for kind, asked in enumerate((families, patterns, dtypes)):
        for pattern in asked:  # or a misspelt one beside a good one would go unnoticed
            if not any(matches(pattern, each, kind) for each in pool):
                raise PerfError(f"no workload matches {pattern}; {_HINT}")
        if asked:
            chosen = [x for x in chosen if any(matches(pattern, x, kind) for pattern in asked)]
    if not chosen:
        raise PerfError(f"no workload matches all that was asked; {_HINT}")
    return chosen
