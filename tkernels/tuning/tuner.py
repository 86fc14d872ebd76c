"""`tune()`: finds the best configuration for the calls made inside it, and saves it."""

import contextlib
import math
import threading
from collections.abc import Iterator
from time import monotonic
from typing import Any

import torch

from tkernels.runtime import checks, dtypes, mode
from tkernels.runtime.plan import Plan
from tkernels.tuning import catalog, lookup, provenance, search, store, timing
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.entry import Entry, launch_hash
from tkernels.tuning.lookup import Choice
from tkernels.tuning.search import Outcome
from tkernels.tuning.space import spell
from tkernels.tuning.trial import Trial

_LEADERS = 3
_ONE_AT_A_TIME = threading.RLock()  # two searches would time each other


@contextlib.contextmanager
def tune(*, force: bool = False, budget: float | None = None) -> Iterator[list[Entry]]:
    """Tune the calls made inside, backward passes included, for this GPU and these shapes.

    Candidates run on copies and their outputs are checked, so each call returns what it always
    does. Winners go to the user's cache and serve every later call and process. Sizes that the
    cache already covers are not tuned again. Yields the list of entries saved so far.

    Args:
        force: Tune those sizes too.
        budget: Seconds to spend on searching, in all. The search that exceeds it races the
            candidates that it has tried, and a later `tune()` carries on from there.

    >>> with tkernels.testing.interpret(), tkernels.tune(force=True) as entries:
    ...     tkernels.add(torch.ones(2), 1)
    tensor([2., 2.])
    >>> [(entry.space, entry.gpu) for entry in entries]
    [('elementwise_flat', 'interpreter')]
    """
    seconds = math.inf if budget is None else checks.real("tune", "budget", budget)
    if not seconds > 0:
        raise ValueError(f"tune: budget must be above 0, got {budget}")
    with mode.use(_Tuning(force, seconds)) as tuning:
        yield tuning.entries
    if not tuning.has_seen_a_call:
        message = "tune() saw no call of a tkernels operator, and it tunes no other kernels"
        store.warn_once(message, message)


class _Tuning:
    """An observer, which tunes a call's spaces just before the call looks them up."""

    def __init__(self, force: bool, seconds: float) -> None:
        self.entries: list[Entry] = []
        self.has_seen_a_call = False
        self._force, self._seconds_left = force, seconds
        self._tried: set[tuple[object, ...]] = set()  # so that a failed search is not repeated

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        target, self.has_seen_a_call = mode.current().target(device), True
        if target is None and device.type == "cpu":
            message = "tune() has nothing to tune for CPU tensors, outside testing.interpret()"
            store.warn_once(message, message)
        if target is not None and target.load is not None:
            with _ONE_AT_A_TIME, torch.no_grad():
                self._tune(planner, target, args)

    def _tune(self, planner: mode.Planner, target: mode.Target, args: tuple[Any, ...]) -> None:
        """Tune each of the call's spaces in turn, with the others at their best so far."""
        plan = planner(target.gpu, **target.configs)
        if not plan.launches or timing.is_capturing(plan):
            return
        for choice in {choice.space.name: choice for choice in plan.choices}.values():
            problem = plan.gpu, choice.space, choice.dtype, *choice.sizes.values()
            if self._is_settled(choice) or problem in self._tried:
                continue
            self._tried.add(problem)
            if self._seconds_left <= 0:
                store.warn_once("budget", "tune() has spent its budget, and leaves the rest")
                return
            deadline = monotonic() + self._seconds_left
            try:
                entry = _search(planner, target, args, plan, choice, deadline)
            except Exception as error:  # if the call itself is at fault, it will raise in its turn
                message = f"cannot tune {choice.space.name}: {search.one_line(error)}"
                store.warn_once((choice.space.name, type(error)), message)
            else:
                store.save(entry)
                lookup.refresh()
                self.entries.append(entry)
            torch.cuda.empty_cache()  # the memory of dead graphs is not reused until then
            self._seconds_left = deadline - monotonic()

    def _is_settled(self, choice: Choice) -> bool:
        if choice.entry and choice.source == "cache":
            return not (self._force or choice.entry.untried) or choice.entry in self.entries
        return choice.source == "override"


def _search(
    planner: mode.Planner,
    target: mode.Target,
    args: tuple[Any, ...],
    plan: Plan,
    choice: Choice,
    deadline: float,
) -> Entry:
    space = choice.space
    if catalog.spaces().get(space.name) is not space or not provenance.is_all_ours(plan):
        raise NotImplementedError("only the kernels and spaces of tkernels itself can be tuned")
    heuristic = space.heuristic(plan.gpu, choice.dtype, **choice.sizes)
    trial = Trial(planner, target, args, space.name, heuristic)
    screened, untried, required = [], space.candidates(), [heuristic]
    if choice.entry and choice.source == "cache":  # resume that search, and race its winner too
        untried = untried[-choice.entry.untried :]
        required += [choice.config] * (choice.config != heuristic)
    while untried and monotonic() < deadline:
        config = untried.pop(0)
        try:
            screened.append(Outcome(config, trial.screen(config)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            message = f"passing over {space.name} {spell(config)}: {search.one_line(error)}"
            store.warn_once((space.name, "candidate", type(error)), message)

    configs = search.finalists(required, screened, _LEADERS)
    usual, *rivals = map(Outcome, configs, trial.race(configs))
    best, kernels = search.winner(usual, rivals), provenance.kernels_of(plan)
    call = StoredCall.of(plan.name, args)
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
        call=call,
        launch_hash=launch_hash(call, space.name, best.config),
        untried=len(untried),
    )
