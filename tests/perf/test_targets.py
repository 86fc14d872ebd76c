import pytest

from perf.report import verdicts
from perf.results import OURS, Timing
from perf.targets import Goal, Leaner, Share, Speedup
from tests.perf.samples import measurement, noisy, run, timing, workload

CEILING = 1e7  # at which the samples' 1,000 bytes take 1e-4


def outcome(target, *timings, **environment):
    found = measurement(*timings)
    return Goal("", (target,)).verdict(target, (run(found, **environment), found)).outcome


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (1e-3, 3.1e-3, "met"),
        (1e-3, 2.9e-3, "missed"),
        (1.1e-4, 1.2e-4, "met"),  # 91% of the ceiling
        (1.1e-4, 1.0e-4, "missed"),  # as near it, but slower than the rival
        (1.2e-4, 1.3e-4, "missed"),  # 83%
    ],
)
def test_a_speedup_or_the_ceiling(ours, theirs, expected):
    timings = timing(OURS, ours), timing("torch", theirs)
    assert outcome(Speedup(3, ("torch",)), *timings, ceiling=CEILING) == expected


def test_the_best_of_the_named_rivals_counts_and_all_must_have_run():
    target, ours, slow = Speedup(3, ("a", "b")), timing(OURS, 1), timing("a", 9)
    assert outcome(target, ours, slow, timing("b", 4)) == "met"
    assert outcome(target, ours, slow, timing("b", 2)) == "missed"
    assert outcome(target, ours, slow, Timing("b", "missing")) == "not measured"
    assert outcome(target, ours, slow) == "not measured"


def test_a_graph_is_not_compared_with_a_time_that_includes_the_host():
    ours, theirs = timing(OURS, 1, wall=5), timing("a", 10, timer="events")
    assert outcome(Speedup(3, ("a",)), ours, theirs) == "missed"


def test_a_speedup_is_taken_round_by_round():
    ours, theirs = Timing(OURS, wall=[3, 3, 3, 4, 4]), Timing("a", wall=[6, 6, 8, 8, 8])
    assert outcome(Speedup(2.5, ("a",), "wall"), ours, theirs) == "missed"  # the medians: 2.67x


@pytest.mark.parametrize(
    ("target", "timings"),
    [
        (Speedup(3, ("a",)), (noisy(OURS, 1), timing("a", 9))),
        (Speedup(3, ("a",)), (timing(OURS, 1), noisy("a", 2))),
        (Speedup(3, ("a",)), (noisy(OURS, 1), noisy("a", 9))),  # though every ratio is 9
        (Speedup(3, ("a", "b")), (timing(OURS, 1), timing("a", 9), noisy("b", 9))),
        (Share(0.5), (noisy(OURS, 1e-4),)),
    ],
)
def test_noise_neither_meets_nor_misses_a_target(target, timings):
    assert outcome(target, *timings, ceiling=CEILING) == "not measured"


def test_shares_and_memory():
    assert outcome(Share(0.5), timing(OURS, 1.9e-4), ceiling=CEILING) == "met"
    assert outcome(Share(0.5), timing(OURS, 2.1e-4), ceiling=CEILING) == "missed"
    theirs = timing("a", 1, peak_bytes=300)
    assert outcome(Leaner(3, "a"), timing(OURS, 1, peak_bytes=100), theirs) == "met"
    assert outcome(Leaner(3, "a"), timing(OURS, 1, peak_bytes=101), theirs) == "missed"


def test_the_cpu_path_meets_no_gpu_target():
    assert outcome(Speedup(3, ("a",)), timing(OURS, 1), timing("a", 9), gpu=None) == "not measured"


def test_a_wrong_result_misses():
    assert outcome(Share(0.1), Timing(OURS, "wrong")) == "missed"


@pytest.mark.parametrize(("other", "expected"), [(9, "met"), (2, "missed"), (None, "not measured")])
def test_a_target_is_met_only_by_all_its_workloads(other, expected):
    goal = Goal("", (Speedup(3, ("a",)),))
    found = [
        measurement(timing(OURS, 1), timing("a", seconds), size=size)
        for size, seconds in enumerate((9, other))
        if seconds
    ]
    measured = {each.key: (run(), each) for each in found}
    judged = verdicts.on_targets([workload(size=size, goal=goal) for size in (0, 1)], measured)
    assert [each.outcome for each in judged] == [expected]
