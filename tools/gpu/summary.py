"""What the stages' own files say was done, and summary.txt."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from perf import documents, results
from tools.gpu import journal
from tools.gpu.progress import Progress
from tools.gpu.stages import Stage

_SHOWN = 10


@dataclass
class Tally:
    """What became of a stage's tests or workloads.

    `skipped` and `failed` give the reason for each.
    """

    passed: int = 0
    left: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    stopped: list[str] = field(default_factory=list)  # begun, and cut short

    @property
    def done(self) -> int:
        return self.passed + len(self.skipped) + len(self.failed)


def tally(stage: Stage, folder: Path) -> Tally:
    if stage.kind == "tests":
        tests = journal.read(folder / f"{stage.name}.jsonl").tests
        counts = len(tests("passed")), len(tests("waiting", "started"))
        failed = {test: _headline(traceback) for test, traceback in tests("failed").items()}
        return Tally(*counts, tests("skipped"), failed, list(tests("started")))
    if stage.kind == "benchmark" and (path := folder / f"{stage.name}.json").exists():
        run = documents.load(path, results.Run)
        failed = {each.key: each.ours.note for each in run.measurements if each.is_broken}
        return Tally(len(run.measurements) - len(failed), len(run.left_out), failed=failed)
    return Tally()


def text(stages: Sequence[Stage], progress: Progress, folder: Path) -> str:
    lines = [f"Commit {progress.commit} on {progress.machine}"]
    for stage in stages:
        status = progress.of(stage.name)
        time = f" in {status.seconds:.0f} s" if status.seconds else ""
        lines.append(f"{stage.name}: {status.outcome}{time}")
        lines += (f"    {line:.240}" for line in _details(tally(stage, folder)))
    return "\n".join([*lines, ""])


def _details(found: Tally) -> Iterator[str]:
    if found.done or found.left:
        counts = found.passed, len(found.failed), len(found.skipped), found.left
        yield "{} passed, {} failed, {} skipped, {} left".format(*counts)
    for name, why in list(found.failed.items())[:_SHOWN]:
        yield f"FAILED {name}: {why}"
    if len(found.failed) > _SHOWN:
        yield f"and {len(found.failed) - _SHOWN} more, in the log"
    for why, count in collections.Counter(found.skipped.values()).most_common(_SHOWN):
        yield f"{count} skipped: {why}"
    for name in found.stopped[:_SHOWN]:
        yield f"stopped during {name}"


def _headline(traceback: str) -> str:
    """The first line of a traceback's exception, which pytest marks with an E."""
    lines = traceback.splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
