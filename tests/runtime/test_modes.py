"""A block ends when it is left, and made-up values stay in the thread that asked for them."""

import contextlib
import itertools
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tkernels
from tests.tuning.fixtures import cache  # noqa: F401
from tkernels.runtime import mode

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.filterwarnings("ignore::tkernels.tuning.TuningWarning"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


def answer():
    return tkernels.add(torch.ones(2), 1).tolist()


@contextlib.contextmanager
def in_a_thread(run):
    """`run(wait)` goes on in another thread until this block ends."""
    entered, may_leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(run, lambda: (entered.set(), may_leave.wait(60)))
        assert entered.wait(60)
        try:
            yield
        finally:
            may_leave.set()
        done.result()


BLOCKS = {
    "explain": lambda: in_a_thread(tkernels.explain),
    "record": lambda: tkernels.testing.record(compile=False),
    "interpret": lambda: tkernels.testing.interpret(),
    "tune": tkernels.tune,
}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(BLOCKS, repeat=2)))
def test_blocks_may_end_in_the_order_that_they_began(first, second):
    a, b = BLOCKS[first](), BLOCKS[second]()
    a.__enter__()
    b.__enter__()
    a.__exit__(None, None, None)
    if second != "tune":
        assert answer() == ([0, 0] if second == "record" else [2, 2])
    b.__exit__(None, None, None)
    assert mode.blocks == []
    assert answer() == [2, 2]


def holding(block):
    def run(wait):
        with block():
            wait()

    return in_a_thread(run)


@pytest.mark.parametrize("name", ["explain", "record", "interpret"])
def test_another_threads_block_gives_this_one_true_values(name):
    with holding(BLOCKS[name]):
        assert answer() == [2, 2]


def test_explain_runs_nothing_though_another_thread_leaves_its_block_first():
    other, seen = holding(BLOCKS["interpret"]), []
    other.__enter__()
    explanation = tkernels.explain(
        lambda: (other.__exit__(None, None, None), seen.append(answer()))
    )
    assert (len(explanation.plans), seen) == (1, [[0, 0]])


def test_explain_mapped_over_a_pool():
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda _: len(tkernels.explain(answer).plans), range(200)))
    assert (found, answer()) == ([1] * 200, [2, 2])


def in_a_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(answer).get(60)


def test_a_forked_child_is_outside_every_block():
    seen = []
    tkernels.explain(lambda: seen.append(in_a_child()))
    with tkernels.testing.record(compile=False):
        assert [*seen, in_a_child()] == [[2, 2]] * 2


def test_a_fork_while_another_thread_interprets():
    stop = threading.Event()

    def interpret():
        with tkernels.testing.interpret():
            while not stop.is_set():
                answer()

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(interpret)
        try:
            assert [in_a_child() for _ in range(3)] == [[2, 2]] * 3
        finally:
            stop.set()
        busy.result()
