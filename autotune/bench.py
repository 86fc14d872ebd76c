"""The device that is timed, and what a worker process does on it."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

import tkernels
from tkernels.runtime.call import Gpu
from tkernels.tuning import Config
from tkernels.tuning.gpus import target_for
from tkernels.tuning.space import UNTUNED
from tkernels.tuning.trial import Trial

from . import calls
from .cases import Case

_open: dict[Case, Trial] = {}  # at most one: each holds its inputs on the device


@dataclass(frozen=True)
class Bench:
    """The first GPU that the worker can see."""

    gpus = 1

    @contextlib.contextmanager
    def device(self) -> Iterator[torch.device]:
        yield torch.device("cuda", 0)

    def gpu(self) -> Gpu:
        with self.device() as device:
            return target_for(device).gpu

    def screen(self, case: Case, config: Config) -> list[float]:
        with self._trial(case) as trial:
            return trial.screen(config)

    def race(self, case: Case, configs: Sequence[Config]) -> list[list[float]]:
        with self._trial(case) as trial:
            for config in configs:  # this process may not be the one that screened them
                trial.screen(config)
            return trial.race(configs)

    @contextlib.contextmanager
    def _trial(self, case: Case) -> Iterator[Trial]:
        with self.device() as device:
            if case not in _open:
                _open.clear()
                torch.cuda.empty_cache()
                call, target = calls.make(case, device), target_for(device)
                target, heuristic = target._replace(configs=UNTUNED), case.on(target.gpu).heuristic
                with torch.no_grad():
                    trial = Trial(call.planner, target, call.args, case.space, heuristic)
                _open[case] = trial
            with torch.no_grad():
                yield _open[case]


@dataclass(frozen=True)
class InterpreterBench(Bench):
    gpus = 0

    @contextlib.contextmanager
    def device(self) -> Iterator[torch.device]:
        with tkernels.testing.interpret():
            yield torch.device("cpu")
