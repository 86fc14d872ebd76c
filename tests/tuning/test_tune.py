import contextlib
import itertools

import pytest
import torch

import tkernels
from tests.support import assert_equal, boxes, meta
from tests.tuning.simulated import FAVOURITE, NAME, simulated
from tkernels.ops.elementwise import tiling
from tkernels.ops.elementwise.kernels.binary import binary_kernel
from tkernels.tuning import TuningWarning, lookup, store, timing, trial, tuner
from tkernels.tuning import entry as entry_module
from tkernels.tuning.space import spell

pytestmark = pytest.mark.filterwarnings("error::tkernels.tuning.TuningWarning")

HEURISTIC = {"COLS": 1024, "num_warps": 4}
X = torch.arange(1024.0)
RUNS = 30  # in a graph, when each takes 10 us


def source_of(*args):
    return tkernels.explain(tkernels.add, *args).choices[0].source


def test_the_winner_serves_that_very_call_and_plans_made_before():
    with simulated() as gpu:
        tkernels.add(X, 1)
        assert gpu.ran == [HEURISTIC]
        with tkernels.tune() as entries:
            assert_equal(tkernels.add(X, 1), X + 1)
        assert gpu.ran[-1] == FAVOURITE
        tkernels.add(X, 1)
        assert gpu.ran[-1] == FAVOURITE
    (entry,) = entries
    assert (entry.gpu, entry.microseconds, entry.heuristic_microseconds) == (NAME, 5, 10)
    assert store.read(store.cache_folder() / "simulated-gpu.json") == entries


def test_no_call_outside_tune_times_anything(cache):
    with simulated() as gpu:
        for n in range(1, 20):
            tkernels.add(X[:n], 1)
    assert len(gpu.ran) == 19
    assert not gpu.cuda.graphs
    assert not cache.exists()


def test_a_bucket_is_tuned_once_unless_forced():
    def tuned(**options):
        with simulated(), tkernels.tune(**options) as entries:
            for n in (1024, 1000, 1024):
                tkernels.add(X[:n], 1)
        return len(entries)

    assert [tuned(), tuned(), tuned(force=True)] == [1, 0, 1]


def noisy(*samples):
    """The favourite's time changes from one replay to the next, and the others take 10 us."""
    times = itertools.cycle([sample for sample in samples for _ in range(RUNS)])
    return lambda config: next(times) if config == FAVOURITE else 10.0


def lucky_at_first():
    """In the replay that uploads its graph, and the three that screen it."""
    times = itertools.chain([1.0] * 4 * RUNS, itertools.repeat(20.0))
    return lambda config: next(times) if config == FAVOURITE else 10.0


@pytest.mark.parametrize(
    ("microseconds", "expected"),
    [
        (noisy(9.7), FAVOURITE),
        (noisy(9.95), HEURISTIC),
        (noisy(8.0, 9.0, 11.0), HEURISTIC),
        (lucky_at_first(), HEURISTIC),
    ],
    ids=["steady gain", "tiny gain", "gain within the noise", "gain that does not repeat"],
)
def test_the_heuristic_stays_unless_beaten_by_more_than_the_noise(microseconds, expected):
    with simulated(microseconds=microseconds), tkernels.tune() as entries:
        tkernels.add(X, 1)
    assert entries[0].config == expected


@pytest.mark.parametrize(
    ("fault", "message"), [("wrong", "output differs"), ("does not load", "out of resources$")]
)
@pytest.mark.parametrize("in_place", [False, True])
def test_the_fastest_candidate_loses_if_it_fails(fault, message, in_place):
    out = torch.empty(1024) if in_place else None
    with (
        pytest.warns(TuningWarning, match=message),
        simulated(faults={spell(FAVOURITE): fault}),
        tkernels.tune() as entries,
    ):
        assert_equal(tkernels.add(X, 1, out=out), X + 1)
    assert entries[0].config == HEURISTIC


