"""What became of each test of a stage: one line of JSON for each event, written as it happens."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

VERSION = 1
State = Literal["waiting", "started", "passed", "skipped", "failed"]


@dataclass
class Journal:
    """The last state of each selected test, with the reason for a skip or a failure."""

    entries: dict[str, tuple[State, str]] = field(default_factory=dict)

    def tests(self, *states: State) -> dict[str, str]:
        return {test: why for test, (state, why) in self.entries.items() if state in states}


def append(path: Path, state: State, tests: Sequence[str], why: str = "") -> None:
    line = json.dumps({"version": VERSION, "state": state, "tests": tests, "why": why})
    with path.open("a", encoding="utf-8") as file:
        file.write(f"\n{line}")  # the break comes first, in case a kill cut the last line short


def read(path: Path) -> Journal:
    """A failure stands, with its first traceback, whatever is later said of the same test."""
    journal = Journal()
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        with contextlib.suppress(json.JSONDecodeError):
            event = json.loads(line)
            for test in event["tests"]:
                if journal.entries.get(test, ("waiting", ""))[0] != "failed":
                    journal.entries[test] = event["state"], event["why"]
    return journal
