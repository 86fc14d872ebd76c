"""From a case to the operator call behind it, caught on its way to the kernels."""

from dataclasses import dataclass
from typing import Any

import torch

import tkernels
from autotune.cases import Case
from autotune.grid import GRIDS
from autotune.inputs import Inputs
from tkernels.runtime import mode
from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Plan
from tkernels.tuning import Config, gpus


@dataclass(frozen=True)
class Call:
    case: Case
    planner: mode.Planner
    args: tuple[Any, ...]

    def heuristics(self, gpu: Gpu) -> dict[str, Config]:
        """For each of the call's spaces. They are forced, so that no cache or table has a say."""
        return {
            choice.space.name: Case.of(choice).on(gpu).heuristic
            for choice in self.planner(gpu).choices
        }

    def plans(self, gpu: Gpu, configs: list[Config]) -> list[Plan]:
        others = self.heuristics(gpu)
        return [self.planner(gpu, **{**others, self.case.space: config}) for config in configs]


def make(case: Case, device: torch.device) -> Call:
    """Run the case's recipe in the current mode."""
    with mode.use(_Catching(case)) as catching:
        GRIDS[case.space].recipe(Inputs(device, getattr(torch, case.dtype)), **case.sizes)
    if not catching.calls:
        raise ValueError(f"no call reaches {case.space} with these sizes")
    return catching.calls[0]


def sketch(case: Case) -> Call:
    """On meta tensors: enough to plan and to compile."""
    with tkernels.testing.record(compile=False):
        return make(case, torch.device("meta"))


class _Catching:
    """An observer that keeps the calls which reach a case."""

    def __init__(self, case: Case) -> None:
        self.calls: list[Call] = []
        self._case = case

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        if self._case in map(Case.of, planner(gpus.target_for(device).gpu).choices):
            self.calls.append(Call(self._case, planner, args))
