"""A cache and a folder of tables for each test, and entries to put in them."""

import dataclasses

import pytest
import torch

import tkernels
from tests.support import meta
from tkernels.tuning import lookup, provenance, store
from tkernels.tuning.entry import Entry
from tkernels.tuning.gpus import stand_in

GPU = stand_in(90).name


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache folder, which does not exist yet."""
    pytest.importorskip("triton")
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "TABLES", tmp_path / "tables")
    monkeypatch.setattr(store, "_warned", set())
    lookup.refresh()
    return tmp_path / "cache"


def choice_for(elements, dtype=torch.float32):
    with tkernels.testing.record(compile=False) as launches:
        tkernels.add(meta(elements, dtype=dtype), 1)
    return launches.plans[0].choices[0]


def entry(elements=4096, cols=512, num_warps=2, **changes):
    """A current entry of elementwise_flat, with made-up times."""
    kernels = ("tkernels.ops.elementwise.kernels.binary:binary_kernel",)
    made = Entry(
        GPU,
        "elementwise_flat",
        "float32",
        {"elements": elements},
        {"COLS": cols, "num_warps": num_warps},
        1.0,
        2.0,
        provenance.triton_version(),
        kernels,
        provenance.digest(kernels),
    )
    return dataclasses.replace(made, **changes)


def ship(*entries):
    store.merge(store.TABLES / store.file_name(entries[0].gpu), entries, Entry.identity)
