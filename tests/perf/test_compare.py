"""Verdicts on real timings, kept in recorded/, and on made-up ones."""

import dataclasses
from pathlib import Path

import pytest

from perf.commands import main
from perf.comparison import compare
from perf.results import OURS, Timing
from tests.perf.samples import measurement, run, saved, timing

FIRST, SECOND, SLOWED = (
    Path(__file__).parent / "recorded" / f"{name}.json" for name in ("first", "second", "slowed")
)


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [(FIRST, FIRST, 0), (FIRST, SECOND, 0), (SECOND, FIRST, 0), (SLOWED, FIRST, 0)]
    + [(old, SLOWED, 1) for old in (FIRST, SECOND)],
    ids=lambda value: getattr(value, "stem", None),
)
def test_real_timings(old, new, status):
    assert main(["compare", str(old), str(new)]) == status


def outcomes(old, new):
    return {each.outcome for each in compare(run(measurement(*old)), run(measurement(*new)), 0.05)}


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (1.03, 2, "same"),
        (1.2, 2, "slower"),
        (0.8, 2, "faster"),
        (1.2, 2.4, "drift"),
        (1, 1, "same"),
    ],
)
def test_the_rivals_are_the_control(ours, theirs, expected):
    old, new = (timing(OURS, 1), timing("a", 2)), (timing(OURS, ours), timing("a", theirs))
    assert outcomes(old, new) == {expected}


def test_a_change_within_the_spread_is_no_verdict():
    old, new = (Timing(OURS, wall=[factor * x for x in range(1, 400)]) for factor in (1, 1.5))
    assert outcomes([old], [new]) == {"too noisy"}


def test_interrupted_rounds_do_not_hide_a_change():
    old, new = (
        Timing(OURS, wall=[factor * (3 if i % 3 == 0 else 1 + i / 1000) for i in range(30)])
        for factor in (1, 1.2)
    )
    assert outcomes([old], [new]) == {"slower"}


def test_a_run_that_was_mostly_interrupted_raises_no_alarm():
    old, new = (
        Timing(OURS, wall=[calm + i / 1000 if i % 3 == 0 else 3 + i / 10 for i in range(30)])
        for calm in (1, 1.4)
    )
    assert outcomes([old], [new]) == {"too noisy"}


def test_host_time_can_regress_alone():
    assert outcomes([timing(OURS, 1, wall=2)], [timing(OURS, 1, wall=3)]) == {"same", "slower"}


def test_a_workload_that_broke_is_a_regression(tmp_path):
    old = saved(tmp_path / "old.json", run(measurement()))
    new = saved(tmp_path / "new.json", run(measurement(Timing(OURS, "wrong"))))
    assert main(["compare", old, new]) == 1


def test_other_shapes_are_not_compared():
    grown = dataclasses.replace(measurement(timing(OURS, 9)), shapes="8x8")
    assert [x.outcome for x in compare(run(measurement()), run(grown), 0.05)] == ["not compared"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (run(measurement(), gpu="Made-up A100"), "different hardware: Made-up H100"),
        (run(measurement(), gpu=None), "different hardware"),
        (run(measurement(name="op/other")), "no workload in common"),
    ],
)
def test_refusals(tmp_path, capsys, other, message):
    files = saved(tmp_path / "old.json", run(measurement())), saved(tmp_path / "new.json", other)
    assert main(["compare", *files]) == 2
    assert message in capsys.readouterr().err


def test_a_truncated_or_absent_file_gets_one_line(tmp_path, capsys):
    (tmp_path / "cut.json").write_bytes(FIRST.read_bytes()[:900])
    for name, message in (("cut.json", "is truncated"), ("absent.json", "No such file")):
        assert main(["compare", str(FIRST), str(tmp_path / name)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert name in line
        assert message in line


@pytest.mark.parametrize(
    ("spread", "status", "verdict"), [(0.01, 0, "same"), (0.4, 3, "too noisy")]
)
def test_a_job_can_tell_noise_from_no_change(tmp_path, capsys, spread, status, verdict):
    samples = [1 + spread * step / 7 for step in range(-7, 8)]
    found = measurement(Timing(OURS, wall=samples), Timing("torch", wall=[2.0] * 15))
    paths = [saved(tmp_path / f"{day}.json", run(found, day=day)) for day in (1, 2)]
    assert main(["compare", *paths]) == 0
    assert main(["compare", *paths, "--strict"]) == status
    assert f": 1 {verdict}." in capsys.readouterr().out
