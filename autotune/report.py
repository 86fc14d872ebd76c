"""How much the configuration matters, and how far the heuristic and the table are from the best."""

import collections
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from tkernels.tuning import Config
from tkernels.tuning.gpus import INTERPRETER
from tkernels.tuning.search import Outcome
from tkernels.tuning.space import spell

from .cases import Case
from .compiling import IMPLAUSIBLE
from .results import CaseResult

TARGETS: dict[str, tuple[float, Callable[[CaseResult], Config]]] = {
    "heuristic": (1.10, lambda result: result.heuristic),
    "table": (1.02, lambda result: result.served),
}


def title(gpu: str, triton: str) -> str:
    label = " (not a GPU: these times say nothing about one)" if gpu == INTERPRETER.name else ""
    return f"{gpu}, Triton {triton}{label}"


def summary(measured: Sequence[CaseResult]) -> Iterator[str]:
    """A line for each space. Ratios are times over the best candidate's."""
    row = "{:<26}{:>6}{:>7}{:>9}{:>18}{:>11}{:>8}".format
    yield row("space", "cases", "timed", "dropped", "median candidate", "heuristic", "worst")
    for space, group in _by_space(measured).items():
        candidates, heuristic = _candidates(group), _heuristic(group)
        dropped = sum(not outcome.samples for result in group for outcome in result.screened)
        ratios = statistics.median(candidates), statistics.geometric_mean(heuristic), max(heuristic)
        yield row(space, len(group), len(candidates), dropped, *(f"{x:.2f}x" for x in ratios))
    for result in measured:
        yield from faults(result.subject.case, result.screened)


def faults(case: Case, outcomes: Sequence[Outcome]) -> Iterator[str]:
    """A line for each candidate that did not work, as against one that was pruned."""
    for outcome in outcomes:
        if outcome.failure and not outcome.failure.startswith(IMPLAUSIBLE):
            yield f"{case}: {spell(outcome.config)} failed: {outcome.failure}"


def verdict(measured: Sequence[CaseResult], swept: Collection[Case]) -> tuple[list[str], bool]:
    """The lines that judge a verification, and whether every case met both targets."""
    row = "{:<11}{:<9}{:>8}{:>11}{:>8}{:>8}  {}".format
    lines, met = [row("choice", "sizes", "target", "within", "mean", "worst", "worst case")], True
    for choice, (target, config_of) in TARGETS.items():
        for sizes in ("swept", "between"):
            ratios = {
                result.subject.case: result.slowdown(config_of(result))
                for result in measured
                if (result.subject.case in swept) == (sizes == "swept")
            }
            if not ratios:
                continue
            worst = max(ratios, key=ratios.__getitem__)
            met &= ratios[worst] <= target
            within = f"{sum(ratio <= target for ratio in ratios.values())} of {len(ratios)}"
            figures = (
                f"{x:.3f}x" for x in (statistics.geometric_mean(ratios.values()), ratios[worst])
            )
            lines.append(row(choice, sizes, f"{target:.2f}x", within, *figures, worst))
    return lines, met


def plot(measured: Sequence[CaseResult], heading: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter

    groups = _by_space(measured)
    figure = Figure(figsize=(11, 1.8 + 0.32 * len(groups)), layout="constrained")
    figure.suptitle(heading)
    spread, distance = figure.subplots(1, 2, sharey=True)
    for row, group in enumerate(groups.values()):
        candidates = _candidates(group)
        spread.scatter(candidates, [row] * len(candidates), 90, "0.3", marker="|", alpha=0.3)
        distance.scatter([100 * (x - 1) for x in _heuristic(group)], [row] * len(group), 22, "C0")
    spread.set(title="Every candidate", xlabel="time over the best candidate's")
    spread.set_xscale("log", base=2)
    spread.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
    spread.set_yticks(range(len(groups)), list(groups))
    spread.invert_yaxis()
    distance.set(title="The heuristic, on each case", xlabel="% slower than the best candidate")
    distance.axvline(100 * (TARGETS["heuristic"][0] - 1), color="C3", ls="--", label="target")
    distance.legend(loc="lower right")
    figure.savefig(path, dpi=130)


def _by_space(measured: Sequence[CaseResult]) -> dict[str, list[CaseResult]]:
    groups = collections.defaultdict(list)
    for result in measured:
        groups[result.subject.case.space].append(result)
    return dict(sorted(groups.items()))


def _candidates(group: Sequence[CaseResult]) -> list[float]:
    return [result.slowdown(config) for result in group for config in result.timed]


def _heuristic(group: Sequence[CaseResult]) -> list[float]:
    return [result.slowdown(result.heuristic) for result in group]
