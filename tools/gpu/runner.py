"""One call: runs stages until the deadline, and saves as it goes."""

import contextlib
import os
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from perf import documents
from perf.timing.commit import ROOT
from tkernels.tuning import files
from tools.gpu import folder, process, summary
from tools.gpu.progress import FILE, Outcome, Progress
from tools.gpu.stages import STAGES, Stage

SHORTEST_TURN = 20.0
"""Seconds. A shorter turn would be spent importing torch."""

COMMAND_LIMIT = 470.0
"""Seconds. A command that cannot carry on, and has not ended by then, is taken to hang."""

SAVE_EVERY = 10.0
_NO_TESTS_COLLECTED = 5  # pytest's exit status


@dataclass
class Runner:
    """Works in `work`. `results` gets the archive, and the files that match `loose`."""

    stages: Sequence[Stage]
    progress: Progress
    work: Path
    results: Path
    loose: Sequence[str]
    deadline: float  # on the clock of `time.monotonic`
    rehearse: bool = False
    signal: int = 0  # set by a signal handler, to stop the call

    def run_to_the_end(self) -> None:
        for stage in self.stages:
            self._advance(stage, float("inf"))

    def run_within_budgets(self) -> None:
        """Each stage gets its budget. What they leave then goes to the unfinished, in order."""
        for stage in self.stages:
            own = stage.budget - self.progress.of(stage.name).seconds
            self._advance(stage, min(own, self.budget_left))
        for stage in self.stages:
            self._advance(stage, self.budget_left)

    @property
    def budget_left(self) -> float:
        return sum(stage.budget - self.progress.of(stage.name).seconds for stage in self.stages)

    def forget(self, name: str) -> None:
        self.progress.stages.pop(name, None)
        for path in self.work.glob(f"{name}.*"):
            path.unlink()

    def summary(self) -> str:
        """The summary of this call's stages, and of any others that earlier calls ran."""
        earlier = [x for x in STAGES.values() if self.progress.of(x.name).seconds]
        shown = [*self.stages, *(stage for stage in earlier if stage not in self.stages)]
        return summary.text(shown, self.progress, self.work)

    def save(self) -> None:
        documents.save(self.work / FILE, self.progress)
        files.replace(self.work / "summary.txt", self.summary())
        folder.pack(self.work, self.results / folder.ARCHIVE)
        folder.copy_newer(self.work, self.results, self.loose)

    def _advance(self, stage: Stage, seconds: float) -> None:
        end = min(time.monotonic() + seconds, self.deadline)
        while self.progress.of(stage.name).is_open and not self.signal:
            if (left := end - time.monotonic()) < SHORTEST_TURN:
                return
            if not self._turn(stage, min(left, COMMAND_LIMIT) if stage.kind == "command" else left):
                return

    def _turn(self, stage: Stage, seconds: float) -> bool:
        """Returns whether the process died with work left and some done, so another may follow."""
        for reader in STAGES.values():
            if reader.reads == stage.name:
                self.forget(reader.name)
        status, log = self.progress.of(stage.name), self.work / f"{stage.name}.log"
        print(f"{stage.name}: running for at most {seconds:.0f} s", flush=True)
        before, status.outcome = summary.tally(stage, self.work), "unfinished"
        code = self._wait(stage, seconds, log)
        after = summary.tally(stage, self.work)
        status.outcome = _outcome(stage, code, before, after)
        if code is None and stage.kind == "command" and seconds >= COMMAND_LIMIT:
            status.outcome = "unfinished" if self.signal else "timed out"
        self.save()
        print(*log.read_text(errors="replace").splitlines()[-15:], sep="\n")
        print(f"{stage.name}: {status.outcome}\n", flush=True)
        return bool(code) and status.is_open

    def _wait(self, stage: Stage, seconds: float, log: Path) -> int | None:
        """The exit status, or None if it had to be stopped."""
        status = self.progress.of(stage.name)
        earlier, start = status.seconds, time.monotonic()
        saved = start
        with process.running(self._arguments(stage, seconds), log) as child:
            while child.returncode is None and not self.signal:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.1)
                now = time.monotonic()
                status.seconds = earlier + now - start
                if now >= start + seconds:
                    break
                if now >= saved + SAVE_EVERY:
                    self.save()
                    saved = time.monotonic()
            return child.poll()

    def _arguments(self, stage: Stage, seconds: float) -> list[str]:
        work = os.path.relpath(self.work, ROOT)  # benchmark results record their command line
        arguments = [each.replace("{results}", work) for each in stage.arguments]
        if stage.kind == "benchmark":  # it stops itself a little early, to print its tables
            minutes = max(seconds - 10, seconds / 2) / 60
            arguments += ["--minutes", f"{minutes:.2f}", "--commit", self.progress.commit]
        if stage.kind == "tuning" and not self.rehearse:
            arguments.append("--require-gpu")
        return [*arguments, *(stage.rehearsal if self.rehearse else ())]


def _outcome(
    stage: Stage, code: int | None, before: summary.Tally, after: summary.Tally
) -> Outcome:
    if code is None:
        return "unfinished"
    if after.left:  # it stopped itself or died; dying again and again must not fill the call
        return "unfinished" if code == 0 or after.done > before.done else "failed"
    if stage.kind == "tests" and code == _NO_TESTS_COLLECTED and after.done:
        code = 0  # an earlier turn settled them all, and was stopped before it could end
    return "failed" if code or after.failed else "passed"
