"""A call of every operator with all of its sizes left open, and the sizes that matter to it."""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels
from tests.rules.cases import CASES, PLAINEST
from tkernels.testing.check import inputs
from tkernels.testing.check.cases import Case

LARGEST = 2**14
"""Constants beyond this count elements or bytes. `tests/ops/test_huge.py` has such sizes."""

HOST_FILES = ("checks", "configs", "dense", "launch", "problem", "segments", "strategies", "tiling")

Arguments = dict[str, Any]
values, signed, boxes, rotated, costs = (
    functools.partial(fill, torch.float32)
    for fill in (inputs.values, inputs.signed, inputs.boxes, inputs.rotated, inputs.costs)
)


class Form(NamedTuple):
    case: Case  # says whether there is a gradient, and whether results are exact
    label: str
    arguments: Callable[..., Arguments]  # by name, given the sizes
    largest: tuple[int, ...]  # of each size

    @property
    def name(self) -> str:
        return f"{self.case.operator}/{self.label}".removesuffix("/")


def _form(case_name: str, label: str, arguments: Callable[..., Arguments], *largest: int) -> Form:
    (case,) = (case for case in CASES if case.name == case_name)
    return Form(case, label, arguments, largest)


@functools.cache
def constants(operator: str) -> set[int]:
    """Each whole number that is written or named in the host code of the operator's family."""
    package = getattr(tkernels, operator).__module__.rpartition(".")[0]
    found: set[Any] = set()
    # Message passing is launched by scatter's code.
    for family in {package, re.sub("graphs.*", "scatter", package)}:
        for path in Path(inspect.getfile(sys.modules[family])).parent.glob("*.py"):
            if path.stem in HOST_FILES:
                scope = vars(__import__(f"{family}.{path.stem}", fromlist=["*"]))
                found.update(_numbers(ast.parse(path.read_text()), scope))
    return {number for number in found if type(number) is int and 0 <= number <= LARGEST}


def _numbers(tree: ast.AST, scope: dict[str, Any]) -> Iterator[Any]:
    for node in ast.walk(tree):
        match node:
            case ast.Constant(int(number)):
                yield number
            case ast.BinOp(ast.Constant(int(base)), ast.Pow(), ast.Constant(int(exponent))):
                yield base**exponent
            case ast.Name(name) if name.isupper():
                number = getattr(scope.get(name), "value", scope.get(name))  # of a `constexpr`
                yield number if type(number) is int else None


def _indices(n: int, count: int) -> Tensor:
    return inputs.slots(n, count) if count else torch.zeros(n, dtype=torch.int64)


def _boxes() -> Iterator[Form]:
    def matrix(n: int, m: int) -> Arguments:
        return {"boxes1": boxes(n), "boxes2": boxes(m)}

    def batched(b: int, n: int, m: int) -> Arguments:
        return {"boxes1": boxes(b, n), "boxes2": boxes(b, m)}

    def pairs(n: int) -> Arguments:
        return {"pred": boxes(n), "target": boxes(n)}

    def turned(n: int, m: int) -> Arguments:
        return {"boxes1": rotated(n), "boxes2": rotated(m), "fmt": "xywhr"}

    def image(n: int) -> Arguments:
        return {"boxes": boxes(n), "scores": values(n), "iou_threshold": 0.5}

    def images(b: int, n: int, max_out: int) -> Arguments:
        detections = {"boxes": boxes(b, n), "scores": values(b, n), "iou_threshold": 0.5}
        return {**detections, "labels": torch.randint(3, (b, n)), "max_out": max_out}

    def classified(b: int, n: int, classes: int) -> Arguments:
        return {"logits": signed(b, n, classes), "labels": torch.randint(-2, classes, (b, n))}

    yield _form("box_iou", "", matrix, 2048, LARGEST)
    yield _form("box_iou", "batch", batched, 128, 128, 128)
    yield _form("box_iou/rotated", "rotated", turned, 32, 128)
    yield _form("box_iou_loss", "", pairs, LARGEST)
    yield _form("nms", "", image, 8192)
    yield _form("nms", "batch", images, 128, 512, 512)
    yield _form("focal_loss", "", classified, 128, 1024, 1024)


