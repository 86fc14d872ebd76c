"""`retune` and `merge`."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import tkernels
from autotune import cli
from tests.autotune.benches import FLAT, SimulatedBench, shapes_file
from tests.tuning.fixtures import entry
from tests.tuning.simulated import FAVOURITE, NAME, simulated
from tkernels.tuning import store
from tkernels.tuning.entry import Entry

pytestmark = pytest.mark.filterwarnings("error::tkernels.tuning.TuningWarning")


def test_one_command_tunes_the_stale_problems_again(autotune):
    current = entry(8, gpu=NAME)
    for each in (
        current,
        entry(100, gpu=NAME, triton="2.1"),
        entry(900, gpu=NAME, kernel_hash="0"),
    ):
        store.save(each)
    assert autotune("retune", bench=SimulatedBench()) == 0
    assert "2 of 2 are tuned again" in autotune.out
    with simulated():
        choices = [
            tkernels.explain(tkernels.add, torch.ones(n), 1).choices[0] for n in (8, 100, 900)
        ]
    assert [each.config for each in choices] == [current.config, FAVOURITE, FAVOURITE]
    assert autotune("retune", bench=SimulatedBench()) == 0
    assert "no stale entry" in autotune.out


def test_the_interpreters_entries_are_tuned_again_only_if_asked(autotune):
    store.save(entry(8, gpu="interpreter", triton="2.1"))
    assert autotune("retune", "--interpret") == 0
    assert "1 of 1 are tuned again" in autotune.out


def test_a_log_of_other_launch_code_is_swept_again_and_not_exported(autotune, tmp_path):
    sweep = "sweep", *FLAT, "--shapes", shapes_file(tmp_path / "shapes.json", 64)
    assert autotune(*sweep, bench=SimulatedBench()) == 0
    log = autotune.results / "sweep.jsonl"
    log.write_text(log.read_text().replace('"launch_hash": "', '"launch_hash": "other'))
    assert autotune("export", "--cache") == 1
    assert "no finished results" in autotune.err
    assert autotune(*sweep, bench=SimulatedBench()) == 0
    assert "done earlier" not in autotune.out


def written(folder, *entries):
    for each in entries:
        store.merge(folder / store.file_name(each.gpu), [each], Entry.identity)
    return str(folder)


def test_merging_keeps_the_better_of_two(cache, tmp_path):
    mine = [entry(1), entry(2), entry(4, kernel_hash="0"), entry(8, untried=3)]
    faster, slower = (
        dataclasses.replace(x, microseconds=t) for x, t in zip(mine, (0.5, 1.5), strict=False)
    )
    theirs = [faster, slower, entry(4, microseconds=2.0), entry(8, microseconds=2.0), entry(16)]
    written(cache, *mine)
    others = written(tmp_path / "a", *theirs), written(tmp_path / "b", entry(gpu="Other"))
    assert cli.main(["merge", *others]) == 0
    found = sorted(store.cached(mine[0].gpu), key=lambda each: each.sizes["elements"])
    assert found == [faster, mine[1], *theirs[2:]]
    assert store.cached("Other") == [entry(gpu="Other")]


def test_merging_keeps_fields_that_it_does_not_know(cache, tmp_path):
    def annotated(folder, each, **fields):
        path = Path(written(folder, each), store.file_name(each.gpu))
        document = json.loads(path.read_text()) | fields
        document["entries"][0]["driver"] = {"of": folder.name}
        path.write_text(json.dumps(document))
        return path

    mine = annotated(cache, entry(1), owner="me")
    theirs = annotated(tmp_path / "node", entry(2), owner="them", racks=[7])
    assert cli.main(["merge", str(theirs)]) == 0
    store.save(entry(4))
    document = json.loads(mine.read_text())
    assert (document["owner"], document["racks"]) == ("me", [7])
    drivers = [each.get("driver") for each in document["entries"]]
    assert drivers == [{"of": cache.name}, {"of": "node"}, None]


@pytest.mark.parametrize("text", ["{", json.dumps({"format": 9}), None])
def test_one_bad_source_and_nothing_is_merged(cache, tmp_path, capsys, text):
    (bad := tmp_path / "bad").mkdir()
    if text:
        (bad / "x.json").write_text(text)
    assert cli.main(["merge", written(tmp_path / "good", entry()), str(bad)]) == 1
    assert str(bad) in capsys.readouterr().err
    assert not cache.exists()
