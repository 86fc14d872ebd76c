"""Workloads from the calls that `autotune record` noted: their shapes, strides and options.

Their values were not noted, so they are drawn at random, with no padding.
A call with options that no rival has is timed alone, and is left out of the script's total.
"""

import collections
import dataclasses
import functools
import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import tkernels
from tkernels.inputs.boxes import random_boxes
from tkernels.runtime import layout
from tkernels.runtime.plan import Operand
from tkernels.tuning import gpus
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.space import UNTUNED

from .. import IS_INSTALLED, PerfError, tensors
from ..rivals import recorded as rivals
from ..rivals.rotated import corners
from ..workload import Contender, Inputs, Workload, and_compiled
from . import rotated

Arguments = dict[str, Any]

_SIDE = 800
_BOXES = ("boxes1", "boxes2", "gt", "anchors", "boxes", "pred_boxes")
_INDICES = ("index", "source", "target")
_OPTIONS = ("mode", "force", "reduce", "score")


def workloads(path: Path) -> Iterator[Workload]:
    """A call in a backward pass is timed with the call that led to it."""
    shapes = importlib.import_module(f"{'tkernels.' * IS_INSTALLED}autotune.shapes")
    try:
        noted = [each for each in shapes.calls_in(path) if not each.in_backward]
    except shapes.UsageError as error:
        raise PerfError(str(error)) from None
    if not noted:
        raise PerfError(f"{path} has only calls from backward passes, which are not timed alone")
    seen: collections.Counter[str] = collections.Counter()
    for each in sorted(noted, key=lambda each: (each.call.operator, each.call.arguments)):
        workload = of_call(each.call, each.count)
        seen[workload.key] += 1
        yield workload if seen[workload.key] == 1 else _numbered(workload, seen[workload.key])


def _numbered(workload: Workload, number: int) -> Workload:
    return dataclasses.replace(workload, name=f"{workload.name}-{number}")


def _boxes(shape: torch.Size, fmt: str, are_anchors: bool) -> Tensor:
    if shape[-1] == 4:
        low, high = (random_boxes(*shape[:-1]) * _SIDE).chunk(2, -1)
        if are_anchors:  # as a detector's do, they reach every box
            low[..., -1:, :], high[..., -1:, :] = 0, _SIDE
        first = (low + high) / 2 if fmt == "cxcywh" else low
        return torch.cat([first, high if fmt == "xyxy" else high - low], -1)
    boxes = rotated.objects(shape[:-1].numel())
    if fmt == "xyxyxyxy":
        boxes = corners(boxes, torch.zeros_like(boxes[:, :2]))
    return boxes.reshape(shape)


def _offsets(count: int, rows: int) -> Tensor:
    return torch.arange(count) * rows // max(count - 1, 1)


def _coordinates(shape: torch.Size, bounds: torch.Size) -> Tensor:
    return torch.stack(torch.unravel_index(torch.randint(bounds.numel(), shape[:-1]), bounds), -1)


def _bound(name: str, given: Arguments) -> int:
    """Of the index that has this name."""
    if name == "source":
        return len(next(given[rows] for rows in ("x", "key", "at_source") if rows in given))
    if "query" in given:
        return len(given["query"])
    if "dim_size" in given:
        return given["dim_size"]
    return given["into"].shape[given["dim"]] if "into" in given else given["p"].shape[given["dim"]]


def _values(name: str, x: Tensor, given: Arguments) -> Tensor:
    if name in _BOXES:
        return _boxes(x.shape, given.get("fmt", "xyxy"), name == "anchors")
    if name in _INDICES:
        return torch.randint(max(_bound(name, given), 1), x.shape)
    if name == "indices":
        return _coordinates(x.shape, given["data"].shape[: x.shape[-1]])
    if name in ("indptr", "row_offsets"):
        return _offsets(len(x), len(next(iter(given.values()))))
    if name.endswith("mask"):
        return torch.ones(x.shape)
    if name.endswith("labels"):
        scores = given.get("logits", given.get("pred_scores"))
        return torch.randint(80 if scores is None else scores.shape[-1], x.shape)
    if name in ("query", "key"):  # were all sums of one sign, the queries' gradient would be 0
        return torch.randn(x.shape)
    if name == "points":
        return torch.rand(x.shape) * _SIDE
    if name in ("score", "scores", "pred_scores", "cost"):
        return torch.rand(x.shape)
    return torch.rand(x.shape) + 0.5 if x.is_floating_point() else torch.randint(1, 8, x.shape)


