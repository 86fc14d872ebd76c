"""`export` and `report`, on logs with made-up times."""

import pytest

from autotune import log
from autotune.cases import Case
from tests.tuning.fixtures import GPU, choice_for, entry, ship
from tkernels.tuning import catalog, store
from tkernels.tuning.search import Outcome

HEURISTIC = {"COLS": 1024, "num_warps": 4}
A, B, C = [each for each in catalog.spaces()["elementwise_flat"].candidates() if each != HEURISTIC][
    :3
]


def write(autotune, elements, raced, screened=(), gpu=GPU):
    """Pairs of a configuration and its time. The heuristic takes 10 us."""
    like, case = entry(), Case("elementwise_flat", "float32", {"elements": elements})
    subject = log.Subject(case, gpu, 90, 132, like.triton, like.kernels, like.kernel_hash)
    raced = [Outcome(config, [time] * 3) for config, time in [(HEURISTIC, 10.0), *raced]]
    with log.appending(autotune.results / "sweep.jsonl") as (_, append):
        append(log.Record(subject, log.SCREEN, [*raced, *screened]))
        append(log.Record(subject, log.RACE, raced))


def shipped():
    return [each.config for each in store.shipped(GPU)]


def test_only_a_clear_win_in_the_race_enters_a_table(autotune):
    write(autotune, 2**10, [(A, 9.95)])
    write(autotune, 2**15, [(A, 9.0)], screened=[Outcome(B, [1.0])])
    assert autotune("export") == 0
    assert shipped() == [HEURISTIC, A]


def three_winners(autotune):
    write(autotune, 2**10, [(A, 8.0), (B, 9.0)])
    write(autotune, 2**15, [(B, 5.0)])
    write(autotune, 2**20, [(C, 7.0)])


def test_a_table_spends_its_departures_where_they_gain_most(autotune):
    three_winners(autotune)
    autotune("export")
    assert shipped() == [B, B, C]
    assert [choice_for(2**n).config for n in (10, 15, 20)] == [B, B, C]


def test_the_cache_gets_every_winner_and_keeps_what_it_had(autotune):
    store.save(entry(64))
    three_winners(autotune)
    assert autotune("export", "--cache") == 0
    assert [choice_for(2**n).config for n in (6, 10, 15, 20)] == [entry().config, A, B, C]
    assert not store.TABLES.exists()


def test_an_export_replaces_only_its_own_space_dtype_and_triton(autotune):
    others = [entry(dtype="float16"), entry(triton="2.1"), entry(space="elementwise_gathered")]
    ship(*others, entry())
    write(autotune, 64, [(B, 5.0)])
    autotune("export")
    assert store.shipped(GPU)[:-1] == others
    assert shipped()[-1] == B


def test_each_gpu_gets_its_own_table_and_the_interpreter_none(autotune, tmp_path):
    for gpu, config in (("GPU A", A), ("GPU B", B), ("interpreter", C)):
        write(autotune, 64, [(config, 5.0)], gpu=gpu)
    assert autotune("export", "--tables", tmp_path / "out") == 0
    assert "never exported" in autotune.out
    tables = {path.name: store.read(path)[0].config for path in (tmp_path / "out").iterdir()}
    assert tables == {"gpu-a.json": A, "gpu-b.json": B}


def test_a_table_of_a_newer_format_is_left_as_it_is(autotune):
    store.TABLES.mkdir()
    path = store.TABLES / store.file_name(GPU)
    path.write_text('{"format": 2}')
    write(autotune, 64, [])
    assert autotune("export") == 1
    assert "is left as it is: format 2 needs a newer tkernels" in autotune.err
    assert path.read_text() == '{"format": 2}'


def test_the_report_gives_the_spread_the_heuristics_distance_and_the_faults(autotune):
    image = pytest.importorskip("matplotlib.image")
    failed = [Outcome(B, failure="implausible: it spills"), Outcome(C, failure="crashed")]
    write(autotune, 2**10, [(A, 2.5)], failed)
    write(autotune, 2**15, [(A, 20.0)])
    assert autotune("report") == 0
    _, _, row, fault, plot, _ = autotune.out.splitlines()
    assert row.split() == ["elementwise_flat", "2", "4", "2", "1.50x", "2.00x", "4.00x"]
    assert fault.endswith("failed: crashed")
    assert image.imread(plot.removeprefix("Plot: ")).std() > 0
