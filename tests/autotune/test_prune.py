import pytest

from autotune import compiling, log
from autotune.compiling import Traits
from tests.autotune.benches import SimulatedBench, shapes_file
from tkernels.tuning import catalog
from tkernels.tuning.space import spell

WIDE = {"loads": 128, "stores": 128, "atomics": 0}


@pytest.mark.parametrize(
    ("candidate", "heuristic", "reason"),
    [
        (Traits(0, WIDE), Traits(0, WIDE), None),
        (Traits(8, WIDE), Traits(0, WIDE), "implausible: kernel spills 8 bytes"),
        (Traits(8, WIDE), Traits(8, WIDE), None),
        (
            Traits(0, {**WIDE, "stores": 64}),
            Traits(0, WIDE),
            "implausible: kernel has 64-bit stores, not 128-bit",
        ),
        (Traits(0, WIDE), Traits(0, {**WIDE, "stores": 64}), None),
    ],
)
def test_the_heuristic_sets_the_standard(candidate, heuristic, reason):
    assert compiling.objection({"kernel": candidate}, {"kernel": heuristic}) == reason


@pytest.fixture
def halves(tmp_path, monkeypatch):
    """Three candidates for float16. Four values a thread are half a vector."""
    space = catalog.spaces()["elementwise_flat"]
    few = [{"COLS": cols, "num_warps": 4} for cols in (512, 1024, 2048)]
    monkeypatch.setitem(vars(space), "candidates", lambda: few)
    return (
        "--shapes",
        shapes_file(tmp_path / "shapes.json", 4096, dtype="float16"),
        "--timeout",
        400,
    )


NARROW = {"COLS=512 num_warps=4": "implausible: binary_kernel has 64-bit loads, not 128-bit"}


def dropped(outcomes):
    return {spell(each.config): each.failure for each in outcomes if each.failure}


def test_what_is_pruned_for_an_architecture_is_never_run_on_it(autotune, halves):
    assert autotune("prune", *halves, "--arch", "sm_90", jobs=2) == 0
    assert "kept 2 of 3" in autotune.out
    assert dropped(autotune.outcomes(log.PRUNE, "prune")) == NARROW
    assert autotune("prune", *halves) == 0
    assert "done earlier" in autotune.out
    assert autotune("sweep", *halves, bench=SimulatedBench()) == 0
    assert dropped(autotune.outcomes(log.SCREEN)) == NARROW


def test_a_sweep_prunes_as_it_compiles_ahead(autotune, halves):
    assert autotune("sweep", *halves, bench=SimulatedBench(), jobs=2) == 0
    assert dropped(autotune.outcomes(log.SCREEN)) == NARROW
    assert "failed" not in autotune.out


def test_an_architecture_that_nothing_compiles_for_fails_the_case(autotune, halves):
    assert autotune("prune", *halves, "--arch", 119) == 1
    assert "FAILED: the heuristic does not compile" in autotune.out
    assert autotune.records(log.PRUNE, "prune") == []
