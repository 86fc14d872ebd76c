"""From a case to the operator call behind it, caught on its way to the kernels."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

import tkernels
from tkernels.runtime import mode
from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Plan
from tkernels.tuning import Config, TuningWarning, gpus
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.space import UNTUNED

from .cases import Case
from .grid import GRIDS
from .inputs import Inputs


@dataclass(frozen=True)
class CaughtCall:
    case: Case
    operator: str
    planner: mode.Planner
    args: tuple[Any, ...]

    @property
    def stored(self) -> StoredCall:
        return StoredCall.of(self.operator, self.args)

    def plans(self, gpu: Gpu, configs: list[Config]) -> list[Plan]:
        """The call's plan under each configuration.

        The other spaces take their heuristics, so that no cache or table has a say.
        """
        return [self.planner(gpu, **UNTUNED, **{self.case.space: config}) for config in configs]


def make(case: Case, device: torch.device) -> CaughtCall:
    """Run the case's recipe in the current mode."""
    with mode.use(_Catching(case)) as catching, warnings.catch_warnings():
        warnings.simplefilter("ignore", TuningWarning)  # about a cache that has no say here
        GRIDS[case.space].recipe(Inputs(device, getattr(torch, case.dtype)), **case.sizes)
    if not catching.calls:
        raise ValueError(f"no call reaches {case.space} with these sizes")
    return catching.calls[0]


def sketch(case: Case) -> CaughtCall:
    """The case's call on meta tensors, which are enough to plan and to compile it."""
    with tkernels.testing.record(compile=False):
        return make(case, torch.device("meta"))


class _Catching:
    """An observer that keeps the calls which reach a case."""

    def __init__(self, case: Case) -> None:
        self.calls: list[CaughtCall] = []
        self._case = case

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        plan = planner(gpus.target_for(device).gpu, **UNTUNED)
        if self._case in map(Case.of, plan.choices):
            self.calls.append(CaughtCall(self._case, plan.name, planner, args))
