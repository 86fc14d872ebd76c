"""One call under trial: its candidates are run on copies, checked and timed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tkernels.runtime import mode
from tkernels.runtime.plan import Plan, TorchStep
from tkernels.tuning import agreement, provenance, timing
from tkernels.tuning.copies import copy_tensors
from tkernels.tuning.space import Config

_POISON = 0x5A


class WrongResult(Exception):
    """A candidate's output is not the heuristic's."""


class Trial:
    """Varies the configuration of the space named `space`. `args` are never written."""

    def __init__(
        self,
        planner: mode.Planner,
        target: mode.Target,
        args: tuple[Any, ...],
        space: str,
        heuristic: Config,
    ) -> None:
        assert target.load is not None
        self._planner, self._target, self._load = planner, target, target.load
        self._args, self._space = args, space
        plan = self._plan(heuristic)
        self._adds_atomically = "atomic_add" in provenance.source(provenance.kernels_of(plan))
        self._expected = self._outputs(plan)
        self._timer = timing.timer_for(plan, self._load(plan), args)

    def screen(self, config: Config) -> list[float]:
        """Check a candidate, and time it roughly. Raises whatever goes wrong with it."""
        plan = self._plan(config)
        for actual, expected in zip(self._outputs(plan), self._expected, strict=True):
            if not _agrees(actual, expected, self._adds_atomically):
                raise WrongResult("its output differs from the heuristic's")
        stopwatch = self._timer.stopwatch(self._load(plan))
        return [stopwatch() for _ in range(self._timer.screening_samples)]

    def race(self, configs: Sequence[Config]) -> list[list[float]]:
        """Samples for each, taken in turns, so that a drifting clock rate favours none."""
        stopwatches = [self._timer.stopwatch(self._load(self._plan(each))) for each in configs]
        samples: list[list[float]] = [[] for _ in configs]
        for lap in range(self._timer.final_samples):
            for place in range(len(configs)):
                runner = (lap + place) % len(configs)
                samples[runner].append(stopwatches[runner]())
        return samples

    def _plan(self, config: Config) -> Plan:
        return self._planner(self._target.gpu, **{**self._target.configs, self._space: config})

    def _outputs(self, plan: Plan) -> list[Tensor]:
        """Run a plan, and return what it wrote.

        Results start out poisoned, or they could still hold the last candidate's answer.
        """
        poisoning = [TorchStep(_poison, (result,), ()) for result in plan.results]
        args = copy_tensors(self._args)
        output = self._load(dataclasses.replace(plan, steps=[*poisoning, *plan.steps]))(*args)
        results = [] if output is None else [output] if isinstance(output, Tensor) else output
        return [*results, *(args[number] for number in plan.mutated)]


def _poison(tensor: Tensor) -> None:
    tensor.fill_(_POISON)


def _agrees(actual: Tensor, expected: Tensor, sums_reordered: bool) -> bool:
    """Whether they are equal, but for the rounding of float sums whose order is not fixed."""
    rtol = atol = 0.0
    if sums_reordered and expected.is_floating_point():
        share = 1e-11 if expected.dtype == torch.float64 else agreement.SUM_TOLERANCE
        rtol, atol = 2 * torch.finfo(expected.dtype).eps, share * agreement.largest(expected)
    return not agreement.mismatches(actual, expected, rtol, atol)
