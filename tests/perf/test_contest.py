import itertools
import os
import sys

import pytest
import torch

import tkernels
from perf.results import COMPILED
from perf.timing import contest
from perf.workload import Contender
from tests.perf.samples import BriefBench, workload
from tkernels.runtime.mode import launchers
from tkernels.tuning.copies import copy_tensors

RIGHT = Contender("torch", torch.neg)


def measure(each, **options):
    return contest.measure(each, BriefBench(), rounds=4, **options)


def statuses(found):
    return [each.status for each in found.timings]


def test_all_figures_are_reported():
    found = measure(workload(lambda x: (x * 2).mul(-0.5)))
    assert (found.bytes, found.shapes) == (512, "64")
    assert [
        each.peak_bytes >= least for each, least in zip(found.timings, (512, 256), strict=True)
    ] == [True] * 2
    assert found.rivals[0].peak_bytes == 256
    for each in found.timings:
        assert (len(each.wall), each.device) == (4, [])
        assert each.first_call > 0


def test_contenders_take_turns():
    calls = []

    def noting(name):
        return lambda x: calls.append(name) or -x

    contest.measure(workload(noting("a"), Contender("b", noting("b"))), BriefBench(), rounds=20)
    assert len(list(itertools.groupby(calls))) > 20


def test_a_rival_that_is_missing_fails_or_is_wrong_is_reported_and_not_timed():
    found = measure(
        workload(
            torch.neg,
            Contender("absent", torch.neg, needs="no_such_library"),
            RIGHT,
            Contender("raises", lambda x: x[99]),
            Contender("off", lambda x: -x * 1.001),
            Contender("short", lambda x: -x[1:]),
        )
    )
    assert statuses(found) == ["ok", "missing", "ok", "failed", "wrong", "wrong"]
    assert [bool(each.wall) for each in found.rivals] == [False, True, False, False, False]
    assert "no_such_library" in found.rivals[0].note
    assert found.best_rival.name == "torch"


@pytest.mark.parametrize("run", [torch.clone, lambda x: x * float("nan")])
def test_a_wrong_result_of_ours_is_not_timed(run):
    found = measure(workload(run))
    assert found.is_broken
    assert found.ours.median() is None


def test_only_rivals_are_excused():
    def nearly(x):
        return torch.arange(64).clamp(max=62)

    exact, rough = Contender("exact", lambda x: torch.arange(64)), Contender("rough", nearly)
    short = Contender("short", lambda x: torch.arange(63))
    found = measure(workload(nearly, exact, rough, short, excuse=lambda *_: "as it may"))
    assert statuses(found) == ["wrong", "ok", "ok", "wrong"]
    assert found.timing("rough").note == "differs in 1 of 64 values, as it may"


def test_gradients_are_checked():
    def inputs():
        return torch.rand(8), torch.rand(8)

    straight_through = Contender("flat", lambda x: x + (-2 * x).detach())
    found = measure(workload(torch.neg, RIGHT, straight_through, inputs=inputs, backward=1))
    assert statuses(found) == ["ok", "ok", "wrong"]


def test_a_rival_that_adds_in_half_precision_is_timed_with_a_note_but_we_are_refused():
    def stalls(x):
        return sum(x[1:], x[0])

    def ones():
        return (torch.ones(300, dtype=torch.bfloat16),)

    rival = Contender("torch", stalls)
    found = measure(workload(torch.sum, rival, inputs=ones, sums=True))
    assert statuses(found) == ["ok", "ok"]
    assert "right in float32" in found.rivals[0].note
    assert measure(workload(stalls, rival, inputs=ones, sums=True)).is_broken


def test_a_rival_that_loses_a_float32_sum_by_its_order_is_timed_with_a_note():
    def cancelling():
        return (torch.tensor([2.0**25, 1, -(2.0**25)]),)

    serial = Contender("serial", lambda x: x[0] + x[1] + x[2])
    drops = Contender("drops", lambda x: x[0] + x[2])
    found = measure(
        workload(lambda x: x[0] + x[2] + x[1], serial, drops, inputs=cancelling, sums=True)
    )
    assert statuses(found) == ["ok", "ok", "wrong"]
    assert "right in float64" in found.rivals[0].note


def test_a_contender_that_works_in_place_disturbs_no_other():
    assert statuses(measure(workload(torch.neg_, Contender("torch", torch.neg_)))) == ["ok", "ok"]


def test_compilation_can_be_left_out():
    found = measure(workload(torch.neg, RIGHT, Contender(COMPILED, torch.neg)), compiled=False)
    assert statuses(found) == ["ok", "ok", "skipped"]


def test_copies_keep_strides_alignment_and_sharing():
    base = torch.rand(6, 8)
    a, b = copy_tensors((base[1:, 1::2], base.T))
    assert (a.stride(), a.storage_offset(), b.stride()) == ((8, 2), 9, (1, 8))
    assert a.untyped_storage().data_ptr() == b.data_ptr() != base.data_ptr()
    assert torch.equal(b, base.T)


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_greedy_contender_gets_an_error_instead_of_the_machine():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with BriefBench().memory_capped(), pytest.raises(RuntimeError, match="allocate"):
        torch.empty(memory * 6 // 10, dtype=torch.uint8)


@pytest.mark.kernel
def test_a_stubbed_call_goes_to_the_launcher_and_not_to_the_cpu_path(monkeypatch):
    from perf.timing import stub

    launches = []
    monkeypatch.setattr(stub, "idle", lambda *args: launches.append(args))
    found = measure(workload(lambda x: tkernels.add(x, x), stubbed=True))
    assert statuses(found) == ["ok", "ok"]
    assert len(launches) > 4
    assert torch.device("cpu") not in launchers
    assert measure(workload(torch.neg, stubbed=True)).ours.note == "it never reached the launcher"
