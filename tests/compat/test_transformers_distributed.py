"""Where the stock loss averages its count of boxes over the processes, so does ours."""

import os
import sys

import pytest
import torch
from torch import distributed

from perf.workloads.detr import evaluate, with_gradients
from tests.compat.detrs import LOSSES, arguments, assert_same, stock_and_ours
from tkernels.runtime.mode import has_triton
from tkernels.testing import execute

WORLD = 2
COUNTS = [(0, 1), (9, 4)]


def compare(rank, folder):
    from accelerate import PartialState

    torch.set_num_threads(1)
    torch.manual_seed(rank)
    cases = {name: (*stock_and_ours(name), arguments(name, COUNTS[rank])) for name in LOSSES}
    alone = {name: evaluate(stock, given)[0] for name, (stock, _, given) in cases.items()}
    distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=WORLD, rank=rank)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))
    os.environ.update(LOCAL_WORLD_SIZE=str(WORLD), OMP_NUM_THREADS="1")
    assert PartialState(cpu=True).num_processes == WORLD
    for name, (stock, ours, given) in cases.items():
        actual, expected = with_gradients(ours, given), with_gradients(stock, given)
        assert_same(actual, expected)
        assert (expected[0] == alone[name]) == (name in ("rt-detr", "d-fine")), name
    if has_triton():
        stock, ours, given = cases["rf-detr"]
        with execute() as runs:
            assert_same(with_gradients(ours, given), with_gradients(stock, given))
        assert runs
    distributed.destroy_process_group()


@pytest.mark.thorough
def test_two_processes_with_other_numbers_of_boxes(tmp_path, monkeypatch):
    """RF-DETR asks torch for the other processes, and DETR asks Accelerate. RT-DETR asks no one."""
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(compare, (tmp_path,), nprocs=WORLD)
