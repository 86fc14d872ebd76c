"""Notes the cases that a user's program meets, so that a sweep can cover just those."""

import contextlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from autotune import UsageError, cases
from autotune.cases import Case
from tkernels.runtime import mode
from tkernels.tuning import catalog, files, gpus


@contextlib.contextmanager
def recording(path: Path) -> Iterator[None]:
    """Add to the shapes file at `path` as the calls come. Several processes may share it."""
    path = path.resolve()
    _add(path, [])  # a long run is not the way to learn that this fails
    with mode.use(_Recording(path), inherited=True):
        try:
            yield
        finally:
            print(f"{len(_add(path, []))} cases are in {path}", file=sys.stderr)


def run_script(script: Path, arguments: Sequence[str], path: Path) -> None:
    if not script.is_file():
        raise UsageError(f"{script}: no such script")
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    with recording(path):
        runpy.run_path(str(script), run_name="__main__")


class _Recording:
    """An observer. Calls on CPU tensors are planned too, as for a GPU."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buckets: set[Case] = set()

    def notice(self, planner: mode.Planner, device: torch.device, args: tuple[Any, ...]) -> None:
        for case in map(Case.of, planner(gpus.target_for(device).gpu).choices):
            if case.objection() is None and _bucket(case) not in self._buckets:
                self._buckets.update(map(_bucket, _add(self._path, [case])))


def _add(path: Path, new: Sequence[Case]) -> list[Case]:
    """A bucket keeps the first case that came. Returns all that the file holds."""
    with files.locked(path):
        known = cases.read(path) if path.exists() else []
        buckets = set(map(_bucket, known))
        added = [case for case in new if _bucket(case) not in buckets]
        if added or not path.exists():
            cases.write(path, [*known, *added])
    return [*known, *added]


def _bucket(case: Case) -> Case:
    bucket = catalog.spaces()[case.space].bucket
    return Case(case.space, case.dtype, {name: bucket(n) for name, n in case.sizes.items()})
