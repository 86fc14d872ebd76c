"""Notes the calls of a user's program, so that just those can be swept, timed or compiled."""

import contextlib
import hashlib
import multiprocessing.util
import os
import runpy
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from tkernels.runtime import mode
from tkernels.runtime.layout import next_power_of_2
from tkernels.runtime.plan import Plan
from tkernels.tuning import files, gpus, provenance, store
from tkernels.tuning.calls import StoredCall, fingerprint
from tkernels.tuning.space import UNTUNED

from . import UsageError, shapes
from .cases import Case
from .shapes import Noted, Shapes


@contextlib.contextmanager
def recording(path: Path) -> Iterator[None]:
    """Add to the shapes file at `path` as the calls come. Several processes may share it."""
    path = path.resolve()
    recorder = _CallNotes(path)
    try:  # write once now, so that a bad path fails before a long run and not after it
        if known := len(recorder.save().calls):
            print(f"Adding to the {known} kinds of call in {path}", file=sys.stderr)
    except OSError as error:
        raise UsageError(f"{error.filename or path}: {store.cause(error)}") from None
    with mode.use(recorder, inherited=True):
        try:
            yield
        finally:
            saved = recorder.save()
            print(
                f"{len(saved.cases)} cases are in {path}, with {len(saved.calls)} kinds of call",
                file=sys.stderr,
            )


def run_script(script: Path, arguments: Sequence[str], path: Path) -> None:
    if not script.is_file():
        raise UsageError(f"{script}: no such script")
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    with recording(path):
        runpy.run_path(str(script), run_name="__main__")


class _CallNotes:
    """An observer. Calls on CPU tensors are planned too, as for a GPU."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._tracker = path, threading.RLock(), ModuleTracker()
        self._known: set[Case | str] = set()  # the buckets of cases, and kinds of calls
        self._unsaved: dict[int, dict[str, Noted]] = {os.getpid(): {}}  # by process

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        plan = planner(gpus.target_for(device).gpu, **UNTUNED)
        if not plan.launches or not provenance.is_all_ours(plan):
            return
        cases = [case for case in map(Case.of, plan.choices) if case.objection() is None]
        call, in_backward = StoredCall.of(plan.name, args), self._tracker.is_bw
        kind = _kind(plan, args, in_backward)
        size = sum(x.numel() for x in args if isinstance(x, torch.Tensor))
        noted = Noted(call, 1, in_backward, kind, size, size)
        with self._lock:
            if os.getpid() not in self._unsaved:  # a forked worker exits without ending the block
                self._unsaved[os.getpid()] = {}
                multiprocessing.util.Finalize(None, self.save, exitpriority=0)
            _add(self._unsaved[os.getpid()], noted)
            if not self._known >= {kind, *map(Case.bucket, cases)}:
                self.save(cases)

    def save(self, cases: Sequence[Case] = ()) -> Shapes:
        """Add to the shapes file. Of the cases in one bucket of sizes, only the first is kept."""
        with self._lock, files.locked(self._path):
            saved = shapes.read(self._path) if self._path.exists() else Shapes([])
            buckets = set(map(Case.bucket, saved.cases))
            saved.cases += [case for case in cases if case.bucket() not in buckets]
            by_kind = {each.kind or repr(each.call): each for each in saved.calls}
            unsaved, self._unsaved[os.getpid()] = self._unsaved.get(os.getpid(), {}), {}
            for noted in unsaved.values():
                _add(by_kind, noted)
            saved.calls = [*by_kind.values()]
            if unsaved or not self._path.exists():
                shapes.write(self._path, saved)
            self._known = {*map(Case.bucket, saved.cases), *(each.kind for each in saved.calls)}
        return saved


def _add(by_kind: dict[str, Noted], new: Noted) -> None:
    if (old := by_kind.setdefault(new.kind, new)) is not new:
        old.count, old.total_size = old.count + new.count, old.total_size + new.total_size
        typical = min(old, new, key=lambda each: abs(each.size - old.total_size / old.count))
        old.call, old.size = typical.call, typical.size


def _kind(plan: Plan, args: Sequence[Any], in_backward: bool) -> str:
    """A hash that similar calls share.

    Sizes count by their powers of two. Floats, such as a falling learning rate, do not count.
    """

    def coarse(x: Any) -> object:
        if isinstance(x, torch.Tensor):
            return x.dtype, x.requires_grad, *map(next_power_of_2, x.shape)
        return next_power_of_2(abs(x)) if type(x) is int else float if type(x) is float else x

    parts = plan.name, in_backward, fingerprint(plan, with_sizes=False), *map(coarse, args)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
