import json
import multiprocessing
import os
import signal
from pathlib import Path
from unittest import mock

import filelock
import pytest

from tests.tuning.fixtures import GPU, choice_for, entry
from tkernels.tuning import TuningWarning, store
from tkernels.tuning.entry import Entry

# The children touch files only, so forking a process with threads is safe, and saves their imports.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(cache):
    store.save(entry())
    return cache / store.file_name(GPU)


def test_format_1_still_opens():
    """Every release must read this file. Add another for a new format; never edit it."""
    assert store.read(Path(__file__).with_name("format-1.json")) == [
        Entry(
            "Simulated GPU",
            "elementwise_flat",
            "float32",
            {"elements": 1024},
            {"COLS": 2048, "num_warps": 8},
            5.0,
            10.0,
            "3.6",
            ("tkernels.ops.elementwise.kernels:binary_kernel",),
            "0123456789abcdef",
        )
    ]


def test_the_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("TKERNELS_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert store.cache_folder() == tmp_path / ".cache" / "tkernels"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert store.cache_folder() == tmp_path / "xdg" / "tkernels"
    monkeypatch.setenv("TKERNELS_CACHE_DIR", "~/mine")
    assert store.cache_folder() == tmp_path / "mine"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_editors_save_them(path, encoding):
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert choice_for(4096).entry == entry()
    store.save(entry(64))
    assert store.read(path) == [entry(), entry(64)]


def test_saving_replaces_only_the_same_problem_and_keeps_unknown_fields(path):
    path.write_text(path.read_text().replace('"gpu"', '"note": "mine", "gpu"'))
    for each in (entry(triton="9.9"), entry(64), entry(64, 2048)):
        store.save(each)
    assert store.read(path) == [entry(), entry(triton="9.9"), entry(64, 2048)]
    assert json.loads(path.read_text())["entries"][0]["note"] == "mine"


DAMAGE = {
    "not valid JSON": lambda text: text[:-20],
    "not valid JSON .Expecting value": lambda text: "",
    "format 2 needs a newer tkernels": lambda text: text.replace('"format": 1', '"format": 2'),
    'expected an object with a "format"': lambda text: "[]",
    "entries must be a list": lambda text: '{"format": 1}',
    r"config.COLS must be int, got 512.0": lambda text: text.replace("512", "512.0"),
    "no tensor has the sizes elements=-1": lambda text: text.replace("4096", "-1"),
    r"entries\[0\].triton is missing": lambda text: text.replace('"triton"', '"t"'),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_one_warning_and_is_never_overwritten(path, cause):
    damaged = DAMAGE[cause](path.read_text())
    path.write_text(damaged)
    with pytest.warns(TuningWarning, match=cause) as caught:
        assert choice_for(4096).source == "heuristic"
    store.save(entry(64))
    assert choice_for(64).source == "cache"
    assert len(caught) == 1
    assert path.read_text() == damaged


@pytest.fixture(autouse=True)
def _no_further_warnings(recwarn):
    yield
    assert not [each for each in recwarn if each.category is TuningWarning]


def test_a_read_only_file_still_serves_and_is_left_alone(path):
    path.chmod(0o444)
    with pytest.warns(TuningWarning, match="Read-only"):
        store.save(entry(64))
    store.save(entry(128))
    assert [choice_for(n).source for n in (64, 128, 4096)] == ["cache"] * 3
    assert store.read(path) == [entry()]


def test_a_folder_that_cannot_be_made_is_one_warning(cache):
    cache.write_text("in the way")
    with pytest.warns(TuningWarning, match="cannot save"):
        store.save(entry())
    assert choice_for(4096).source == "cache"
    assert cache.read_text() == "in the way"


def test_a_file_system_without_locks_is_one_warning(monkeypatch):
    monkeypatch.setattr(filelock.FileLock, "acquire", mock.Mock(side_effect=NotImplementedError))
    with pytest.warns(TuningWarning, match="has no locks"):
        store.save(entry())
    assert choice_for(4096).source == "cache"


def test_eight_writers_at_once_lose_nothing(path):
    barrier = FORK.Barrier(8)

    def write(writer):
        barrier.wait()
        for n in range(5):
            store.save(entry(1 + 5 * writer + n))

    writers = [FORK.Process(target=write, args=(n,)) for n in range(8)]
    for process in writers:
        process.start()
    for process in writers:
        process.join()
    assert sorted(each.sizes["elements"] for each in store.read(path)) == [*range(1, 41), 4096]


def test_a_kill_in_mid_write_leaves_the_file_whole_and_unlocked(path):
    def die_writing():
        def die(descriptor):
            os.ftruncate(descriptor, 30)
            os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = die
        store.save(entry(64))

    process = FORK.Process(target=die_writing)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert store.read(path) == [entry()]
    store.save(entry(128))
    assert store.read(path) == [entry(), entry(128)]


def test_a_time_beyond_any_float_is_one_warning(path):
    store.save(entry())
    path.write_text(path.read_text().replace('"microseconds": 1.0', f'"microseconds": {10**400}'))
    with pytest.warns(TuningWarning, match="microseconds must be in range"):
        assert choice_for(4096).source == "heuristic"
