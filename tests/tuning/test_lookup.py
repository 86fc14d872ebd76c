import subprocess
import sys
import types

import pytest
import torch

import tkernels
from tests.support import meta, meta_indices
from tests.tuning.fixtures import choice_for, entry, ship
from tkernels.ops.elementwise.configs import FLAT, ROWS
from tkernels.tuning import TuningWarning, lookup, provenance, store
from tkernels.tuning.gpus import stand_in


def found(elements):
    choice = choice_for(elements)
    return choice.source, choice.config["COLS"]


def test_order_is_cache_table_nearest_heuristic():
    assert found(4096) == ("heuristic", 1024)
    ship(entry(16_384, 2048, 4))
    assert found(4096) == ("nearest", 2048)
    ship(entry(4000, 512))
    assert found(4096) == ("table", 512)
    store.save(entry(3000, 4096, 8))
    assert found(4096) == ("cache", 4096)


def test_an_entry_serves_its_bucket_and_three_doublings():
    ship(entry(4096))
    sources = {n: found(n)[0] for n in (511, 512, 2048, 2049, 4096, 4097, 32_768, 32_769)}
    assert list(sources.values()) == [
        *("heuristic", "nearest", "nearest", "table"),
        *("table", "nearest", "nearest", "heuristic"),
    ]


def test_the_nearest_of_two_is_taken():
    ship(entry(2**12, 512), entry(2**17, 2048, 4))
    assert [found(2**14), found(2**15)] == [("nearest", 512), ("nearest", 2048)]


def test_an_entry_does_not_cross_a_line_that_the_heuristic_draws():
    config = {"BLOCK": 32, "num_warps": 1}
    ship(entry(space="bidding", sizes={"rows": 8, "cols": 256}, config=config))
    with tkernels.testing.record(compile=False) as launches:
        for cols in (100, 257):
            tkernels.bipartite_match(meta(8, cols))
    assert [plan.choices[0].source for plan in launches.plans] == ["nearest", "heuristic"]


@pytest.mark.parametrize(
    "other",
    [{"dtype": "float16"}, {"space": "elementwise_gathered"}, {"sizes": {"items": 4096}}],
    ids=str,
)
def test_entries_of_other_problems_are_not_used(other):
    store.save(entry(**other))
    assert found(4096) == ("heuristic", 1024)


def test_a_file_copied_from_another_gpu_is_not_used(cache):
    store.save(entry(gpu="interpreter"))
    (cache / "interpreter.json").rename(cache / store.file_name(entry().gpu))
    assert found(4096) == ("heuristic", 1024)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"triton": "2.1"}, "timed with Triton 2.1"),
        ({"kernel_hash": "0" * 16}, "the kernel has changed"),
        ({"kernels": ("tkernels.ops.gone:kernel",)}, "the kernel has changed"),
    ],
)
def test_a_stale_entry_is_passed_over_with_the_reason(change, reason):
    store.save(entry(**change))
    with pytest.warns(TuningWarning, match=f"{reason}.*tkernels autotune retune") as told:
        choice, _ = choice_for(4096), choice_for(4000)
    assert (choice.source, len(told)) == ("heuristic", 1)
    assert choice.passed_over == (f"COLS=512 num_warps=2 (stale: {reason})",)
    assert found(8192) == ("heuristic", 1024)


@pytest.mark.filterwarnings("error::tkernels.tuning.TuningWarning")
def test_nobody_is_told_of_a_stale_table_or_of_an_entry_that_was_tuned_again():
    ship(entry(2**20, triton="2.1"))
    store.save(entry(triton="2.1"))
    store.save(entry(4000, 2048, 4))
    assert found(4096) == ("cache", 2048)


def test_a_sum_into_one_slot_settles_nothing_for_other_scatters():
    def choice(fn, slots):
        return tkernels.explain(fn, meta(4096, 16), meta_indices(4096), 0, slots).choices[0]

    tuned = choice(tkernels.scatter, 1)
    config = tuned.space.candidates()[0]
    store.save(entry(space=tuned.space.name, sizes=tuned.sizes, config=config))
    assert choice(tkernels.scatter, 2).source == "cache"
    others = [
        choice(fn, slots)
        for fn in (tkernels.scatter, tkernels.scatter_max, tkernels.scatter_softmax)
        for slots in (1, 1000, 10_000)
    ][1:]
    assert [each.source for each in others] == ["heuristic"] * 8
    assert len({each.space for each in others}) == 8


