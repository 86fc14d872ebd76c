import types

import torch

import tkernels
from tests.tuning.fixtures import cache, entry, ship  # noqa: F401
from tkernels.cli import main
from tkernels.runtime import mode
from tkernels.tuning import store


def info(capsys, *options):
    assert main(["info", *options]) == 0
    return capsys.readouterr().out


def test_a_new_installation(capsys):
    text = info(capsys)
    assert f"tkernels {tkernels.__version__}\n" in text
    assert f"torch {torch.__version__}\n" in text
    assert f"Cache: {store.cache_folder()}\n  none\n" in text
    assert not store.cache_folder().exists()


def test_each_entry_is_shown_with_its_state(capsys):
    states = [
        (entry(1), "current"),
        (entry(2, triton="2.1"), "stale: timed with Triton 2.1"),
        (entry(3, kernel_hash="0"), "stale: the kernel has changed"),
        (entry(4, space="gone"), "stale: no such search space"),
        (entry(5, cols=7), "not in the search space"),
    ]
    for each, _ in states:
        store.save(each)
    text = info(capsys)
    for each, state in states:
        assert f"{each} [{state}]" in text


def test_timings_of_the_interpreter_are_labelled(capsys):
    store.save(entry(gpu="interpreter"))
    assert "say nothing about a GPU" in info(capsys)


def test_tables_are_counted_and_listed_on_request(capsys):
    ship(entry(1), entry(2), entry(3, triton="2.1"))
    assert "2 current; 1 stale: timed with Triton 2.1" in info(capsys)
    assert str(entry(1)) not in info(capsys)
    assert str(entry(1)) in info(capsys, "--all")
    assert "elementwise_flat: 11 candidates" in info(capsys, "--all")


def test_a_damaged_file_is_named_with_the_cause(capsys):
    store.cache_folder().mkdir()
    (store.cache_folder() / "gpu.json").write_text('{"format": 7}')
    assert "gpu.json: ignored: format 7 needs a newer tkernels" in info(capsys)


def test_each_gpu_is_listed_with_whether_it_has_a_table(capsys, monkeypatch):
    gpus = [types.SimpleNamespace(name=name, multi_processor_count=4) for name in ("A 1", "B")]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    ship(entry(gpu="A 1"))
    text = info(capsys)
    assert "GPU 0: A 1, 4 multiprocessors, a shipped table" in text
    assert "GPU 1: B, 4 multiprocessors, no shipped table" in text


def test_without_triton(capsys, monkeypatch):
    store.save(entry())
    monkeypatch.setattr(mode, "has_triton", lambda: False)
    text = info(capsys)
    assert "Triton is not installed" in text
    assert "1 unchecked without Triton" in text
