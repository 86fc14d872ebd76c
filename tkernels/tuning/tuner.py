"""`tune()`: finds the best configuration for the calls made inside it, and saves it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from tkernels.runtime import dtypes, mode
from tkernels.runtime.plan import Plan
from tkernels.tuning import lookup, provenance, search, store, timing
from tkernels.tuning.entry import Entry
from tkernels.tuning.lookup import Choice
from tkernels.tuning.search import Outcome
from tkernels.tuning.space import spell
from tkernels.tuning.trial import Trial

_LEADERS = 3
_ONE_AT_A_TIME = threading.RLock()  # two searches would time each other


@contextlib.contextmanager
def tune(*, force: bool = False) -> Iterator[list[Entry]]:
    """Tune the calls made inside, backward passes included, for this GPU and these shapes.

    Candidates run on copies and their outputs are checked, so each call returns what it always
    does. Winners go to the user's cache and serve every later call and process. Sizes that the
    cache already covers are not tuned again. Yields the list of entries saved so far.

    Args:
        force: Tune those sizes too.

    >>> with tkernels.testing.interpret(), tkernels.tune(force=True) as entries:
    ...     tkernels.add(torch.ones(2), 1)
    tensor([2., 2.])
    >>> [(entry.space, entry.gpu) for entry in entries]
    [('elementwise_flat', 'interpreter')]
    """
    with mode.use(_Tuning(force)) as tuning:
        yield tuning.entries


class _Tuning:
    """An observer, which tunes a call's spaces just before the call looks them up."""

    def __init__(self, force: bool) -> None:
        self.entries: list[Entry] = []
        self._force = force
        self._tried: set[tuple[object, ...]] = set()  # so that a failed search is not repeated

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        target = mode.current().target(device)
        if target is None and device.type == "cpu":
            message = "tune() has nothing to tune for CPU tensors, outside testing.interpret()"
            store.warn_once(message, message)
        if target is not None and target.load is not None:
            with _ONE_AT_A_TIME, torch.no_grad():
                self._tune(planner, target, args)

    def _tune(self, planner: mode.Planner, target: mode.Target, args: tuple[Any, ...]) -> None:
        """Each of the call's spaces in turn, with the others at their best so far."""
        plan = planner(target.gpu, **target.configs)
        if not plan.launches or timing.is_capturing(plan):
            return
        for choice in {choice.space.name: choice for choice in plan.choices}.values():
            problem = plan.gpu, choice.space, choice.dtype, *choice.sizes.values()
            if self._is_settled(choice) or problem in self._tried:
                continue
            self._tried.add(problem)
            try:
                entry = _search(planner, target, args, plan, choice)
            except Exception as error:  # if the call itself is at fault, it will raise in its turn
                message = f"cannot tune {choice.space.name}: {search.one_line(error)}"
                store.warn_once((choice.space.name, type(error)), message)
            else:
                store.save(entry)
                lookup.refresh()
                self.entries.append(entry)
            torch.cuda.empty_cache()  # the memory of dead graphs is not reused until then

    def _is_settled(self, choice: Choice) -> bool:
        if choice.source == "cache":
            return not self._force or choice.entry in self.entries
        return choice.source == "override"


def _search(
    planner: mode.Planner, target: mode.Target, args: tuple[Any, ...], plan: Plan, choice: Choice
) -> Entry:
    space = choice.space
    heuristic = space.heuristic(plan.gpu, choice.dtype, **choice.sizes)
    trial = Trial(planner, target, args, space.name, heuristic)
    screened = []
    for config in space.candidates():
        try:
            screened.append(Outcome(config, trial.screen(config)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            message = f"passing over {space.name} {spell(config)}: {search.one_line(error)}"
            store.warn_once((space.name, "candidate", type(error)), message)

    configs = search.finalists([heuristic], screened, _LEADERS)
    usual, *rivals = map(Outcome, configs, trial.race(configs))
    best, kernels = search.winner(usual, rivals), provenance.kernels_of(plan)
    return Entry(
        gpu=plan.gpu.name,
        space=space.name,
        dtype=dtypes.name(choice.dtype),
        sizes=choice.sizes,
        config=best.config,
        microseconds=round(best.microseconds, 3),
        heuristic_microseconds=round(usual.microseconds, 3),
        triton=provenance.triton_version(),
        kernels=kernels,
        kernel_hash=provenance.digest(kernels),
    )
