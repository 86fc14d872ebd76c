"""Notes the cases that a user's program meets, so that a sweep can cover just those."""

import contextlib
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from autotune import UsageError, cases
from autotune.cases import Case
from tkernels.runtime import mode
from tkernels.tuning import catalog, gpus
from tkernels.tuning.layer import Layer


@contextlib.contextmanager
def recording(path: Path) -> Iterator[None]:
    """Add to the shapes file at `path`, one case for each bucket, however the block ends."""
    known = cases.read(path) if path.exists() else []
    cases.write(path, known)  # a long run is not the way to learn that this fails
    with mode.use(_Recording(known)) as active:
        try:
            yield
        finally:
            cases.write(path, active.cases.values())
            print(f"{len(active.cases)} cases are in {path}", file=sys.stderr)


def run_script(script: Path, arguments: Sequence[str], path: Path) -> None:
    if not script.is_file():
        raise UsageError(f"{script}: no such script")
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    with recording(path.resolve()):
        runpy.run_path(str(script), run_name="__main__")


class _Recording(Layer):
    """Calls run as they always do. Those on CPU tensors are planned too, as for a GPU."""

    def __init__(self, known: Sequence[Case]) -> None:
        super().__init__()
        self.cases: dict[Case, Case] = {}
        for case in known:
            self.cases.setdefault(_bucket(case), case)

    def notice(self, planner: mode.Planner, device: torch.device) -> None:
        super().notice(planner, device)
        for case in map(Case.of, planner(gpus.target_for(self, device).gpu).choices):
            if case.objection() is None:
                self.cases.setdefault(_bucket(case), case)


def _bucket(case: Case) -> Case:
    bucket = catalog.spaces()[case.space].bucket
    return Case(case.space, case.dtype, {name: bucket(n) for name, n in case.sizes.items()})
