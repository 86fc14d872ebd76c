"""Ordinary Triton launches under `execute`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import Autotuner, JITFunction

import tkernels
from tests.support import assert_equal, meta
from tkernels.testing import (
    DeviceAssertion,
    KernelFault,
    OutOfBounds,
    Run,
    UnsupportedPtx,
    execute,
    foreign,
)

pytestmark = pytest.mark.kernel


@triton.jit
def scale(out_ptr, x_ptr, n, factor=2.0, BLOCK: tl.constexpr = 512):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < n) * factor, i < n)


def test_it_runs_among_our_own_launches():
    x, out = torch.rand(1024), torch.empty(1024)
    with execute() as runs:
        compiled = scale[lambda named: (named["n"] // named["BLOCK"],)](out, x, 1024, factor=0.1)
        assert_equal(tkernels.add(out, 1), x * 0.1 + 1)
    assert [(run.name, run.grid) for run in runs] == [("scale", (2,)), ("binary_kernel", (1,))]
    assert isinstance(runs[0], Run)
    assert (runs[0].sectors_read, runs[0].sectors_written, len(runs.plans)) == (128, 128, 1)
    assert repr(runs[0]).startswith("scale[2] instructions=")
    assert runs[0].compiled is compiled
    assert all(line.startswith("test_foreign.py:") for line in runs[0].by_line if line)


@triton.jit
def count_into(out_ptr, rows_ptr):
    row = tl.load(rows_ptr + tl.program_id(0))
    tl.atomic_add(out_ptr + row * 32 + tl.arange(0, 32), 1, sem="relaxed")


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(
    ("rows", "at_once"),
    [([0, 1, 2, 3], 1), ([0, 0, 1, 1], 1), ([0, 1, 2, 0, 1, 2], 3), ([3, 0, 1, 0, 2, 2, 3], 3)],
    ids=str,
)
def test_the_bytes_that_atomics_go_to_at_one_time(rows, at_once, seed):
    with execute(seed=seed) as runs:
        count_into[(len(rows),)](torch.zeros(4, 32, dtype=torch.int32), torch.tensor(rows))
    assert (runs[0].atomic_bytes, runs[0].chain) == (at_once * 128, 1)


@triton.jit
def locate(out_ptr):
    x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = (x * tl.num_programs(1) + y) * tl.num_programs(2) + z
    tl.store(out_ptr + at, tl.num_programs(0) * 1000 + x * 100 + y * 10 + z)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("grid", [(3,), [3, 4], (3, 4, 5), (1, 1, 2)], ids=str)
def test_grids(grid, seed):
    out = torch.zeros(*grid, *[1] * (3 - len(grid)), dtype=torch.int32)
    with execute(seed=seed) as runs:
        locate[grid](out)
    x, y, z = torch.meshgrid(*map(torch.arange, out.shape), indexing="ij")
    assert_equal(out.long(), grid[0] * 1000 + x * 100 + y * 10 + z)
    assert runs[0].grid == tuple(grid)


def test_an_empty_grid_and_a_warmup_run_nothing():
    out = torch.zeros(1, dtype=torch.int32)
    with execute() as runs:
        locate[3, 0](out)
        assert "ctaid.z" in locate.warmup(torch.int32, grid=(1,)).asm["ptx"]
    assert (runs, out.item()) == ([], 0)


@pytest.mark.parametrize(
    ("grid", "error", "message"),
    [
        (3, TypeError, "one to three integers, got 3"),
        ((1, 1, 1, 1), TypeError, "one to three integers"),
        ((2.0,), TypeError, "one to three integers"),
        ((-1,), ValueError, "must be from 0 to"),
        ((1, 65_536), ValueError, "must be from 0 to"),
        ((2**20, 2**15), ValueError, r"fewer than 2\^31 programs"),
    ],
)
def test_bad_grids(grid, error, message):
    with execute(), pytest.raises(error, match=f"locate: .*{message}"):
        locate[grid](torch.zeros(1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("start", "n", "is_wide"), [(0, 32, True), (0, 33, False), (1, 32, False), (0, 1, False)]
)
def test_triton_specialises_on_sizes_and_alignment(start, n, is_wide):
    x, out = torch.rand(40)[start : start + n], torch.empty(n)
    with execute() as runs:
        scale[(1,)](out, x, n)
    assert_equal(out, 2 * x)
    assert ("ld.global.v4" in runs[0].compiled.asm["ptx"]) == is_wide


@triton.jit
def add_up(out_ptr, nothing, flag, big, precise: tl.float64, group):
    total = precise + big + tl.load(group[0]).to(tl.float64) + group[1] * group[2][0] + group[2][1]
    if nothing is None:
        tl.store(out_ptr, tl.where(flag, total, -total))


def test_arguments_of_every_sort():
    out, bits = torch.empty(1, dtype=torch.float64), torch.tensor([2.0]).view(torch.int32)
    group = triton.reinterpret(bits, tl.float32), -3, (0.5, 1)
    with execute():
        for flag in (True, False):
            add_up[(1,)](out, None, flag, 2**40, 0.1, group)
            assert out.item() == (0.1 + 2**40 + 2 - 1.5 + 1) * (1 if flag else -1)


@triton.jit
def softmax_and_rank(out_ptr, rank_ptr, total_ptr, x_ptr, stride, n, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * stride + i, i < n, float("-inf"), eviction_policy="evict_first")
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + row * n + i, weights / tl.sum(weights), i < n)
    tl.store(rank_ptr + row, tl.argmax(x, 0))
    tl.atomic_add(total_ptr, tl.sqrt(tl.sum(weights * weights + 1, 0)))


@pytest.mark.parametrize("arch", [80, 90])
def test_what_our_own_kernels_avoid(arch):
    """Approximate division and roots, fused multiply-adds, cache hints and fenced atomics."""
    x, out, total = torch.randn(5, 300)[:, :200], torch.empty(5, 200), torch.zeros(())
    best = torch.empty(5, dtype=torch.int64)
    with execute(arch, seed=0) as runs:
        softmax_and_rank[(5,)](out, best, total, x, x.stride(0), 200, BLOCK=256, num_warps=2)
    weights = (x - x.amax(1, keepdim=True)).exp()
    expected = x.softmax(1), x.argmax(1), (weights.square().sum(1) + 256).sqrt().sum()
    torch.testing.assert_close((out, best, total), expected)
    metadata = runs[0].compiled.metadata
    assert (metadata.target.arch, metadata.num_warps, runs[0].atomics) == (arch, 2, 5)


@triton.jit
def waves(x_ptr):
    at = x_ptr + tl.arange(0, 32)
    x = tl.load(at)
    y = libdevice.fast_sinf(x) + 2 * libdevice.fast_cosf(x)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(at, y + 4 * tanh, cache_modifier=".wt")


def test_approximate_functions():
    x = torch.randn(32)
    expected = x.sin() + 2 * x.cos() + 4 * x.tanh()
    with execute():
        waves[(1,)](x, num_warps=1)
    torch.testing.assert_close(x, expected)


@triton.jit
def reverse(out_ptr, x_ptr):
    at = tl.program_id(0)
    value = tl.load(x_ptr + tl.num_programs(0) - 1 - at)
    tl.device_assert(value >= 0, "negative")
    tl.store(out_ptr + at, value)


def test_faults_name_the_argument_and_the_line():
    x = torch.arange(8.0)
    with execute():
        with pytest.raises(OutOfBounds, match=r"offset 7 of x_ptr \(shape \[7\]\)\n.*test_foreign"):
            reverse[(8,)](torch.empty(8), x[:7])
        with pytest.raises(OutOfBounds, match="store out of bounds, at offset 1 of out_ptr"):
            reverse[(4,)](torch.empty(8)[::2], x)
        with pytest.raises(KernelFault, match=r"race: .* another program's .* in out_ptr"):
            reverse[(8,)](x, x.view(2, 4))


def test_assertions_are_compiled_in_only_on_request_as_in_triton():
    x, out = -torch.ones(1), torch.empty(1)
    with execute():
        reverse[(1,)](out, x)
        with pytest.raises(DeviceAssertion, match="negative"):
            reverse[(1,)](out, x, debug=True)
    assert out.item() == -1


@triton.jit
def product(out_ptr, x_ptr):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at)
    tl.store(out_ptr + at, tl.dot(x, x))


def test_what_cannot_be_run_is_named():
    x = torch.ones(16, 16)
    with execute():
        with pytest.raises(UnsupportedPtx, match=r"mma\.sync"):
            product[(1,)](x.clone(), x.half())
        with pytest.raises(UnsupportedPtx, match="scale: clusters, with num_ctas=2"):
            scale[(1,)](x, x, 1, num_ctas=2)
        with pytest.raises(TypeError, match=r"scale: x_ptr must be a CPU tensor .* one on meta"):
            scale[(1,)](x, meta(16), 1)
        with pytest.raises(KeyError, match="num_wraps"):
            scale[(1,)](x, x, 1, num_wraps=2)


def test_an_autotuned_kernel_takes_the_first_configuration_that_pruning_leaves():
    hooked = []
    configs = [triton.Config({"BLOCK": n}, 2, pre_hook=hooked.append) for n in (32, 64, 128)]

    def fitting(configs, named, **_):
        return [each for each in configs if 2 * each.kwargs["BLOCK"] >= named["n"]]

    guided = triton.heuristics({"factor": lambda named: float(named["BLOCK"])})(scale)
    tuned = triton.autotune(configs, ["n"], {"early_config_prune": fitting})(guided)
    x, out = torch.rand(100), torch.empty(100)
    with execute() as runs:
        tuned[lambda named: (triton.cdiv(100, named["BLOCK"]),)](out, x, 100)
    assert_equal(out, 64 * x)
    assert [(run.grid, run.compiled.metadata.num_warps) for run in runs] == [((2,), 2)]
    assert (len(hooked), tuned.best_config) == (1, configs[1])
    assert (tuned.cache, tuned.configs) == ({}, configs)


def test_triton_is_left_as_it_was_whichever_block_ends_first():
    before, x = (JITFunction.run, Autotuner.run), torch.ones(1)
    first, second = execute(), execute()
    first.__enter__()
    runs = second.__enter__()
    first.__exit__(None, None, None)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(scale[(1,)], x, x, 1).result()
    second.__exit__(None, None, None)
    assert (x.item(), len(runs)) == (2, 1)
    assert (JITFunction.run, Autotuner.run) == before


def test_gpu_tensors_and_other_modes_are_left_to_triton(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    passed_on, x = [], torch.ones(1)
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **named: passed_on.append(named))
    with execute() as runs:
        assert JITFunction.run is foreign._run_kernel
        scale[(1,)](x, x.as_subclass(OnGpu), n=1)
        with tkernels.testing.record():
            scale[(2,)](x, x, n=1)
    assert passed_on == [{"grid": (size,), "warmup": False, "n": 1} for size in (1, 2)]
    assert runs == []


@pytest.mark.cuda
def test_on_a_gpu_the_same_kernel_runs_there_and_in_the_emulator():
    x, out = torch.rand(100), torch.empty(100)
    on_gpu = out.cuda()
    with execute() as runs:
        scale[(1,)](out, x, 100)
        scale[(1,)](on_gpu, x.cuda(), 100)
    assert_equal([out, on_gpu.cpu()], [2 * x] * 2)
    assert len(runs) == 1