def _laid_out_as(x: Tensor, values: Tensor) -> Tensor:
    offset = 0 if Operand.of(x).aligned else 1
    storage = torch.empty(layout.extent(x.shape, x.stride()) + offset, dtype=x.dtype)
    out, once = (
        storage.as_strided(x.shape, x.stride(), offset),
        [slice(None if stride else 1) for stride in x.stride()],
    )
    out[*once] = values[*once] if once else values
    return out


def _drawn(given: Arguments) -> Arguments:
    drawn = {name: _values(name, x, given) for name, x in given.items() if isinstance(x, Tensor)}
    for name, prefix in (("index", ""), ("source", "source_"), ("target", "target_")):
        if f"{prefix}order" in drawn:
            parts = tkernels.sort_index(drawn[name], _bound(name, given))
            drawn |= {f"{prefix}order": parts.order, f"{prefix}offsets": parts.offsets}
    if given.get("reduce") == "update":  # the same for each slot, whichever of them wins
        drawn["updates"] = drawn["data"][drawn["indices"].unbind(-1)] + 1
    return {name: _laid_out_as(given[name], values) for name, values in drawn.items()}


def of_call(call: StoredCall, count: int) -> Workload:
    operator, args = call.on_meta()
    given = dict(zip([x.name for x in operator.op._schema.arguments], args, strict=True))
    names = [name for name, x in given.items() if isinstance(x, Tensor)]
    results = call.plan(gpus.stand_in(90), **UNTUNED).results
    leaves = [name for name in names if given[name].requires_grad and operator.is_differentiable]
    order = [*leaves, *(name for name in names if name not in leaves)]
    options = {name: x for name, x in given.items() if name not in names}
    form = rivals.form_of(call.operator, SimpleNamespace(**given))

    def inputs() -> Inputs:
        drawn = _drawn(given)
        grad = [torch.randn(results[0].shape).to(results[0].dtype)] if leaves else []
        return *(drawn[name] for name in order), *grad

    def bound(fn: Any, *tensors: Tensor) -> Any:
        return fn(SimpleNamespace(**options, **dict(zip(order, tensors, strict=False))))

    def widened(*tensors: Tensor) -> Inputs:
        """torch's scatters want int64 indices, and are not charged for converting them."""
        named = itertools.zip_longest(order, tensors)
        return tuple(x.long() if name in (*_INDICES, "indices") else x for name, x in named)

    def ours(a: SimpleNamespace) -> Any:
        arguments = [getattr(a, name) for name in given]
        return operator(*arguments) if results else (operator(*arguments), arguments[0])[1]

    def observe(result: Any, *tensors: Tensor) -> Any:
        return bound(functools.partial(form.observe, tree_leaves(result)), *tensors)

    contenders: list[Contender] = []
    for rival in form.rivals:
        each = dataclasses.replace(rival, run=functools.partial(bound, rival.run), prepare=widened)
        contenders += and_compiled(each) if rival is form.compiled else [each]
    sizes = tensors.shapes([given[name] for name in names[:2]]).replace(", ", "-")
    sizes += f"-into-{given['dim_size']}" if "dim_size" in given else ""
    chosen = [given[name] for name in _OPTIONS if name in options]
    return Workload(
        family="script",
        name=f"{form.name}/{'-'.join([*chosen, sizes, *['backward'] * bool(leaves)])}",
        dtype=given[names[0]].dtype,
        inputs=inputs,
        run=functools.partial(bound, ours),
        rivals=tuple(contenders),
        judged_by_cpu_path=True,
        backward=len(leaves),
        observe=observe,
        sums=form.rounds or bool(leaves),
        calls=count,
    )
