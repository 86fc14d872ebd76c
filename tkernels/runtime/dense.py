"""The short path, for contiguous tensors, where Python would cost more than the GPU.

A family's `dense.py` has a *size function* for each operator that takes it. Its parameters are a
`Call` that serves only to `configure`, the dtype of the last result, and the operator's own. It
returns None for the general path, or else two tuples:

    size class   all about the sizes that changes the checks' verdict, a kernel or the launches
    numbers      every size, stride, grid and divisor that can differ within the class

The checks and the launch function run only to make a `Template` for each class. So the short path
knows no kernel's arguments, and `tests/runtime/test_dense.py` holds it to the general path's plans.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tkernels.runtime import guard, mode
from tkernels.runtime.call import launchers
from tkernels.runtime.checks import Arguments
from tkernels.runtime.layout import NARROW_LIMIT, VECTOR_BYTES, dense_strides
from tkernels.runtime.plan import Plan, Tracer
from tkernels.runtime.template import Example, Picker, Template, picker

if TYPE_CHECKING:
    from tkernels.runtime.operator import Operator

Sizes = tuple[tuple[Hashable, ...], tuple[Any, ...]] | None

MAX_ELEMENTS = NARROW_LIMIT // 16
"""Of a call's largest matrix, so that no tensor or scratch needs 64-bit indices."""


@dataclass(eq=False, slots=True)
class Kind:
    """Calls of one operator that differ only in sizes, strides, addresses and scalars."""

    tensors: Picker  # from the arguments, those that are given
    matches: Callable[..., bool]  # whether such tensors are of this kind
    device: torch.device
    dtype: torch.dtype  # of the last result
    needs_gradient: bool
    sizes: Callable[..., Sizes]


class ShortPath:
    """`types` are those in the schema. `sizes` returns the size function, which needs Triton."""

    def __init__(
        self, operator: "Operator", types: Sequence[str], sizes: Callable[[], Callable[..., Sizes]]
    ) -> None:
        self._operator, self._import_sizes = operator, sizes
        self._tensors = [n for n, name in enumerate(types) if name.startswith("Tensor")]
        self._scalars = [n for n, x in enumerate(types) if x.rstrip("?") in ("Scalar", "SymInt")]
        others = (*self._tensors, *self._scalars)
        self._options = picker([n for n in range(len(types)) if n not in others])
        self._optional = [n for n in others if types[n].endswith("?")]
        self._kinds: dict[Hashable, tuple[Kind, ...]] = {}

    def run(self, args: Arguments) -> Any:
        """None if the call must take the general path."""
        if mode.blocks or not launchers:
            return None
        key = self._options(args)
        for n in self._optional:
            if args[n] is not None:
                key += (n,)
        try:
            kinds = self._kinds.get(key, ())
        except TypeError:  # an option that the checks will refuse
            return None
        for kind in kinds:
            if kind.matches(*(tensors := kind.tensors(args))):
                break
        else:
            return self.run(args) if self._add_kind(key, args) else None
        if kind.needs_gradient and torch.is_grad_enabled():
            return None
        if (launcher := launchers.get(kind.device)) is None:
            return None
        aligned = None  # or else which are. An odd number of edges misaligns `edge_index[1]`
        for x in tensors:
            if not x.is_contiguous():
                return None
            if x.data_ptr() % VECTOR_BYTES:
                aligned = tuple([each.data_ptr() % VECTOR_BYTES == 0 for each in tensors])
        sizes = kind.sizes(launcher, kind.dtype, *args)
        if sizes is None or (stream := launcher.stream()) is None:
            return None
        template = launcher.templates.get((kind, aligned, sizes[0]))
        if template is not None and (output := template.run(sizes[1], args, stream)) is not None:
            return output
        return self._run_traced(launcher, kind, aligned, args, stream)

    def _add_kind(self, key: Hashable, args: Arguments) -> bool:
        pick = picker([n for n in self._tensors if args[n] is not None])
        if (matches := guard.matcher(tensors := pick(args))) is None:
            return False
        result = self._operator.check(*args)[-1]
        needs_gradient = self._operator.is_differentiable and any(x.requires_grad for x in tensors)
        kind = Kind(
            pick, matches, result.device, result.dtype, needs_gradient, self._import_sizes()
        )
        self._kinds[key] = *self._kinds.get(key, ()), kind
        return True

    def _run_traced(
        self, launcher: Any, kind: Kind, aligned: Hashable, args: Arguments, stream: int
    ) -> Any:
        """Make the call, with a template that has it for an example."""
        operator = self._operator
        operator.check(*args)
        # The tuning cache may change at any moment, so the trace is given the same configurations.
        asked = Plan(operator.name, launcher.gpu, kind.device, [])
        sizes = kind.sizes(Tracer(asked, ()), kind.dtype, *args)
        if sizes is None or any(args[n] != args[n] for n in self._scalars):  # NaN equals no example
            return None
        size_class, numbers = sizes
        known = launcher.templates.get(key := (kind, aligned, size_class))
        if known and (output := known.run(numbers, args, stream)) is not None:
            return output
        configs = {choice.space.name: choice.config for choice in asked.choices}
        plan = operator.trace(tuple(map(_with_usual_strides, args)), launcher.gpu, **configs)
        if _problems(plan) != _problems(asked):
            raise AssertionError(f"{operator.name}: the size function configures other problems")
        examples = *(known.examples if known else ()), Example(numbers, plan)
        template = launcher.templates[key] = Template(launcher, examples, self._scalars)
        return template.run(numbers, args, stream)


def _with_usual_strides(x: Any) -> Any:
    """Along an axis of one element, a contiguous tensor may have any stride."""
    return x.detach().as_strided(x.shape, dense_strides(x.shape)) if isinstance(x, Tensor) else x


def _problems(plan: Plan) -> list[object]:
    return [(choice.space, choice.dtype, choice.sizes) for choice in plan.choices]
