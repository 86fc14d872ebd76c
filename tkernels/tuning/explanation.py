"""`explain()`: what a call would launch, with which configuration, and where that came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import dtypes, mode
from tkernels.runtime.plan import Launch, Plan
from tkernels.tuning import gpus
from tkernels.tuning.copies import copy_tensors
from tkernels.tuning.lookup import Choice
from tkernels.tuning.space import spell

_SOURCES = {
    "override": "forced",
    "cache": "from the cache",
    "table": "from the shipped table",
    "nearest": "from the nearest entry",
    "heuristic": "from the heuristic",
}


@dataclass(repr=False)
class Explanation:
    """The plan of each operator that a call reached, in order. Print it to read it."""

    plans: list[Plan] = field(default_factory=list)
    on_cpu: bool = False  # whether the call itself would have gone to the torch reference

    @property
    def launches(self) -> list[Launch]:
        return [launch for plan in self.plans for launch in plan.launches]

    @property
    def choices(self) -> list[Choice]:
        return [choice for plan in self.plans for choice in plan.choices]

    def __repr__(self) -> str:
        lines = [line for plan in self.plans for line in _describe(plan)]
        if self.on_cpu:
            lines.append("CPU tensors run no kernel: this is what a GPU would launch.")
        return "\n".join(lines) or "The call reaches no tkernels operator."


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `fn(*args, **kwargs)` would launch, with which configuration, and from where.

    `fn` is an operator, or any function that calls some. It is given copies of the tensors in its
    arguments. No kernel is compiled or run, and operators return zeros. CPU and meta tensors are
    planned for this machine's GPU, or for a stand-in if it has none.

    >>> boxes = torch.empty(5000, 4, device="meta")
    >>> explanation = tkernels.explain(tkernels.box_iou, boxes[:40], boxes)
    >>> [launch.name for launch in explanation.launches]
    ['iou_rows_kernel']
    """
    if not callable(fn):
        raise TypeError(f"explain: fn must be callable, got {type(fn).__name__}")
    mode.require_triton("explain()")
    from torch.utils import _pytree as pytree  # private, so no call but this depends on it

    originals = (args, kwargs)
    args, kwargs = pytree.tree_map(_with_history, copy_tensors(originals), originals)
    explanation = Explanation()
    # Backward passes stay on this thread, which is the only one whose kernels are held back.
    with (
        mode.use(_Explaining(explanation, mode.current())),
        torch.autograd.set_multithreading_enabled(False),
    ):
        fn(*args, **kwargs)
    return explanation


def _with_history(copy: Any, original: Any) -> Any:
    """`copy`, made like `original` in whether it requires a gradient and whether it is a leaf.

    The first changes what is launched, and the second decides whether it may be written in place.
    """
    if not isinstance(original, Tensor) or not original.requires_grad:
        return copy
    if original.is_leaf:
        return copy.requires_grad_()
    return _Computed.apply(copy, torch.empty(0, requires_grad=True))


class _Computed(torch.autograd.Function):
    """Gives a tensor a history, so that it is not a leaf, without copying it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, leaf: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


class _Explaining(mode.Mode):
    """Takes every call of its thread, and plans it for where the `outer` mode would send it."""

    is_observed = False  # these calls never happen

    def __init__(self, explanation: Explanation, outer: mode.Mode) -> None:
        self._explanation, self._outer = explanation, outer

    def stand_in(self, device: torch.device) -> mode.Target:
        return gpus.target_for(device, self._outer)._replace(load=None)

    def run(self, plan: Plan, args: Sequence[Any]) -> Any:
        self._explanation.plans.append(plan)
        if plan.device.type == "cpu" and self._outer.stand_in(plan.device) is None:
            self._explanation.on_cpu = True
        return plan.zeros()


def _describe(plan: Plan) -> Iterator[str]:
    yield f"{plan.name} on {plan.gpu.name}"
    for step in plan.steps:
        if isinstance(step, Launch):
            yield f"  launch {step.name}[{step.programs}] num_warps={step.num_warps}"
        else:
            yield f"  torch {getattr(step.fn, '__name__', 'call').strip('_')}"
    if not plan.steps:
        yield "  nothing to launch"
    for choice in plan.choices:
        problem = f"{choice.space.name} {dtypes.name(choice.dtype)} {spell(choice.sizes)}"
        yield f"  {problem}: {spell(choice.config)}, {_SOURCES[choice.source]}"
        if choice.entry is not None:
            yield f"    {choice.entry}"
        for reason in choice.passed_over:
            yield f"    passed over: {reason}"
