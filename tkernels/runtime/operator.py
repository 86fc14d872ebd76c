"""An operator: its check, its reference and its launch function, registered with torch."""

import ast
import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from tkernels.runtime import autograd, batching, guard, mode
from tkernels.runtime.call import Gpu
from tkernels.runtime.checks import Arguments, Result
from tkernels.runtime.dense import ShortPath, SizeFunction
from tkernels.runtime.guard import AUTOGRAD, DISPATCHER, is_intercepted, route
from tkernels.runtime.layout import dense_strides
from tkernels.runtime.mode import launchers
from tkernels.runtime.plan import Operand, Plan, Tracer, as_output

_LIBRARY = torch.library.Library("tkernels", "DEF")
_META = torch.device("meta")
_T = TypeVar("_T")


class Operator:
    """Callable with the arguments of `schema`, all positional.

    The schema lists tensors first. One that is written in place is the very first. Arguments added
    after a release come last and have defaults, so that exported programs still load. Only the
    leading tensors decide how a call is dispatched, so one that comes later must need no gradient.

    Args:
        check: Refuses bad arguments and describes the results. It reads no values.
        reference: The CPU path.
        launch: Returns the launch function, which takes a `Call`, the results and the arguments.
            It is asked for on first use, since kernels need Triton.
        prepare: Takes the name and the arguments, for what depends on addresses or on values on
            the host. It may return other arguments, with which the call starts again.
        size_function: Returns the short path's size function. It too is asked for on first use.
        gradient: Without one, no gradient flows.
        batch: Makes one call of a batch under `vmap`. Without it there is a call for each entry.
    """

    by_name: ClassVar[dict[str, "Operator"]] = {}

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., list[Result]],
        reference: Callable[..., Any],
        launch: Callable[[], Callable[..., None]],
        prepare: Callable[[str, Arguments], Arguments | None] | None = None,
        size_function: Callable[[], SizeFunction] | None = None,
        gradient: autograd.Gradient | None = None,
        batch: batching.Rule | None = None,
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.tkernels, self.name).default
        self.by_name[self.name] = self
        self.check, self._reference, self._prepare = check, reference, prepare
        self._import_launch, self._batch = launch, batch
        arguments = schema.partition("(")[2].partition(") ->")[0].split(",")
        # Makes a call and returns its results, or returns None. It is tried before `route`.
        self.short_path: Any = None
        if size_function is not None:
            types = [argument.split()[0] for argument in arguments]
            self.short_path = ShortPath(self, types, size_function).run
        self._n_arguments = len(arguments)
        self._n_tensors = len([*itertools.takewhile(lambda x: "Tensor" in x, arguments)])
        self._defaults = [ast.literal_eval(x.partition("=")[2]) for x in arguments if "=" in x]
        self._is_in_place = "(a!)" in schema

        _LIBRARY.impl(self.name, self._with_defaults(self._run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._with_defaults(self._fake), lib=_LIBRARY)
        torch.library.register_vmap(self.op, self._under_vmap, lib=_LIBRARY)
        self.is_differentiable = gradient is not None
        if gradient is not None:
            torch.library.register_autograd(
                self.op, gradient.backward, setup_context=gradient.setup_context, lib=_LIBRARY
            )
            self._eager = autograd.eager(self.name, self._run, gradient)
            self._transformable = autograd.transformable(self.name, self.op, gradient)

    def completed(self, args: Arguments) -> Arguments:
        """With the defaults of any trailing arguments that are left out, as the dispatcher does."""
        return *args, *self._defaults[len(self._defaults) + len(args) - self._n_arguments :]

    def _with_defaults(self, run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: run(*self.completed(args))

    @functools.cached_property
    def _launch(self) -> Callable[..., None]:
        return self._import_launch()

    def __call__(self, *args: Any) -> Any:
        if is_intercepted():
            return self._dispatch(args)
        if self.short_path and (output := self.short_path(args)) is not None:
            return output
        return self.routed(args)

    def routed(self, args: Arguments) -> Any:
        """Send a call that the short path has not taken to the dispatcher, to autograd or straight
        to the general path.
        """
        if (way := route(args[: self._n_tensors])) == DISPATCHER:
            return self._dispatch(args)
        if way == AUTOGRAD and self.is_differentiable:
            return self._eager(*args)
        return self._run_general(args)

    def _dispatch(self, args: Arguments) -> Any:
        if not torch.compiler.is_compiling():
            self.check(*args)  # before the dispatcher refuses a wrong type in its own words
            if self.is_differentiable and guard.is_transformed():
                return self._transformable(*args)
            if self._is_in_place and args[0].is_neg():  # torch's fallback cannot pass a None
                self(target := args[0].resolve_neg(), *args[1:])
                args[0].copy_(target)
                return None
        if not self.is_differentiable:
            written, read = (args[:1], args[1:]) if self._is_in_place else ((), args)
            args = (*written, *(x.detach() if isinstance(x, Tensor) else x for x in read))
        return self.op(*args)

    def _run(self, *args: Any) -> Any:
        """Make the call by either path. The dispatcher and autograd both end here."""
        if self.short_path and (output := self.short_path(args)) is not None:
            return output
        return self._run_general(args)

    def _run_general(self, args: Arguments) -> Any:
        """The general path: check the arguments, allocate the results, and launch."""
        results = self.check(*args)
        if self._prepare is not None and (replaced := self._prepare(self.name, args)) is not None:
            return self._run(*replaced)
        device = results[0].device if results else args[0].device
        if not mode.blocks and (launcher := launchers.get(device)) is not None:
            output = launcher.run(self.name, self._launch, results, args)
        else:
            output = self._run_elsewhere(device, results, args)
        if self._is_in_place:
            torch.autograd.graph.increment_version(args[0])
        return output

    def _run_elsewhere(self, device: torch.device, results: list[Result], args: Arguments) -> Any:
        """The rarer ends of the general path: in a mode, on the CPU, or on a GPU's first call."""
        if mode.blocks:
            active, planner = mode.current(), functools.partial(self.trace, args)
            for observer in mode.observers() if active.is_observed else ():
                observer.notice(planner, device, args)
            if (launcher := active.launchers.get(device)) is not None:
                return launcher.run(self.name, self._launch, results, args)
            if (target := active.stand_in(device)) is not None:
                return active.run(planner(target.gpu, **target.configs), args)
        if device.type == "cpu":
            return self._run_reference(results, args)
        if device.type == "cuda":
            return mode.launcher_for(device).run(self.name, self._launch, results, args)
        if device == _META:
            return as_output([result.empty() for result in results])
        raise ValueError(f"{self.name}: tensors must be on a CUDA device or the CPU, got {device}")

    def trace(self, args: Arguments, gpu: Gpu, **overrides: Any) -> Plan:
        """What the call would do on `gpu`. `overrides` forces configurations, by search space."""
        results = self.check(*args)
        device = results[0].device if results else args[0].device
        described = [Operand.of(x, n) if isinstance(x, Tensor) else x for n, x in enumerate(args)]
        plan = Plan(self.name, gpu, device, described, (0,) * self._is_in_place, overrides)
        call = Tracer(plan, args)
        outputs = [call.empty(each.shape, each.dtype, each.order) for each in results]
        plan.results = [*plan.buffers]
        self._launch(call, *outputs, *args)
        return plan

    def _run_reference(self, results: list[Result], args: Arguments) -> Any:
        """Run the reference, and give its results the layout that the check promised."""
        if torch.is_autocast_enabled("cpu") or guard.wants_gradient(args[: self._n_tensors]):
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                return self._run_reference(results, args)
        output = self._reference(*args)
        if isinstance(output, tuple):
            return tuple(map(_as_promised, output, results))
        return None if output is None else _as_promised(output, results[0])

    def _under_vmap(self, info: Any, axes: batching.Axes, *args: Any) -> tuple[Any, Any]:
        if self._is_in_place and axes[0] is None:
            raise ValueError(f"{self.name}: under vmap, map over the tensor that is written too")
        batched = self._batch and self._batch(self.op, info.batch_size, axes, *args)
        return batched or batching.one_by_one(self.op, info.batch_size, axes, *args)

    def _fake(self, *args: Any) -> Any:
        # torch sends meta tensors here too, and inside `record()` those must be planned.
        if guard.are_plain(args[: self._n_tensors]) and mode.current().stand_in(_META):
            return self._run(*args)
        return as_output([result.empty() for result in self.check(*args)])


def _as_promised(x: Tensor, result: Result) -> Tensor:
    is_own = getattr(x, "_base", x) is None  # not a view
    fits = x.stride() == dense_strides(result.shape, result.order)
    return x if is_own and fits else result.empty().copy_(x)


def exportable(cls: type[_T]) -> type[_T]:
    """Register a named tuple of results, so that exported programs that return it can be saved."""
    with contextlib.suppress(ImportError):
        from torch.utils._pytree import _register_namedtuple

        _register_namedtuple(cls, serialized_type_name=f"tkernels.{cls.__name__}")
    return cls