def test_a_file_cannot_have_a_module_imported():
    store.save(entry(kernels=("this:s",)))
    assert found(4096)[0] == "heuristic"
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    "config", [{"COLS": 1000, "num_warps": 4}, {"COLS": 512}, {"COLS": 8192, "num_warps": 2}]
)
def test_a_configuration_outside_the_space_is_one_warning(config):
    store.save(entry(config=config))
    with pytest.warns(TuningWarning, match="not in the search space") as caught:
        assert [found(4096), found(4000)] == [("heuristic", 1024)] * 2
    assert len(caught) == 1


def test_a_forced_configuration_beats_the_cache():
    store.save(entry())
    forced = {"COLS": 2048, "num_warps": 8}
    with tkernels.testing.record(configs={"elementwise_flat": forced}, compile=False) as launches:
        tkernels.add(meta(4096), 1)
    assert launches.plans[0].choices[0].config == forced


def configured(space, *sizes):
    """What a call on its way to a GPU gets."""
    call = types.SimpleNamespace(overrides=None, gpu=stand_in(90))
    return lookup.configure(call, space, torch.float32, *sizes)


def test_ordinary_calls_get_the_configuration_that_explain_shows():
    candidates = ROWS.candidates()
    for number, (rows, cols) in enumerate((2 ** (4 + 9 * torch.rand(24, 2))).long().tolist()):
        sizes, config = {"rows": rows, "cols": cols}, candidates[number % 3]
        (ship if number % 4 else store.save)(entry(space=ROWS.name, sizes=sizes, config=config))
    lookup.refresh()
    sources = set()
    for rows, cols in (4 * (2 ** (2 + 11 * torch.rand(300, 2))).long()).tolist():
        with tkernels.testing.record(compile=False) as launches:
            tkernels.add(meta(rows, cols), meta(cols))
        (choice,) = launches.plans[0].choices
        assert configured(ROWS, rows, cols) == choice.config
        sources.add(choice.source)
    assert sources == {"cache", "table", "nearest", "heuristic"}


def test_ordinary_calls_look_at_the_files_once_a_second(monkeypatch):
    monkeypatch.setattr(lookup, "monotonic", lambda: now)
    now = 0.0
    assert configured(FLAT, 4096)["COLS"] == 1024
    store.save(entry())  # as another process would
    now += lookup.RECHECK_SECONDS / 2
    assert configured(FLAT, 4096)["COLS"] == 1024
    now += lookup.RECHECK_SECONDS
    assert configured(FLAT, 4096)["COLS"] == 512


def test_a_new_size_reads_no_file_that_has_not_changed(monkeypatch):
    ship(entry())
    assert found(4096) == ("table", 512)
    monkeypatch.delattr(store, "shipped")
    assert found(4000) == ("table", 512)


def test_a_table_with_a_new_winner_for_every_size_adds_two_forms():
    space = choice_for(1).space
    ship(*(entry(4**n, config=config) for n, config in enumerate(space.candidates(), 1)))
    with tkernels.testing.record(compile=False) as launches:
        for n in range(1, 30):
            tkernels.add(meta(2**n + 1), 1)
    assert len({each.launch.signature for each in launches}) == 1 + space.departures


def test_the_hash_follows_device_functions_and_ignores_prose(monkeypatch):
    from tkernels.runtime.kernels import divide

    def digest_with(old, new):
        assert old in divide.src
        with monkeypatch.context() as patch:
            patch.setattr(divide, "_src", divide.src.replace(old, new))
            return provenance.source.__wrapped__(
                ("tkernels.ops.boxes.kernels.overlap:iou_rows_kernel",)
            )

    original = digest_with("", "")
    assert digest_with("Quotient and remainder", "The two parts") == original
    assert digest_with("    return", "    # so\n\n    return") == original
    assert digest_with(">>", "<<") != original


def test_the_hash_covers_the_operator_that_is_passed_to_a_kernel():
    (plan,) = tkernels.explain(tkernels.maximum, torch.ones(2), torch.ones(2)).plans
    assert "tkernels.ops.elementwise.kernels.functions:maximum" in provenance.kernels_of(plan)


def test_import_needs_no_triton_cuda_or_cache(cache):
    check = (
        "import sys, torch, tkernels; tkernels.tune, tkernels.explain;"
        "assert 'triton' not in sys.modules and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
    assert not cache.exists()
