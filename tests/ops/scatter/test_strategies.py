"""Results under every interleaving."""

import pytest
import torch

import tkernels
from tests.ops.scatter import serial
from tests.ops.scatter.serial import values
from tests.support import assert_equal, meta, meta_indices
from tkernels import scatter, scatter_nd
from tkernels.runtime import mode


def colliding(rows, slots):
    """A stretch each of long runs, of a hot slot in shuffled order, and of uniform indices."""
    runs, hot, uniform = torch.randint(-1, slots, (3, rows // 3))
    return torch.cat([runs.sort().values, hot.where(torch.rand(len(hot)) < 0.5, 2), uniform])


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("reduce", ["update", "sub", "min"])
def test_interleavings(kernels, seed, reduce):
    args = values(30, 4), colliding(1200, 30)[:, None], torch.randint(-99, 99, (1200, 4)).float()
    with kernels.using(seed):
        actual = kernels(scatter_nd, *args, reduce, out_of_range="skip")
    assert_equal(actual, serial.scatter_nd(*args, reduce, out_of_range="skip"))


@pytest.mark.sweep
def test_deterministic_sums_of_long_runs_have_the_same_bits(kernels):
    src = torch.randn(600, 4) * 10 ** torch.randint(8, (600, 1))
    index = torch.tensor([0] * 250 + [1] * 280 + [2] * 70)[torch.randperm(600)]
    results = []
    for seed, config in enumerate(
        [{"ROWS": 32, "COLS": 4, "num_warps": 1}, {"ROWS": 8, "COLS": 64, "num_warps": 4}]
    ):
        with kernels.using(seed, scatter_owner=config):
            results.append(kernels(scatter, src, index, 0, 3, deterministic=True))
    assert_equal(*results)
    exact, scale = (
        torch.zeros(3, 4).double().index_add_(0, index, x.double()) for x in (src, src.abs())
    )
    assert ((results[0] - exact).abs() <= 1e-6 * scale).all()


@pytest.mark.parametrize("seed", range(2))
def test_determinism_follows_torch(kernels, seed):
    src, index = torch.tensor([1e8, 1, -1e8, 3])[:, None].repeat(1, 4), torch.zeros(4).long()
    torch.use_deterministic_algorithms(True)
    try:
        with kernels.using(seed):
            assert kernels(scatter, src, index, 0, 1).tolist() == [[3] * 4]
    finally:
        torch.use_deterministic_algorithms(False)
    assert "accumulate_kernel" not in {launch.name for launch in kernels.launches}


@pytest.mark.sweep
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int8, torch.uint32], ids=str
)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_a_few_rows_into_many_slots(kernels, monkeypatch, dtype, reduce):
    monkeypatch.setattr("tkernels.ops.scatter.strategies.SPARSE_ELEMENTS", 0)
    src, into = (torch.randint(20, (n, 4)).to(dtype) for n in (9, 700))
    index = torch.tensor([5, 699, 5, -1, 0, 5, 700, 699, 33])

    def run(src, index, into):
        return tkernels.scatter(src, index, reduce=reduce, into=into.clone(), out_of_range="skip")

    with mode.use(mode.ORDINARY):
        expected = run(src, index, into)
    assert_equal(kernels(run, src, index, into), expected)
    if dtype.itemsize < 4 or reduce != "sum":  # the others need no scratch
        assert kernels.launches[-1].name == "segment_kernel"


@pytest.mark.parametrize("width", [(), (3,), (16,)])
def test_a_few_updates_of_many_slots(kernels, monkeypatch, width):
    monkeypatch.setattr("tkernels.ops.scatter.strategies.SPARSE_ELEMENTS", 0)
    data, updates = torch.rand(30, 30, *width), torch.rand(7, *width)
    indices = torch.tensor([[0, 5], [29, 29], [0, 5], [-1, 0], [0, 0], [3, 30], [0, 5]])
    expected = data.clone()
    expected[0, 5], expected[29, 29], expected[0, 0] = updates[6], updates[1], updates[4]
    assert_equal(
        kernels(tkernels.scatter_nd, data, indices, updates, out_of_range="skip"), expected
    )
    assert kernels.launches[-1].name == "copy_last_kernel"


def test_a_few_updates_take_little_scratch():
    with tkernels.testing.record(compile=False) as launches:
        tkernels.scatter_nd_(meta(2**15, 2**15), meta_indices(8, 2), meta(8))
    assert max(buffer.numel for buffer in launches.plans[0].buffers) == 8


@pytest.mark.parametrize(("reduce", "cols", "slab"), [("sum", 136, 64), ("max", 40, 16)])
def test_atomics_go_to_one_slab_of_columns_at_a_time(kernels, monkeypatch, reduce, cols, slab):
    monkeypatch.setattr("tkernels.ops.scatter.configs.SLAB_BYTES", limit := 30 * slab * 4)
    src, index = values(300, cols), torch.randint(30, (300,))
    assert_equal(
        kernels(scatter, src, index, 0, 30, reduce), serial.scatter(src, index, 0, 30, reduce)
    )
    if kernels.name == "execute":
        assert 0 < max(run.atomic_bytes for run in kernels.launches) <= limit


@pytest.mark.parametrize("cols", [16, 64, 18])
def test_runs_of_every_length_in_wide_rows(kernels, cols):
    """They end inside a thread's rows and on their borders, and a dropped row splits one."""
    index = torch.arange(24).repeat_interleave(torch.arange(24)) % 5
    index[[40, 41, 130]] = -1
    src = values(len(index), cols)
    actual = kernels(scatter, src, index, 0, 5, out_of_range="skip")
    assert_equal(actual, serial.scatter(src, index, 0, 5, "sum", out_of_range="skip"))
