"""The log of a sweep: one line of JSON for each result, written as it arrives."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Plan
from tkernels.tuning import Config, files, provenance
from tkernels.tuning.calls import fingerprint
from tkernels.tuning.problem import TuningProblem
from tkernels.tuning.search import Outcome

from . import UsageError
from .cases import Case

PRUNE, SCREEN, RACE = "prune", "screen", "race"


@dataclass(frozen=True)
class Subject:
    """A case on one GPU model, with the code that ran. Results of two subjects never mix."""

    case: Case
    gpu: str
    arch: int | str
    multiprocessors: int
    triton: str
    kernels: tuple[str, ...]
    kernel_hash: str
    launch_hash: str = ""  # of the heuristic's plan; records from before it was kept have none

    @classmethod
    def of(cls, case: Case, plan: Plan) -> "Subject":
        kernels = provenance.kernels_of(plan)
        version, digest = provenance.triton_version(), provenance.digest(kernels)
        return cls(case, *plan.gpu, version, kernels, digest, fingerprint(plan))

    def without_launch(self) -> "Subject":
        return dataclasses.replace(self, launch_hash="")

    @property
    def problem(self) -> TuningProblem:
        return self.case.on(Gpu(self.gpu, self.arch, self.multiprocessors))


@dataclass(frozen=True)
class Record:
    subject: Subject
    stage: str
    outcomes: Sequence[Outcome]
    served: Config = field(default_factory=dict)  # in a verification: what look-up gave

    def __post_init__(self) -> None:
        samples = [sample for outcome in self.outcomes for sample in outcome.samples]
        if self.stage not in (PRUNE, SCREEN, RACE):
            raise files.FormatError(f"no such stage: {self.stage}")
        if not all(0 < sample < math.inf for sample in samples):
            raise files.FormatError("a time must be above 0")
        if self.stage != PRUNE and not all(each.samples or each.failure for each in self.outcomes):
            raise files.FormatError("an outcome must have samples or a failure")


def read(path: Path) -> list[Record]:
    return [record for _, record in _lines(path)]


@contextlib.contextmanager
def appending(path: Path) -> Iterator[tuple[list[Record], Callable[[Record], None]]]:
    """Yields the records so far, and the function that adds one to them and to the file."""
    with files.locked(path, seconds=0):
        lines = _lines(path)
        files.replace(path, "".join(f"{line}\n" for line, _ in lines))  # whole lines, in UTF-8
        records = [record for _, record in lines]
        with path.open("a", encoding="utf-8") as file:

            def append(record: Record) -> None:
                line = json.dumps({"format": files.FORMAT, **dataclasses.asdict(record)})
                print(line, file=file, flush=True)
                records.append(record)

            yield records, append


def _lines(path: Path) -> list[tuple[str, Record]]:
    """Every line with its record, but for a last one that a kill has cut short."""
    if not path.exists():
        return []
    parsed = []
    try:
        lines = files.read_text(path).splitlines(keepends=True)
    except UnicodeError as error:
        raise UsageError(f"{path}: not a sweep log ({error})") from None
    for number, line in enumerate(lines, 1):
        if not line.strip() or _is_torn(line):
            continue
        try:
            record = files.build(Record, files.parse(line), "record")
        except files.FormatError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None
        parsed.append((line.strip(), record))
    return parsed


def _is_torn(line: str) -> bool:
    opening = '{"format": '
    if line.endswith(("\n", "\r")) or not opening.startswith(line[: len(opening)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False
