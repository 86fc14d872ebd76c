"""A call of every operator in each of its main forms, at any size."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tkernels
from tkernels.testing.check.inputs import (
    Inputs,
    boxes,
    costs,
    factors,
    mask,
    offsets,
    quadrilaterals,
    rotated,
    signed,
    slots,
    values,
)

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int32, torch.int64, torch.int8, torch.int16, torch.uint8)
NUMBERS = (*FLOATS, *INTEGERS)
INDICES = (torch.int64, torch.int32)

_FORCES = ("none", "ties", "best", "bipartite")


class Case(NamedTuple):
    operator: str
    form: str  # empty for an operator's plainest call, which comes first
    inputs: Callable[[int, torch.dtype], Inputs]
    dtypes: Sequence[torch.dtype]
    call: Callable[..., Any]  # given the public function, then the inputs
    differentiable: bool = False
    exact: bool = True  # the results, on these inputs; gradients never need be
    largest: int = 2**20  # the n beyond which the reference would be slow

    @property
    def name(self) -> str:
        return f"{self.operator}/{self.form}" if self.form else self.operator

    def run(self, *inputs: Tensor) -> Any:
        return self.call(getattr(tkernels, self.operator), *inputs)


def _with(*args: Any, **options: Any) -> Callable[..., Any]:
    return lambda fn, *inputs: fn(*inputs, *args, **options)


def _boxes() -> Iterator[Case]:
    def matrix(n: int, dtype: torch.dtype) -> Inputs:
        return boxes(dtype, 2, 5), boxes(dtype, 2 * n + 63)

    def pairs(n: int, dtype: torch.dtype) -> Inputs:
        return boxes(dtype, n), boxes(dtype, n)

    def padded(n: int, dtype: torch.dtype) -> Inputs:
        return boxes(dtype, 2, 5), boxes(dtype, n), mask(2, 5)

    def detections(n: int, dtype: torch.dtype) -> Inputs:
        return boxes(dtype, 2, n), values(torch.float32, 2, n), torch.randint(3, (2, n))

    def assign(force: str) -> Callable[..., Any]:
        return lambda fn, gt, anchors, real: fn(gt, anchors, 0.5, 0.3, force=force, gt_mask=real)

    def by_label(fn: Callable[..., Any], corners: Tensor, scores: Tensor, labels: Tensor) -> Any:
        return fn(corners, scores, 0.5, labels=labels, max_out=20)

    def predictions(n: int, dtype: torch.dtype) -> Inputs:
        gt, labels = boxes(dtype, 2, 5), torch.randint(3, (2, 5))
        guesses, scores = boxes(dtype, 2, n), values(dtype, 2, n, 3) / 4
        return gt, labels, boxes(dtype, n)[:, 2:].clone(), guesses, scores, mask(2, 5)

    def task_aligned(fn: Callable[..., Any], *inputs: Tensor) -> Any:
        return fn(*inputs[:-1], topk=4, min_side=16, gt_mask=inputs[-1])

    def classified(n: int, dtype: torch.dtype) -> Inputs:
        return signed(dtype, 2, n, 7), torch.randint(-2, 7, (2, n))

    overlap = partial(Case, dtypes=(*FLOATS, torch.int32), differentiable=True)
    yield overlap("box_iou", "", matrix, call=_with())
    for mode in ("iof", "giou", "diou", "ciou"):
        yield overlap("box_iou", mode, matrix, call=_with("cxcywh", mode=mode), exact=False)
    yield overlap("box_iou", "aligned", pairs, call=_with("xywh", aligned=True, offset=1))
    yield overlap("box_iou_loss", "", pairs, call=_with(reduction="mean"), exact=False)
    for force in _FORCES:
        yield Case("assign_boxes", force.replace("none", ""), padded, FLOATS, assign(force))
    yield Case(
        "assign_task_aligned", "", predictions, FLOATS, task_aligned, exact=False, largest=30_000
    )
    yield Case("focal_loss", "", classified, FLOATS, _with(), differentiable=True, exact=False)
    yield Case("nms", "", lambda *a: detections(*a)[:2], FLOATS, _with(0.5), largest=3000)
    yield Case("nms", "labels", detections, FLOATS, by_label, largest=3000)


def _rotated() -> Iterator[Case]:
    def matrix(n: int, dtype: torch.dtype) -> Inputs:
        return rotated(dtype, 2, 5), rotated(dtype, n)

    def pairs(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = rotated) -> Inputs:
        return fill(dtype, n), fill(dtype, n)

    def detections(n: int, dtype: torch.dtype) -> Inputs:
        return rotated(dtype, 2, n), values(torch.float32, 2, n)

    def few_rows(n: int, dtype: torch.dtype) -> Inputs:
        return rotated(dtype, 2), rotated(dtype, n + 64)

    def predictions(n: int, dtype: torch.dtype) -> Inputs:
        truth, points = (rotated(dtype, 2, 5), torch.randint(3, (2, 5))), rotated(dtype, n)[:, :2]
        return *truth, points.clone(), rotated(dtype, 2, n), values(dtype, 2, n, 3) / 4

    case = partial(Case, dtypes=FLOATS, largest=2000)
    of_corners, gaussian = _with("xyxyxyxy", mode="iof"), _with("cxcywha", mode="probiou")
    loss = partial(case, "box_iou_loss", differentiable=True)
    yield case("box_iou", "rotated", few_rows, call=_with("xywhr"), differentiable=True)
    yield loss("quadrilaterals", partial(pairs, fill=quadrilaterals), call=of_corners)
    yield loss("probiou", pairs, call=gaussian, exact=False)
    yield case("assign_boxes", "rotated", matrix, call=_with(0.3, force="best", fmt="cxcywha"))
    twice = _with(topk=4, topk2=2, beta=2.0, min_side=16, fmt="cxcywha")
    yield case("assign_task_aligned", "rotated", predictions, call=twice, exact=False)
    yield case("nms", "rotated", detections, call=_with(0.3, fmt="cxcywhr"))


def _matching() -> Iterator[Case]:
    def batch(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = signed) -> Inputs:
        return (fill(dtype, 2, 5, n),)

    def stacked(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = signed) -> Inputs:
        return fill(dtype, 11, n), offsets(11, 3), mask(11), mask(n)

    def half_beyond(n: int, dtype: torch.dtype) -> Inputs:
        """Every other row gains from a match, so the optimum is still the only one."""
        return (costs(dtype, 2, 5, n) * torch.tensor([[-1], [1], [-1], [1], [-1]]),)

    def ragged(fn: Callable[..., Any], score: Tensor, *rest: Tensor) -> Any:
        return fn(score, row_offsets=rest[0], row_mask=rest[1], col_mask=rest[2])

    for operator in ("bipartite_match", "linear_assignment", "argmax_match"):
        fill, largest = (costs, 4096) if operator == "linear_assignment" else (signed, 2**20)
        yield Case(operator, "", partial(batch, fill=fill), FLOATS, _with(), largest=largest)
        yield Case(operator, "ragged", partial(stacked, fill=fill), FLOATS, ragged, largest=largest)
    yield Case("bipartite_match", "rows", batch, FLOATS, _with(order="rows"))
    yield Case("linear_assignment", "limit", half_beyond, FLOATS, _with(limit=0), largest=8192)
    for force in _FORCES[1:]:
        yield Case("argmax_match", force, batch, FLOATS, _with(3.0, 2.0, force=force))


def _scatter() -> Iterator[Case]:
    def rows(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = signed) -> Inputs:
        return fill(dtype, n, 8), slots(n, 19)

    def segments(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = signed) -> Inputs:
        return fill(dtype, n, 8), offsets(n, 6)

    def slices(n: int, dtype: torch.dtype, fill: Callable[..., Tensor] = signed) -> Inputs:
        indices = torch.stack([slots(n, 3), slots(n, 7)], -1)
        return fill(dtype, 3, 7, 8), indices, fill(dtype, n, 8)

    def in_place(fn: Callable[..., Any], data: Tensor, indices: Tensor, updates: Tensor) -> Any:
        return fn(data.clone(), indices, updates, "add")

    def into(fn: Callable[..., Any], src: Tensor, index: Tensor) -> Any:
        return fn(src, index, into=src.new_ones(19, 8))

    def presorted(fn: Callable[..., Any], src: Tensor, index: Tensor) -> Any:
        return fn(src, tkernels.sort_index(index, 19))

    case = partial(Case, dtypes=NUMBERS, differentiable=True)
    for operator, inputs, arguments, reductions in (
        ("scatter", rows, (0, 19), ("sum", "mean", "mul", "max", "min")),
        ("segment_csr", segments, (), ("sum", "mean", "max")),
        ("scatter_nd", slices, (), ("update", "add", "sub", "mul", "max", "min")),
    ):
        for reduce in reductions:
            made = partial(inputs, fill=factors if reduce == "mul" else signed)
            form = "" if reduce == reductions[0] else reduce
            yield case(operator, form, made, call=_with(*arguments, reduce))
    yield case("scatter", "deterministic", rows, call=_with(0, 19, deterministic=True))
    yield case("scatter", "into", rows, call=into, differentiable=False)
    yield case("scatter_nd_", "", slices, call=in_place)
    for operator in ("scatter_max", "scatter_min"):
        yield case(operator, "", rows, call=_with(0, 19))
    for operator in ("scatter_softmax", "scatter_log_softmax", "scatter_logsumexp"):
        yield case(operator, "", rows, call=_with(0, 19), dtypes=FLOATS, exact=False, largest=2000)
    yield case(
        "scatter_softmax", "sorted", rows, call=presorted, dtypes=FLOATS, exact=False, largest=2000
    )


def _graphs() -> Iterator[Case]:
    def hub(n: int, dtype: torch.dtype) -> Inputs:
        return signed(dtype, 11, 2, 8), slots(n, 11), slots(n, 19), signed(dtype, n, 2)

    def spread(n: int, dtype: torch.dtype) -> Inputs:
        """For gradients that are divided by a count: a hub's sum of those depends on its order."""
        nodes = n // 8 + 20
        x = signed(dtype, nodes, 2, 8)
        return x, torch.randint(nodes, (n,)), slots(n, 19), signed(dtype, n, 2)

    def weighted(reduce: str, sort: Callable[[Tensor, int], Any]) -> Callable[..., Any]:
        return lambda fn, x, source, target, weight: fn(
            x, sort(source, x.shape[0]), sort(target, 19), 19, reduce, weight=weight
        )

    def with_features(n: int, dtype: torch.dtype) -> Inputs:
        return *hub(n, dtype), signed(dtype, n, 2, 8)

    def rectified(fn: Callable[..., Any], *inputs: Tensor) -> Any:
        x, source, target, weight, edge = inputs
        return fn(x, source, target, 19, weight=weight, edge=edge, activation="relu")

    def attended(n_keys: int) -> Callable[[int, torch.dtype], Inputs]:
        """Targets have several edges, whose additive scores fall on both sides of 0.

        Otherwise the queries' gradient is 0, and there would be only rounding errors to compare.
        """

        def inputs(n: int, dtype: torch.dtype) -> Inputs:
            sources, targets = n // 8 + 20, n // 8 + 3
            query = signed(dtype, targets, 2, n_keys) / 32
            key, value = signed(dtype, sources, 2, n_keys) / 8, signed(dtype, sources, 2, 8)
            return query, key, value, torch.randint(sources, (n,)), torch.randint(targets, (n,))

        return inputs

    def additive(fn: Callable[..., Any], *inputs: Tensor) -> Any:
        query, key, value, source, target = inputs
        by_source = tkernels.sort_index(source, key.shape[0])
        by_target = tkernels.sort_index(target, query.shape[0])
        return fn(query, key, value, by_source, by_target, score="additive")

    case = partial(Case, "gather_scatter", differentiable=True, largest=2**17)
    yield case("", hub, FLOATS, weighted("sum", lambda index, n: index))
    yield case("mean", lambda n, dtype: spread(n, dtype)[:3], NUMBERS, _with(19, "mean"))
    yield case("max", spread, FLOATS, weighted("max", lambda index, n: index))
    yield case("sorted", spread, FLOATS, weighted("mean", tkernels.sort_index))
    yield case("edge features", with_features, FLOATS, rectified)
    case = partial(Case, "graph_attention", differentiable=True, exact=False, largest=2**14)
    yield case("", attended(8), FLOATS, _with())
    yield case("additive", attended(1), FLOATS, additive)
    yield Case("sort_index", "", lambda n, dtype: (slots(n, 19).to(dtype),), INDICES, _with(19))