def test_running_out_of_memory_fails_the_search_and_not_the_call():
    with (
        pytest.warns(TuningWarning, match="cannot tune elementwise_flat: OutOfMemoryError"),
        simulated(faults={spell(FAVOURITE): "runs out of memory"}),
        tkernels.tune() as entries,
    ):
        assert_equal(tkernels.add(X, 1), X + 1)
    assert entries == []


@pytest.mark.parametrize(
    ("actual", "sums_reordered", "agrees"),
    [
        (1000.0, False, True),
        (1000.0001, False, False),
        (1000.01, True, True),
        (1001.0, True, False),
    ],
)
def test_only_reordered_sums_may_differ_at_all(actual, sums_reordered, agrees):
    specials = [torch.nan, torch.inf]
    pair = torch.tensor([actual, *specials]), torch.tensor([1000.0, *specials])
    assert trial._agrees(*pair, sums_reordered) == agrees


@pytest.mark.parametrize(("room", "count"), [(100, RUNS), (5, 5), (0.5, 1)])
def test_each_run_in_a_graph_has_its_own_tensors_as_far_as_memory_allows(room, count, monkeypatch):
    monkeypatch.setattr(timing, "_TUNING_BYTES", int(room * 2 * X.nbytes))
    with simulated() as gpu, tkernels.tune():
        tkernels.add(X, 1)
    runs = gpu.cuda.graphs[-1].runs
    inputs, outputs = ({run.pointers[slot] for run in runs} for slot in (0, -1))
    assert X.data_ptr() not in inputs
    assert len(runs) == len(inputs) == len(outputs) == count


def test_nothing_is_tuned_until_the_callers_capture_has_ended():
    with simulated() as gpu, tkernels.tune() as entries:
        gpu.cuda.capturing = "the caller's graph"
        tkernels.add(X, 1)
        assert entries == []
        gpu.cuda.capturing = None
        tkernels.add(X, 1)
    assert len(entries) == 1


@pytest.mark.interpreted
def test_an_atomic_in_place_output_is_right_on_the_first_call(kernels):
    data, index = kernels.put(torch.tensor([10.0, 20.0])), torch.tensor([[0], [0], [1]])
    with tkernels.tune() as entries:
        kernels(tkernels.scatter_nd_, data, index, torch.tensor([1.0, 2.0, 3.0]), "add")
    assert data.tolist() == [13, 23]
    assert [entry.space for entry in entries] == ["scatter_tile"]


@pytest.mark.interpreted
def test_an_output_that_is_also_an_input_is_written_once(kernels):
    x = kernels.put(X.clone())[1:]
    with tkernels.tune() as entries:
        tkernels.add(x, x, out=x)
    assert_equal(x.cpu(), 2 * X[1:])
    assert len(entries) == 1


@pytest.mark.interpreted
def test_a_backward_pass_is_tuned_too(kernels):
    x, y = kernels.put(X.clone()).requires_grad_(), kernels.put(X + 1)
    total = tkernels.mul(x, y).sum()
    with tkernels.tune() as entries:
        total.backward()
    assert_equal(x.grad, y)
    assert len(entries) == 1


@pytest.mark.parametrize("order", [1, -1], ids=["interpret first", "tune first"])
def test_with_the_interpreter_in_either_order(order):
    a, b = boxes(3), boxes(5)
    with contextlib.ExitStack() as stack:
        managers = [tkernels.testing.interpret(), tkernels.tune()][::order]
        launches, entries = [stack.enter_context(each) for each in managers][::order]
        iou = tkernels.box_iou(a, b)
    assert_equal(iou, tkernels.box_iou(a, b))
    assert len(launches) == 1
    assert [entry.gpu for entry in entries] == ["interpreter"]


def test_timings_serve_only_the_device_that_they_were_taken_on():
    with tkernels.testing.interpret(), tkernels.tune():
        tkernels.add(X, 1)
        assert source_of(X, 1) == "cache"
    assert source_of(X, 1) == "heuristic"
    with simulated():
        assert source_of(X, 1) == "heuristic"


