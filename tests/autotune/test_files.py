"""Logs, shapes files and arguments, as people get them wrong."""

import shutil
import sys
from pathlib import Path

import pytest

from autotune import cli, log, shapes
from autotune.cases import Case
from tests.autotune.benches import shapes_file
from tkernels.tuning.search import Outcome

HERE = Path(__file__).parent
CASE = Case("elementwise_flat", "float32", {"elements": 1024})


@pytest.fixture
def path(autotune):
    autotune.results.mkdir()
    return Path(shutil.copy(HERE / "log-format-1.jsonl", autotune.results / "sweep.jsonl"))


def test_format_1_still_opens():
    """Every release must read these files. Add others for a new format; never edit them."""
    assert shapes.read(HERE / "shapes-format-1.json").cases == [CASE]
    screen, race = log.read(HERE / "log-format-1.jsonl")
    assert (screen.subject.case, screen.subject.gpu) == (CASE, "Simulated GPU")
    assert screen.outcomes == [Outcome({"COLS": 512, "num_warps": 2}, [], "crashed")]
    assert race.outcomes == [Outcome({"COLS": 1024, "num_warps": 4}, [10.0, 11.0])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_log_as_editors_save_it_can_be_added_to(path, encoding):
    records = log.read(path)
    path.write_text(path.read_text().replace("\n", "\n\n").strip(), encoding, newline="\r\n")
    with log.appending(path) as (_, append):
        append(records[0])
    assert log.read(path) == [*records, records[0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "line 1: format 2 needs a newer tkernels"),
        ('"stage": "screen"', '"stage": ', "line 1: not valid JSON"),
        ('"race"', '"final"', "line 2: no such stage: final"),
        ("11.0", "0", "line 2: a time must be above 0"),
        ("11.0", "NaN", "line 2: a time must be above 0"),
        ("11.0", '"11"', 'line 2: record.outcomes[0].samples[1] must be float, got "11"'),
        ("10.0, 11.0", "", "line 2: an outcome must have samples or a failure"),
    ],
)
def test_a_damaged_log_is_named_by_line_and_left_as_it_is(autotune, path, old, new, message):
    damaged = path.read_text().replace(old, new)
    path.write_text(damaged)
    for command in ("sweep", "verify", "report", "export"):
        assert autotune(command) == 1
        assert message in autotune.err
    assert path.read_text() == damaged


@pytest.mark.parametrize(
    ("size", "fields", "message"),
    [
        (8, {"space": "flat"}, "the space must be one of iou_rows, "),
        (8, {"dtype": "half"}, "the dtype must be the full name"),
        (8, {"space": "iou_rows"}, "the sizes must be rows and cols, above 0"),
        (0, {}, "the sizes must be elements, above 0"),
        ("8", {}, 'cases[0].sizes.elements must be int, got "8"'),
    ],
)
def test_a_bad_case_is_refused_before_any_work(autotune, tmp_path, size, fields, message):
    assert autotune("sweep", "--shapes", shapes_file(tmp_path / "shapes.json", size, **fields)) == 1
    assert message in autotune.err
    assert not autotune.results.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["report"], "run `sweep` first"),
        (["export"], "run `sweep` first"),
        (["verify"], "run `sweep` first"),
        (["sweep", "--shapes", "missing.json"], "missing.json: No such file"),
        (["prune", "--dtypes", "int3"], "the grid has no case of those spaces and dtypes"),
        (["sweep", "--ray"], "pip install 'tkernels[ray]'"),
    ],
)
def test_something_missing_is_one_line(autotune, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert autotune(*arguments) == 1
    assert message in autotune.err
    assert autotune.err.count("\n") == 1


@pytest.mark.parametrize(
    "option", ["--budget=0", "--budget=nan", "--timeout=1m", "--jobs=-1", "--arch=hopper"]
)
def test_a_bad_option_is_refused(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["prune", option])
    assert "expected" in capsys.readouterr().err