def _elementwise() -> Iterator[Case]:
    def flat(n: int, dtype: torch.dtype) -> Inputs:
        return signed(dtype, n, 8), signed(dtype, n, 8)

    def positive(n: int, dtype: torch.dtype) -> Inputs:
        return values(dtype, n, 8), values(dtype, n, 8)

    layouts: dict[str, Callable[[int, torch.dtype], Inputs]] = {
        "row": lambda n, dtype: (signed(dtype, n, 128), signed(dtype, 128)),
        "odd rows": lambda n, dtype: (signed(dtype, n, 7), signed(dtype, n, 1)),
        "transposed": lambda n, dtype: (signed(dtype, n + 32, 48), signed(dtype, 48, n + 32).T),
    }
    case = partial(Case, dtypes=NUMBERS, call=_with())
    for operator in ("add", "sub", "mul", "div", "floor_divide", "remainder", "fmod"):
        yield case(operator, "", flat, differentiable=True)
    for operator in ("minimum", "maximum", "squared_difference"):
        yield case(operator, "", flat, differentiable=True)
    for operator in ("pow", "atan2"):
        yield case(operator, "", positive, differentiable=True, exact=False)
    for name in ("and", "or", "xor", "left_shift", "right_shift"):
        yield case(f"bitwise_{name}", "", positive, dtypes=INTEGERS)
    for operator in ("eq", "ne", "gt", "ge", "lt", "le"):
        yield case(operator, "", flat)
    for name in ("and", "or", "xor"):
        yield case(f"logical_{name}", "", flat, dtypes=(torch.bool, *NUMBERS))
    for form, inputs in layouts.items():
        yield case("sub", form, inputs, differentiable=True)
    yield case("gt", "scalar", lambda *a: flat(*a)[:1], call=_with(2.25))
    yield case("mul", "out", flat, call=lambda fn, a, b: fn(a, b, out=torch.empty_like(a)))
    compare = _with("ge", 0.3, 4, 0.2, 1)
    yield case("quantized_compare", "", flat, dtypes=(torch.uint8, torch.int8), call=compare)


CASES = [*_boxes(), *_rotated(), *_matching(), *_scatter(), *_graphs(), *_elementwise()]