def test_there_is_nothing_to_tune_where_nothing_runs_or_is_left_open():
    with tkernels.tune() as entries:
        with tkernels.testing.record(compile=False):
            tkernels.add(meta(8), 1)
        with tkernels.testing.interpret(configs={"elementwise_flat": FAVOURITE}):
            tkernels.add(X, 1)
            tkernels.add(X[:0], 1)
        tkernels.explain(tkernels.add, X, 1)
        with pytest.warns(TuningWarning, match="nothing to tune for CPU tensors"):
            assert_equal(tkernels.add(X, 1), X + 1)
    assert entries == []


def test_a_bad_index_raises_as_ever_and_saves_nothing(cache):
    data = torch.zeros(2)
    with (
        tkernels.testing.interpret(),
        tkernels.tune(),
        pytest.warns(TuningWarning, match="cannot tune scatter_tile"),
        pytest.raises(IndexError),
    ):
        tkernels.scatter_nd_(data, torch.tensor([[0], [2]]), torch.ones(2), "add")
    assert data.tolist() == [0, 0]
    assert not cache.exists()


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_torch_modes(context):
    with simulated(), tkernels.tune() as entries, context():
        assert_equal(tkernels.add(X.clone(), 1), X + 1)
    assert entries[0].config == FAVOURITE


def test_a_change_to_the_launch_code_makes_an_entry_stale(monkeypatch):
    with simulated():
        with tkernels.tune():
            tkernels.add(X, 1)
        assert source_of(X, 1) == "cache"
        grid = tiling.grid
        monkeypatch.setattr(tiling, "grid", lambda *args: (2 * grid(*args)[0], *grid(*args)[1:]))
        for remembered in (entry_module._launch_hash, lookup._entries):  # as a new process would
            remembered.cache_clear()
        with pytest.warns(TuningWarning, match="the launch has changed"):
            assert source_of(X, 1) == "heuristic"
    entry_module._launch_hash.cache_clear()


def test_a_budget_ends_the_search_and_a_later_block_takes_it_up(monkeypatch):
    with simulated() as gpu:
        monkeypatch.setattr(tuner, "monotonic", lambda: len(gpu.ran))  # a second for each run
        with pytest.warns(TuningWarning, match="budget"), tkernels.tune(budget=4) as first:
            assert_equal([tkernels.add(x, 1) for x in (X, X[:64])], [X + 1, X[:64] + 1])
        found = [*first]
        while found[-1].untried:
            with tkernels.tune(budget=4) as later:
                tkernels.add(X, 1)
            assert later[0].untried < found[-1].untried
            found += later
        assert (found[0].config, found[-1].config) == (HEURISTIC, FAVOURITE)
        with tkernels.tune(force=True, budget=0.5) as hurried:
            tkernels.add(X, 1)
    assert hurried[0].config == FAVOURITE


@pytest.mark.parametrize("budget", [0, -1, float("nan")])
def test_a_budget_is_above_0(budget):
    with pytest.raises(ValueError, match="tune: budget must"), tkernels.tune(budget=budget):
        pass


def test_a_kernel_from_outside_is_refused(cache, monkeypatch):
    monkeypatch.setattr(binary_kernel.fn, "__module__", "my_kernels")
    with (
        pytest.warns(TuningWarning, match="only the kernels and spaces of tkernels itself"),
        simulated(),
        tkernels.tune() as found,
    ):
        tkernels.add(X, 1)
    assert (found, cache.exists()) == ([], False)


def test_a_block_with_no_call_of_ours_says_so():
    with pytest.warns(TuningWarning, match="saw no call"), tkernels.tune():
        torch.add(X, 1)


@pytest.mark.cuda
def test_on_a_gpu_entries_are_saved_and_memory_is_given_back():
    small, large = (torch.ones(n, device="cuda") for n in (2**10, 2**26))
    allocated = torch.cuda.memory_allocated()
    with tkernels.tune() as entries:
        for x in (small, large):
            assert tkernels.add(x, x).eq(2).all()
    assert [entry.gpu for entry in entries] == [torch.cuda.get_device_name()] * 2
    assert all(entry.microseconds > 0 for entry in entries)
    assert source_of(large, large) == "cache"
    assert torch.cuda.memory_allocated() < allocated + 2**20
