"""Runs a stock criterion, with our answers in place of its matcher's and its terms'.

The criterion's own `forward` still goes through the layers, so the terms' names, their weights and
the count of boxes are its own. But when it first asks about a layer, we compute the answer for all
layers of that shape, and its later questions cost a look-up.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from tkernels.compat._switching import Mixin
from tkernels.compat.transformers import counting, matching, parts
from tkernels.compat.transformers.layers import Indices, Layers, Outputs, Pairs
from tkernels.compat.transformers.terms import Count, Terms
from tkernels.runtime.host import send

_OWN = ("logits", "pred_boxes", "pred_corners", "ref_points")  # what we read of each layer
_SHARED = ("label_maps", "text_mask", "teacher_corners", "teacher_logits")


def _identity(layer: Outputs) -> Hashable:
    """The dictionary itself says nothing: `forward` makes a new one for the last layer."""
    return tuple(id(layer.get(name)) for name in (*_OWN, *_SHARED))


def _kind(layer: Outputs) -> Hashable:
    """Layers of one kind can be stacked."""
    shapes = (layer[name].shape if name in layer else None for name in _OWN)
    return *shapes, *(id(layer.get(name)) for name in _SHARED)


def _of_its_kind(layer: Outputs, layers: list[Outputs]) -> list[Outputs]:
    kind = _kind(layer)
    return [dict(each) for each in layers if _kind(each) == kind]


class _Answer(NamedTuple):
    indices: Indices
    pairs: Pairs  # of several layers
    number: int  # which of them this is


def _by_identity(pairs: Pairs, indices: list[Indices]) -> dict[Hashable, _Answer]:
    return {
        _identity(layer): _Answer(indices[number], pairs, number)
        for number, layer in enumerate(pairs.layers.each)
    }


class _Answers:
    """What has been computed in one call of a criterion."""

    def __init__(
        self, criterion: Any, switched: parts.Parts, outputs: Outputs, targets: list[Outputs]
    ) -> None:
        self._criterion, self._switched, self._targets = criterion, switched, targets
        self._matched: list[Outputs] = []
        self._denoising: list[Outputs] = []
        if switched.loop:
            encoder = [outputs["enc_outputs"]] if "enc_outputs" in outputs else []
            self._matched = [outputs, *outputs.get("auxiliary_outputs", ()), *encoder]
            self._denoising = outputs.get("dn_auxiliary_outputs", [])
        self._unasked = set(map(_identity, self._matched))
        # By a layer's identity. Each entry keeps its layer alive, so that no `id` is used again.
        self._matches: dict[Hashable, _Answer] = {}
        self._given: dict[Hashable, _Answer] = {}  # for indices that are not from our matching
        self._terms: dict[tuple[Pairs, str], tuple[Count, dict[str, Any]]] = {}

    def match(self, outputs: Outputs, targets: list[Outputs], group_detr: int | None = None) -> Any:
        matcher, key = self._criterion.matcher, _identity(outputs)
        if targets is not self._targets or key not in self._unasked:  # a user's term or hook asks
            groups = () if group_detr is None else (group_detr,)
            return type(matcher).forward(matcher, outputs, targets, *groups)
        self._unasked.remove(key)
        if key not in self._matches:
            assert self._switched.class_cost
            pairs, indices = matching.match(
                matcher,
                self._switched.class_cost,
                Layers(_of_its_kind(outputs, self._matched), targets),
                groups=group_detr or 1,
                on_host=self._switched.has_other_terms,
            )
            self._matches |= _by_identity(pairs, indices)
        return self._matches[key].indices

    def _answer(self, layer: Outputs, targets: list[Outputs], indices: Indices) -> _Answer:
        key, each = _identity(layer), [dict(layer)]
        # Only a known loop is sure to leave the indices and the targets unchanged between calls.
        if self._switched.loop and targets is self._targets:
            for answer in (self._matches.get(key), self._given.get(key)):
                if answer and answer.indices is indices:
                    return answer
            if key in map(_identity, self._denoising):
                each = _of_its_kind(layer, self._denoising)
        pairs = Pairs.given(Layers(each, targets), indices)
        self._given |= _by_identity(pairs, [indices] * len(each))
        return self._given[key]

    def term(
        self,
        method: str,
        outputs: Outputs,
        targets: list[Outputs],
        indices: Indices,
        num_boxes: Count,
        *others: Any,
        **options: Any,
    ) -> Terms:
        if others or options:  # such as another temperature, which only the stock method takes
            stock = getattr(type(self._criterion), method)
            return stock(self._criterion, outputs, targets, indices, num_boxes, *others, **options)
        _, pairs, number = self._answer(outputs, targets, indices)
        count, by_layer = self._terms.get((pairs, method), (None, {}))
        if count is not num_boxes:
            found = self._switched.terms[method](self._criterion, pairs, num_boxes)
            by_layer = {name: values.unbind() for name, values in found.items()}
            self._terms[pairs, method] = num_boxes, by_layer
        return {name: values[number] for name, values in by_layer.items()}


@contextlib.contextmanager
def _overridden(part: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Only for the call: afterwards the cycle through `method` would keep the step's tensors."""
    vars(part)[name] = method
    try:
        yield
    finally:
        del vars(part)[name]


class Criterion(Mixin):
    replaces = ("forward",)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A criterion is built on the host at every step, and copying its weights would wait."""
        if kwargs or len(args) != 1 or not isinstance(args[0], torch.device | str):
            return super().to(*args, **kwargs)
        device = torch.device(args[0])
        return self._apply(lambda x: send(x, device) if x.is_cpu else x.to(device))

    def forward(self, outputs: Outputs, targets: list[Outputs]) -> Any:
        switched = parts.of(self)
        answers = _Answers(self, switched, outputs, targets)
        with contextlib.ExitStack() as stack:
            if switched.class_cost:
                stack.enter_context(_overridden(self.matcher, "forward", answers.match))
            for name in switched.terms:
                stack.enter_context(_overridden(self, name, functools.partial(answers.term, name)))
            if switched.loop and not switched.has_other_terms:  # those get the count as a number
                return counting.without_waits(switched.loop)(self, outputs, targets)
            return super().forward(outputs, targets)