def _matching() -> Iterator[Form]:
    def masks(b: int, n: int, m: int) -> Arguments:
        return {"row_mask": inputs.mask(b, n), "col_mask": inputs.mask(b, m)}

    def scores(b: int, n: int, m: int) -> Arguments:
        return {"score": signed(b, n, m), **masks(b, n, m)}

    def thresholded(n: int, m: int) -> Arguments:
        return {"score": signed(n, m), "high": 3.0, "low": 2.0, "force": "best"}

    def priced(b: int, n: int, m: int) -> Arguments:
        return {"cost": costs(b, n, m), **masks(b, n, m)}

    def image(n: int, m: int) -> Arguments:
        return {"gt": boxes(n), "anchors": boxes(m), "high": 0.5, "low": 0.3}

    def padded(b: int, n: int, m: int) -> Arguments:
        return {**image(0, m), "gt": boxes(b, n), "gt_mask": inputs.mask(b, n), "force": "ties"}

    def scene(b: int, n: int, m: int, topk: int) -> Arguments:
        return {
            "gt": boxes(b, n),
            "gt_labels": torch.randint(3, (b, n)),
            "points": boxes(m)[:, 2:].clone(),
            "pred_boxes": boxes(b, m),
            "pred_scores": values(b, m, 3) / 4,
            "gt_mask": inputs.mask(b, n),
            "topk": topk,
        }

    yield _form("bipartite_match", "", scores, 128, 256, LARGEST)
    yield _form("argmax_match/best", "", thresholded, 256, LARGEST)
    yield _form("linear_assignment", "", priced, 128, 512, 8192)
    yield _form("assign_boxes", "", image, 256, LARGEST)
    yield _form("assign_boxes/ties", "batch", padded, 128, 256, LARGEST)
    yield _form("assign_task_aligned", "", scene, 32, 128, 1024, 1024)


def _scatter() -> Iterator[Form]:
    def rows(n: int, width: int, slots: int) -> Arguments:
        return {"src": signed(n, width), "index": _indices(n, slots), "dim": 0, "dim_size": slots}

    def heads(n: int, count: int, width: int, slots: int) -> Arguments:
        return {**rows(n, 0, slots), "src": signed(n, count, width), "reduce": "mean"}

    def segments(n: int, width: int, count: int) -> Arguments:
        return {"src": signed(n, width), "indptr": inputs.offsets(n, count + 1)[: count + 1]}

    def slices(n: int, width: int, slots: int) -> Arguments:
        indices, updates = _indices(n, slots)[:, None], signed(n, width)
        return {"data": signed(slots, width), "indices": indices, "updates": updates}

    def added(n: int, width: int, slots: int) -> Arguments:
        return {**slices(n, width, slots), "reduce": "add"}

    def index(n: int, slots: int) -> Arguments:
        return {"index": _indices(n, slots), "dim_size": slots}

    def graph(edges: int, width: int, sources: int, targets: int) -> Arguments:
        ends = {"source": _indices(edges, sources), "target": _indices(edges, targets)}
        return {"x": signed(sources, width), **ends, "dim_size": targets, "weight": signed(edges)}

    def attended(
        edges: int, heads: int, keys: int, width: int, sources: int, targets: int
    ) -> Arguments:
        return {
            "query": signed(targets, heads, keys) / 16,
            "key": signed(sources, heads, keys) / 16,
            "value": signed(sources, heads, width),
            "source": _indices(edges, sources),
            "target": _indices(edges, targets),
        }

    yield _form("scatter", "", rows, 1024, 512, 1024)
    yield _form("scatter/mean", "heads", heads, 128, 4, 16, 16)
    yield _form("scatter_max", "", rows, 1024, 512, 1024)
    yield _form("scatter_softmax", "", rows, 1024, 512, 1024)
    for operator in ("scatter_min", "scatter_log_softmax", "scatter_logsumexp"):
        yield _form(operator, "", lambda n, slots: rows(n, 8, slots), 64, 64)  # launched as above
    yield _form("segment_csr", "", segments, 1024, 512, 1024)
    yield _form("scatter_nd", "", slices, 1024, 512, 1024)
    yield _form("scatter_nd_", "", lambda n, slots: added(n, 8, slots), 1024, 1024)
    yield _form("sort_index", "", index, 1024, 1024)
    yield _form("gather_scatter", "", graph, 1024, 512, 128, 1024)
    yield _form("graph_attention", "", attended, 1024, 3, 32, 32, 64, 64)


def _elementwise() -> Iterator[Form]:
    def flat(case: Case) -> Callable[..., Arguments]:
        def arguments(n: int) -> Arguments:
            a, b = (x.flatten()[:n].clone() for x in case.inputs(n, case.dtypes[0]))
            if case.operator == "quantized_compare":
                steps = {"a_scale": 0.3, "a_zero_point": 4, "b_scale": 0.2, "b_zero_point": 1}
                return {"a": a, "b": b, "op": "ge", **steps}
            return {"a": a, "b": b}

        return arguments

    for case in PLAINEST:
        if "elementwise" in getattr(tkernels, case.operator).__module__:
            yield Form(case, "", flat(case), (LARGEST if case.operator == "add" else 32,))
    layouts: dict[str, Callable[..., Arguments]] = {
        "matrices": lambda n, m: {"a": signed(n, m), "b": signed(n, m)},
        "row": lambda n, m: {"a": signed(n, m), "b": signed(m)},
        "column": lambda n, m: {"a": signed(n, m), "b": signed(n, 1)},
        "outer": lambda n, m: {"a": signed(n, 1), "b": signed(m)},
        "transposed": lambda n, m: {"a": signed(n, m), "b": signed(m, n).T},
        "number": lambda n, m: {"a": signed(n, m), "b": n + 0.25},
    }
    for label, arguments in layouts.items():
        yield _form("sub", label, arguments, 1024, 1024)


FORMS = [*_boxes(), *_matching(), *_scatter(), *_elementwise()]
