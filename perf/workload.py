"""The vocabulary in which workloads are declared. Every command reads the same declarations."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from tkernels.runtime import dtypes

from .excerpts import Excerpt
from .results import COMPILED, OURS, TRAINING, key_of
from .targets import Goal

Inputs = tuple[Any, ...]

GPU, CPU, BOTH = ("cuda",), ("cpu",), ("cuda", "cpu")


@dataclass(frozen=True)
class Contender:
    """One way to compute a workload.

    Args:
        needs: A module without which it is reported as missing.
        prepare: Turns the workload's inputs into the form in which it is fastest. Not timed.
        context: Is entered around its calls. Entering and leaving are not timed.
        countable: False if its path on a GPU cannot be followed without one.
        needs_gpu: On the CPU it is reported as missing.
        emulated: What `run` does on a GPU, for CPU tensors under `execute()`, if its kernels are
            written in Triton. Their work is then counted like tkernels'.
    """

    name: str
    run: Callable[..., Any]
    needs: str | None = None
    prepare: Callable[..., Inputs] = lambda *inputs: inputs
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    countable: bool = True
    needs_gpu: bool = False
    emulated: Callable[..., Any] | None = None

    def lacks(self) -> str | None:
        """Why it cannot run here, if it cannot."""
        try:
            if self.needs is not None:
                importlib.import_module(self.needs)
        except (ImportError, OSError, RuntimeError) as error:  # also: built for another torch
            return f"needs {self.needs}: {error}"
        return None


def and_compiled(rival: Contender) -> tuple[Contender, Contender]:
    """A rival, and `torch.compile` of the same code."""
    return rival, replace(rival, name=COMPILED)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One call at one size, with its rivals and what is asked of it.

    Args:
        name: "operator/case".
        size: Its place on the curve that all workloads of this name and dtype make.
        inputs: Makes the arguments on torch's default device, which may be "meta".
        needs, prepare: For `run`, what they are for a `Contender`.
        rivals: The first that runs on the CPU gives the expected result.
        judged_on_device: The expected result is the first rival's on the device, not on the CPU,
            because a network's convolutions round differently on each.
        judged_by_cpu_path: The expected result is that of tkernels' CPU path, because the rivals
            need too much memory.
        excerpt: Picks the part of large inputs for which the CPU computes the expected result.
            See `perf.excerpts`.
        backward: This many leading inputs are differentiated. The last input is then the
            gradient of the first result, and contenders do not receive it.
        observe: From a result and the inputs, the part on which all contenders must agree.
        sums: Results depend on the order of a sum, so they are checked against float64.
        breaks_ties: It chooses among values that are equal but for rounding, as when a box lies
            inside several anchors. float64 would choose others, so it is checked in its own dtype.
        excuse: Why a rival that differs is right as well. See `perf.rivals.excuses`.
        ceiling: The rate that bounds it, if memory does.
        limits: Its static targets, by name of figure.
        form: How its inputs are passed, where the limits depend on that.
        index: For a scatter whose atomics are to be counted, makes its index.
        sample: Makes inputs of the same structure, few enough to count the work on.
        is_step: It is a model's whole step. That is counted on its second call, since a model may
            keep something from the first, and it may read values, as its limit of syncs says.
        capturable: False if it cannot go into a CUDA graph, though it never waits for the GPU.
        quick: The devices on which `--quick` includes it.
        stubbed: It times the host path alone: CPU tensors, planned as for a GPU, never launched.
        calls: How often a recorded script made such a call.
    """

    family: str
    name: str
    dtype: torch.dtype = torch.float32
    size: int | None = None
    inputs: Callable[[], Inputs]
    run: Callable[..., Any]
    needs: str | None = None
    prepare: Callable[..., Inputs] = lambda *inputs: inputs
    rivals: tuple[Contender, ...]
    judged_on_device: bool = False
    judged_by_cpu_path: bool = False
    excerpt: Callable[..., Excerpt | None] = lambda *inputs: None
    backward: int = 0
    observe: Callable[..., Any] = lambda result, *inputs: result
    sums: bool = False
    breaks_ties: bool = False
    excuse: Callable[..., str | None] = lambda actual, expected, *inputs: None
    ceiling: Literal["copy", "fill"] | None = None
    goal: Goal | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    form: str | None = None
    index: Callable[[], Tensor] | None = None
    sample: Callable[[], Inputs] | None = None
    is_step: bool = False
    capturable: bool = True
    quick: tuple[str, ...] = ()
    stubbed: bool = False
    calls: int = 0

    def within(self, **limits: float) -> "Workload":
        """With these limits as well."""
        return replace(self, limits={**self.limits, **limits})

    @property
    def is_judged_in_float64(self) -> bool:
        return self.sums and not self.breaks_ties

    @property
    def is_counted(self) -> bool:
        """Whether it has static figures and a rate. A network's operators are not ours to count."""
        return not self.stubbed and self.family != TRAINING

    @property
    def operator(self) -> str:
        return self.name.partition("/")[0]

    @property
    def dtype_name(self) -> str:
        return dtypes.name(self.dtype)

    @property
    def key(self) -> str:
        return key_of(self.name, self.size, self.dtype_name)

    @property
    def ours(self) -> Contender:
        return Contender(OURS, self.run, self.needs, self.prepare)

    def build(self, device: torch.device | str) -> Inputs:
        """The same inputs on every run."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.inputs()

    def function(self, contender: Contender) -> Callable[..., Any]:
        """The contender's call as it is checked and timed: compiled or with backward, if asked."""
        run = contender.run
        if contender.name == COMPILED:
            # After eight compilations of one function, torch silently runs it eagerly.
            torch.compiler.reset()
            run = torch.compile(run, dynamic=False)
        return _with_backward(run, self.backward) if self.backward else run


def _with_backward(run: Callable[..., Any], count: int) -> Callable[..., Any]:
    def both_ways(*inputs: Any) -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in inputs[:count]]
        result = run(*leaves, *inputs[count:-1])
        values = result if isinstance(result, Tensor) else result[0]
        return values.detach(), *torch.autograd.grad(values, leaves, inputs[-1])

    return both_ways
