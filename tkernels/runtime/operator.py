"""An operator: its check, its reference and its planner, registered with torch and cached."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from tkernels.runtime import gradient as gradients
from tkernels.runtime import guard, mode
from tkernels.runtime.guard import AUTOGRAD, DISPATCHER, who_acts
from tkernels.runtime.plan import VECTOR_BYTES, Gpu, Operand, Plan, Result, Scalar, as_output

_LIBRARY = torch.library.Library("tkernels", "DEF")
_SCALAR_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_T = TypeVar("_T")


def _signature_function(name: str, kinds: list[str]) -> Callable[..., tuple[Any, ...]]:
    """From a call's arguments to its signature, as one expression: a loop takes twice as long."""
    layout = "{0}.shape, {0}.stride(), {0}.dtype, {0}.device, {0}.data_ptr() % " + str(VECTOR_BYTES)
    tensor = f"None if {{0}} is None else ({layout})"
    names = [f"x{slot}" for slot in range(len(kinds))]
    parts = [
        (tensor if "Tensor" in kind else "type({0})" if "number" in kind else "{0}").format(x)
        for x, kind in zip(names, kinds, strict=True)
    ]
    source = f"lambda {', '.join(names)}: ({name!r}, default_dtype(), {', '.join(parts)})"
    return eval(source, {"default_dtype": torch.get_default_dtype})


