"""One verdict for each speed target, which the terminal, the dashboard and the docs all show."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from ..results import NOISY, Latest
from ..targets import Goal, Target, Verdict
from ..workload import Workload
from .tables import Row


class WholeTarget(NamedTuple):
    """One target, with the verdict on each of the workloads that it is set for."""

    goal: Goal
    target: Target
    parts: list[tuple[Workload, Verdict]]

    @property
    def outcome(self) -> str:
        """A target is met only if all its workloads meet it."""
        outcomes = {verdict.outcome for _, verdict in self.parts}
        return next(each for each in ("missed", "not measured", "met") if each in outcomes)

    @property
    def evidence(self) -> str:
        if len(self.parts) == 1:
            return self.parts[0][1].evidence
        counts = collections.Counter(
            NOISY if verdict.evidence == NOISY else verdict.outcome for _, verdict in self.parts
        )
        if [*counts] == [self.outcome]:
            return f"all {len(self.parts)} {self.outcome}"
        return ", ".join(f"{counts[outcome]} {outcome}" for outcome in sorted(counts))

    def row(self) -> Row:
        return {
            "Workloads": self.goal.subject,
            "Target": str(self.target),
            "Verdict": self.outcome,
            "Measured": self.evidence,
        }


def on_targets(workloads: Iterable[Workload], measured: Latest) -> list[WholeTarget]:
    """`workloads` must include those that were not timed, which leave their target open."""
    parts = collections.defaultdict(list)
    for workload in workloads:
        if goal := workload.goal:
            for target in goal.targets:
                verdict = goal.verdict(target, measured.get(workload.key))
                parts[goal, target].append((workload, verdict))
    return [WholeTarget(goal, target, each) for (goal, target), each in parts.items()]
