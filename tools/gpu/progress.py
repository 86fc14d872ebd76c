"""How far the stages have come, and on what."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

FILE = "progress.json"
Outcome = Literal["not started", "unfinished", "passed", "failed", "timed out"]


@dataclass
class Status:
    outcome: Outcome = "not started"
    seconds: float = 0.0  # over all calls

    @property
    def is_open(self) -> bool:
        return self.outcome in ("not started", "unfinished")


@dataclass
class Progress:
    """The stages' progress.

    It is valid only for the code with this `fingerprint`, on a `machine` of this description.
    """

    FORMAT: ClassVar[str] = "tkernels GPU progress"
    VERSION: ClassVar[int] = 1

    commit: str
    fingerprint: str
    machine: str
    stages: dict[str, Status] = field(default_factory=dict)

    def of(self, stage: str) -> Status:
        return self.stages.setdefault(stage, Status())

    @property
    def seconds(self) -> float:
        return sum(status.seconds for status in self.stages.values())