class Operator:
    """Callable with the arguments of `schema`, all positional.

    The schema lists tensors first, then the `Scalar`s that may change from call to call, then the
    options. A call's *signature* is the layout of the first, the types of the second and the
    values of the third. Checking and planning happen once for each signature.

    Args:
        check: Refuses bad arguments and describes the results. It reads no values.
        reference: The CPU path.
        plan: "module:function" of the planner, which takes a `Plan` and its `arguments`. It is
            imported on first use, since kernels need Triton.
        prepare: Runs on every call with real tensors, for what depends on addresses or on values
            on the host. It may return other arguments, with which the call starts again.
        gradient: Without one, no gradient flows.
    """

    def __init__(
        self,
        schema: str,
        *,
        check: Callable[..., list[Result]],
        reference: Callable[..., Any],
        plan: str,
        prepare: Callable[..., tuple[Any, ...] | None] | None = None,
        gradient: gradients.Gradient | None = None,
    ) -> None:
        self.name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        self.op = getattr(torch.ops.tkernels, self.name).default
        self._check, self._reference, self._planner, self._prepare = check, reference, plan, prepare

        parameters = self.op._schema.arguments
        kinds = [str(parameter.type) for parameter in parameters]
        self._n_tensors = sum("Tensor" in kind for kind in kinds)
        self._n_varying = self._n_tensors + sum("number" in kind for kind in kinds)
        self._signature = _signature_function(self.name, kinds)
        self._mutated = tuple(i for i, parameter in enumerate(parameters) if parameter.is_write)

        _LIBRARY.impl(self.name, self._implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self._fake, lib=_LIBRARY)
        self._differentiable = gradient is not None
        if gradient is not None:
            torch.library.register_autograd(
                self.op, gradient.backward, setup_context=gradient.setup_context, lib=_LIBRARY
            )
            self._eager = gradients.eager(self.name, self._implementation, gradient)
            self._transformable = gradients.transformable(self.name, self.op, gradient)

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self._dispatch(args)
        actor = who_acts(args[: self._n_tensors])
        if actor == DISPATCHER:
            return self._dispatch(args)
        if actor == AUTOGRAD and self._differentiable:
            return self._eager(*args)
        return self._run(args)

    def _dispatch(self, args: tuple[Any, ...]) -> Any:
        if not torch.compiler.is_compiling():
            self._check(*args)  # before the dispatcher refuses a wrong type in its own words
            if self._differentiable and guard.is_transformed():
                return self._transformable(*args)
            for slot in self._mutated:
                if args[slot].is_neg():  # torch's fallback for these cannot pass a None
                    target = args[slot].resolve_neg()
                    self(*args[:slot], target, *args[slot + 1 :])
                    args[slot].copy_(target)
                    return None
        if not self._differentiable:
            args = tuple(
                arg.detach() if isinstance(arg, Tensor) and slot not in self._mutated else arg
                for slot, arg in enumerate(args)
            )
        return self.op(*args)

    def _implementation(self, *args: Any) -> Any:
        return self._run(args)

    def _run(self, args: tuple[Any, ...]) -> Any:
        """The call itself, below the operator boundary."""
        active = mode.current
        try:
            signature = self._signature(*args)
            entry = active.plans.get(signature)
        except (RuntimeError, TypeError):  # no strides, or an unhashable option: say which
            self._check(*args)
            raise
        if entry is None:
            entry = active.remember(signature, mode.Entry(self._check(*args)))
        if self._prepare is not None and (replaced := self._prepare(*args)) is not None:
            return self._run(replaced)
        if entry.run is None:
            entry.run = self._bind(active, args, entry.results)
        if not self._mutated:
            return entry.run(*args)
        output = entry.run(*args)
        torch.autograd.graph.increment_version([args[slot] for slot in self._mutated])
        return output

    def _device(self, args: tuple[Any, ...], results: list[Result]) -> torch.device:
        return results[0].device if results else args[self._mutated[0]].device

    def _bind(
        self, active: mode.Mode, args: tuple[Any, ...], results: list[Result]
    ) -> Callable[..., Any]:
        device = self._device(args, results)
        arguments = [self._describe(slot, arg) for slot, arg in enumerate(args)]
        planner = functools.partial(self._plan, arguments, results, device)
        active.notice(planner, device)
        if active.takes(device):
            return active.bind(planner, device)
        if device.type == "meta":
            return lambda *_: as_output([result.empty() for result in results])
        if device.type == "cpu":
            return functools.partial(self._run_reference, results)
        raise ValueError(f"{self.name}: tensors must be on a CUDA device or the CPU, got {device}")

    def _describe(self, slot: int, arg: Any) -> Any:
        if arg is None or slot >= self._n_varying:
            return arg
        if slot >= self._n_tensors:
            return Scalar(slot, _SCALAR_DTYPES[type(arg)])
        aligned = arg.data_ptr() % VECTOR_BYTES == 0
        return Operand(slot, tuple(arg.shape), arg.stride(), arg.dtype, aligned, arg.is_cpu)

    def _plan(
        self,
        arguments: list[Any],
        results: list[Result],
        device: torch.device,
        gpu: Gpu,
        **overrides: Any,
    ) -> Plan:
        plan = Plan(self.name, gpu, device, arguments, self._mutated, overrides)
        plan.results = [plan.scratch(each.shape, each.dtype, each.strides) for each in results]
        pkgutil.resolve_name(self._planner)(plan, *arguments)
        return plan

    def _run_reference(self, results: list[Result], *args: Any) -> Any:
        """Run the reference, and give its results the layout that the check promised."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            output = self._reference(*args)
            tensors = () if output is None else output if isinstance(output, tuple) else (output,)
            return as_output(
                [
                    tensor
                    if tensor.stride() == result.strides and tensor._base is None
                    else result.empty().copy_(tensor)
                    for tensor, result in zip(tensors, results, strict=True)
                ]
            )

    def _fake(self, *args: Any) -> Any:
        # torch sends meta tensors here too, and `record()` wants those launched.
        tensors = args[: self._n_tensors]
        if guard.are_plain(tensors) and mode.current.takes(torch.device("meta")):
            return self._run(args)
        return as_output([result.empty() for result in self._check(*args)])


def exportable(cls: type[_T]) -> type[_T]:
    """Register a named tuple of results, so that exported programs that return it can be saved."""
    pytree._register_namedtuple(cls, serialized_type_name=f"tkernels.{cls.__name__}")
    return cls
