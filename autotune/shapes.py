"""A shapes file: the cases that a program met, for sweeps, and its calls, to time or compile."""

from dataclasses import dataclass, field
from pathlib import Path

from tkernels.tuning import files, gpus
from tkernels.tuning.calls import StoredCall
from tkernels.tuning.search import one_line
from tkernels.tuning.space import UNTUNED

from . import UsageError
from .calls import sketch
from .cases import Case


@dataclass
class Noted:
    """Of `count` calls with like sizes, options and kernels, one that is near their mean size."""

    call: StoredCall
    count: int = 1
    in_backward: bool = False
    kind: str = ""  # a hash of what they share
    size: int = 0  # the elements of its tensors
    total_size: int = 0

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ValueError(f"count must be at least 1, got {self.count}")


@dataclass
class Shapes:
    cases: list[Case]
    calls: list[Noted] = field(default_factory=list)


def read(path: Path) -> Shapes:
    try:
        document = files.parse(files.read_bytes(path))
        cases = files.build(list[Case], document.get("cases"), "cases")
        calls = files.build(list[Noted], document.get("calls", []), "calls")
    except files.FormatError as error:
        raise UsageError(f"{path}: {error}") from None
    for case in cases:
        if objection := case.objection():
            raise UsageError(f"{path}: {case}: {objection}")
    return Shapes(list(dict.fromkeys(cases)), calls)


def write(path: Path, shapes: Shapes) -> None:
    earlier = files.parse(files.read_bytes(path)) if path.exists() else {}
    files.replace(path, files.listing(earlier | files.plain(shapes)))


def calls_in(path: Path) -> list[Noted]:
    """The calls in a shapes file, each checked to be one that this release can make.

    A file that has only cases gives the calls that a sweep would time for them.
    """
    shapes = read(path)
    try:
        calls = shapes.calls or [Noted(sketch(case).stored) for case in shapes.cases]
        for each in calls:
            each.call.plan(gpus.stand_in(90), **UNTUNED)
    except (ValueError, TypeError, RuntimeError, AttributeError, LookupError) as error:
        raise UsageError(f"{path} has a call that cannot be made: {one_line(error)}") from None
    if not calls:
        raise UsageError(f"{path} has no calls: the recorded script reached no kernel of tkernels")
    return calls
