"""How a workload's latest measurement differs from its earlier ones, and since which commit."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from .. import comparison
from ..comparison import Change
from ..results import Measurement, Run


class Point(NamedTuple):
    run: Run
    measurement: Measurement


@dataclass(frozen=True)
class History:
    """One workload on one kind of hardware. `alpha` is the level of each rank test."""

    earlier: list[Point]  # oldest first
    latest: Point
    alpha: float

    def change(self, old: Point, new: Point) -> Change:
        """On the clock that got slower, if one did. Wall time counts only on the same host."""
        key, threshold = new.measurement.key, comparison.usual_threshold(new.run)
        is_same_host = old.run.environment.cpu == new.run.environment.cpu
        found = comparison.between(old.measurement, new.measurement, key, threshold, self.alpha)
        changes = [each for each in found if each.clock != "wall" or is_same_host]
        regressions = [each for each in changes if each.is_regression]
        return (regressions or changes or [Change(key, "not compared")])[0]

    def is_fixed_since(self, old: Point) -> bool:
        """A fix is a right result from other code, on the same inputs if they were recorded."""
        then, now = old.measurement, self.latest.measurement
        is_right_now = now.ours.status == "ok" and then.shapes in ("", now.shapes)
        is_same_code = old.run.environment.ran_same_code(self.latest.run.environment)
        return then.is_broken and is_right_now and not is_same_code

    def baseline(self) -> int | None:
        """The index of the earlier point to compare with, unless the reader chooses one.

        A regression stands until it is undone, so that is the point from which the latest has lost
        the most. A noisy point may have been fast by luck, and is not taken for it. If there is no
        regression, it is the previous point at which tkernels ran.
        """
        tried = [i for i, point in enumerate(self.earlier) if point.measurement.was_tried]
        changes = {i: self.change(self.earlier[i], self.latest) for i in tried}
        losses = [
            (change.ratio or 0, i)
            for i, change in changes.items()
            if change.outcome == "broken"
            or (
                change.is_regression and not self.earlier[i].measurement.is_time_noisy(change.clock)
            )
        ]
        return max(losses)[1] if losses else max(tried, default=None)

    def onsets(self, baseline: int) -> list[Run]:
        """Where the regression from `earlier[baseline]` began, and each run that made it worse."""
        good, *later = [*self.earlier[baseline:], self.latest]
        outcome = self.change(good, self.latest).outcome
        bad: list[Point] = []
        for point in later:
            found = self.change(good, point).outcome
            is_right_again = outcome == "broken" and point.measurement.ours.status == "ok"
            if found == outcome:
                bad.append(point)
            elif is_right_again or found in ("same", "faster"):
                bad.clear()
        worse = [b for a, b in itertools.pairwise(bad) if self.change(a, b).outcome == "slower"]
        return [point.run for point in bad[:1] + worse]
