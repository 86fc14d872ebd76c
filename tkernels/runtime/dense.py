"""The short path, for contiguous tensors, where Python would cost more than the GPU.

A call's options and tensors decide its `Kind`, and its sizes its *size class*. Each pair of the two
has a `Template`. The operator's checks and its launch function run only while a template is made.
So no kernel's arguments are written down twice, and `tests/runtime/test_dense.py` can compare each
call with its plan.

A family's `dense.py` has a *size function* for each operator. It takes a `Call` that serves only to
`configure`, the dtype of the last result, and the operator's arguments. It returns two tuples:

    size class   all about the sizes that changes a kernel, or which kernels are launched
    numbers      every size, stride, grid and divisor of the plan that varies within the class,
                 in any fixed order. Spare ones do no harm

Or it returns None, which sends the call to the general path. It must return None for any sizes
that the checks would refuse.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, get_default_dtype

from tkernels.runtime import guard, mode
from tkernels.runtime.checks import Arguments
from tkernels.runtime.guard import PLAIN_TYPES
from tkernels.runtime.layout import NARROW_LIMIT, VECTOR_BYTES, dense_strides
from tkernels.runtime.plan import Plan, Tracer
from tkernels.runtime.template import Example, Template

_log = logging.getLogger(__name__)

Sizes = tuple[tuple[Hashable, ...], tuple[Any, ...]] | None
SizeFunction = Callable[..., Sizes]

MAX_ELEMENTS = NARROW_LIMIT // 16
"""Size functions turn down larger calls, so that no template meets 64-bit indices. The factor is
for what they do not count, such as a box's coordinates."""


@dataclass(eq=False, slots=True)
class Kind:
    """Calls of one operator that differ only in sizes, scalars and addresses."""

    matches: Callable[..., bool]  # whether tensors have this kind's dtypes, devices and ranks
    device: torch.device
    dtype: torch.dtype  # of the last result
    needs_gradient: bool
    size_function: SizeFunction


class ShortPath:
    """The short path of one `Operator`. `types` are the argument types in its schema."""

    def __init__(
        self,
        operator: Any,
        types: Sequence[str],
        import_size_function: Callable[[], SizeFunction],
    ) -> None:
        self._operator, self._import_size_function = operator, import_size_function
        self._tensors = [n for n, name in enumerate(types) if name.rstrip("?") == "Tensor"]
        self._scalars = [n for n, x in enumerate(types) if x.rstrip("?") in ("Scalar", "SymInt")]
        self._optional_scalars = [n for n in self._scalars if types[n].endswith("?")]
        self._floats = [n for n in self._scalars if types[n] == "Scalar"]
        options = [n for n in range(len(types)) if n not in self._tensors + self._scalars]
        self._options = itemgetter(*options)
        self._kinds: dict[Hashable, tuple[Kind, ...]] = {}

    def run(self, args: Arguments) -> Any:
        """Make the call and return its results, or return None if it must take the general path."""
        if not (launchers := mode.unobserved_launchers() if mode.blocks else mode.launchers):
            return None
        key: tuple[Hashable, ...] = self._options(args), get_default_dtype()
        tensors, previous = [], None
        try:
            for n in self._tensors:
                if (x := args[n]) is None:
                    continue
                if x is previous:  # as in `mul(x, x)`. `Kind.matches` takes no tensor twice
                    key += n, None
                    continue
                if type(x) not in PLAIN_TYPES or x.is_nested or not x.is_contiguous():
                    return None
                key += n, not x.data_ptr() % VECTOR_BYTES
                tensors.append(previous := x)
            for n in self._optional_scalars:
                if (x := args[n]) is not None:
                    key += n, type(x)
            kinds = self._kinds.get(key, ())
        except (RuntimeError, TypeError):  # a tensor has no memory, or an option no hash
            return None
        for kind in kinds:
            if kind.matches(*tensors):
                break
        else:
            return self.run(args) if self._add_kind(key, tensors, args) else None
        if kind.needs_gradient and torch.is_grad_enabled():
            return None
        if (launcher := launchers.get(kind.device)) is None:
            return None
        sizes = kind.size_function(launcher, kind.dtype, *args)
        if sizes is None or (stream := launcher.stream()) is None:
            return None
        size_class, numbers = sizes
        template = launcher.templates.get((kind, size_class))
        if template is not None and (output := template.run(numbers, args, stream)) is not None:
            return output
        return self._run_traced(launcher, kind, args, stream)

    def _add_kind(self, key: Hashable, tensors: Sequence[Tensor], args: Arguments) -> bool:
        if (matches := guard.matcher(tensors)) is None:
            return False
        _, dtype, device, _ = self._operator.check(*args)[-1]
        needs_gradient = self._operator.is_differentiable and any(x.requires_grad for x in tensors)
        kind = Kind(matches, device, dtype, needs_gradient, self._import_size_function())
        self._kinds[key] = *self._kinds.get(key, ()), kind
        return True

    def _run_traced(self, launcher: Any, kind: Kind, args: Arguments, stream: int) -> Any:
        """Trace the call, make a template from it and the earlier examples, and run that."""
        operator = self._operator
        operator.check(*args)
        # A template finds a scalar in the plan by its value. NaN equals nothing, and an int that is
        # given for a float is converted on its way there.
        has_nan = any(args[n] != args[n] for n in self._scalars)
        if has_nan or any(type(args[n]) is not float for n in self._floats):
            return None
        # The tuning cache may change at any moment, and the size function and the trace must agree.
        # So the size function runs again with a `Tracer`, which notes the configurations that it
        # gets, and the trace is then forced to use those.
        asked = Plan(operator.name, launcher.gpu, kind.device, [], (), launcher.overrides or {})
        if (sizes := kind.size_function(Tracer(asked, ()), kind.dtype, *args)) is None:
            return None
        size_class, numbers = sizes
        known: Template | None = launcher.templates.get((kind, size_class))
        if known is None and (kind, size_class) in launcher.templates:  # it could not be made
            return None
        # If the tuning cache has just changed, the call may now fit a template that exists.
        if known and (output := known.run(numbers, args, stream)) is not None:
            return output
        try:
            configs = {choice.space.name: choice.config for choice in asked.choices}
            plan = operator.trace(tuple(map(_with_usual_strides, args)), launcher.gpu, **configs)
            if _problems(plan) != _problems(asked):
                raise ValueError("the size function configures other problems")
            examples = *(known.examples if known else ()), Example(numbers, plan)
            template = launcher.template(examples, self._scalars)
        except Exception as error:  # if the call itself is at fault, the general path will raise
            _log.warning(
                "%s: such calls will cost more, with no template: %r", operator.name, error
            )
            template = None
        launcher.templates[kind, size_class] = template
        return template and template.run(numbers, args, stream)


def _with_usual_strides(x: Any) -> Any:
    """`x` with row-major strides: a contiguous tensor may have any along an axis of size 1."""
    return x.detach().as_strided(x.shape, dense_strides(x.shape)) if isinstance(x, Tensor) else x


def _problems(plan: Plan) -> list[object]:
    return [(choice.space, choice.dtype, choice.sizes) for choice in plan.choices]
