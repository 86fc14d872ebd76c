"""What a sweep or a prune is asked to do, and what it sends back as it goes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from tkernels.tuning.entry import Entry

from .cases import Case
from .log import Record


@dataclass(frozen=True)
class Order:
    cases: Sequence[Case]
    known: Sequence[Record]  # work that need not be done again
    deadline: float  # by `time.time`, which machines share
    timeout: float  # seconds for one candidate
    compilers: int  # processes; with none, a candidate is compiled when it is timed
    table: Sequence[Entry] | None = None  # to verify: what it serves joins each race

    @property
    def is_overdue(self) -> bool:
        return time.time() >= self.deadline


@dataclass(frozen=True)
class Finished:
    """No more will be done for a case in this run."""

    case: Case
    gpu: str
    summary: str
    failed: bool = False


Event = Record | Finished
