"""What can be counted without a GPU: launches, atomics, instructions, scratch and compilations."""

import collections
import re

import pytest
import torch

import tkernels
from tests.support import Allocations, assert_equal, meta, stage_of
from tkernels import scatter, scatter_max, scatter_nd_, scatter_softmax, segment_csr

pytest.importorskip("triton")

from tkernels.testing import MachineCode, audit, execute, interpret, interpreter, memory, record

pytestmark = pytest.mark.kernel
ROWS, SLOTS = 2_000_000, 100_000


def recorded(fn, cols=128, dtype=torch.float32, arch=90, **options):
    with record(arch, compile=False) as launches:
        fn(meta(ROWS, cols, dtype=dtype), meta(ROWS, dtype=torch.long), 0, SLOTS, **options)
    return launches


@pytest.mark.parametrize(
    ("fn", "dtype", "budget"),
    [
        (scatter, torch.float32, 2),
        (scatter_max, torch.float32, 3),
        (scatter_max, torch.bfloat16, 3),
        (scatter_max, torch.float64, 4),
        (scatter_max, torch.int64, 4),
        (scatter_softmax, torch.float32, 4),
    ],
)
def test_launches_with_the_fill(fn, dtype, budget):
    (plan,) = recorded(fn, dtype=dtype).plans
    assert len(plan.steps) <= budget


def scatter_ones(index, cols):
    out = scatter(torch.ones(len(index), cols), index, 0, 1000)
    assert_equal(out, index.bincount(minlength=1000).float()[:, None].expand_as(out))
    return out


@pytest.mark.parametrize("cols", [1, 16, 128])
def test_runs_are_combined_before_the_atomics(monkeypatch, cols):
    """The interpreter counts elements, however many of them make one instruction."""
    rows, elements, atomic = 2048 if cols == 1 else 512, [], memory.Memory.atomic

    def counting(self, program, pointers, mask):
        elements.append(mask.sum())
        return atomic(self, program, pointers, mask)

    monkeypatch.setattr(memory.Memory, "atomic", counting)
    with interpret():
        scatter_ones(torch.arange(rows) // 50, cols)
    assert 0 < 8 * sum(elements) <= rows * cols


@pytest.mark.parametrize("cols", [1, 16, 128])
def test_a_hot_slot_is_combined_before_the_atomics(cols):
    index = torch.randint(1, 1000, (20_000,)).where(torch.rand(20_000) < 0.5, 0)
    with execute(seed=0) as runs:
        out = scatter_ones(index, cols)
    assert 0 < 8 * runs[0].hottest <= out[0, 0]


def accumulation(fn, shape, dtype=torch.float32):
    """The compiled kernel that makes the atomics, in a call along the last axis but one."""
    with record(compile=False) as launches:
        fn(meta(*shape, dtype=dtype), meta(shape[-2], dtype=torch.long), -2, SLOTS)
    (launch,) = (each for each in launches if each.name == "accumulate_kernel")
    audit(launch.compiled)
    return launch.compiled


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((ROWS, 4), torch.float32), ((ROWS, 128), torch.bfloat16), ((3, ROWS, 16), torch.float32)],
    ids=str,
)
def test_aligned_rows_use_unfenced_vector_reductions(shape, dtype):
    code = MachineCode(accumulation(scatter, shape, dtype))
    assert code.widest("REDG") == 128
    assert not [op for op in code.opcodes if op.startswith(("MEMBAR", "ATOMG"))]


def test_scalar_atomics_give_neighbouring_columns_to_neighbouring_lanes():
    ttgir = accumulation(scatter_max, (ROWS, 4)).asm["ttgir"]
    (layout,) = re.findall(r"tensor<128x4x!tt.ptr<i64>, (#\w+)>, tensor<128x4xi64", ttgir)
    assert f"{layout} = #ttg.blocked<{{sizePerThread = [1, 1], threadsPerWarp = [8, 4]" in ttgir


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_segments_stream_in_vectors_without_atomics(dtype):
    with record(compile=False) as launches:
        segment_csr(meta(ROWS, 128, dtype=dtype), meta(SLOTS + 1, dtype=torch.long))
    code = MachineCode(launches[-1].compiled)
    assert (code.widest("LDG"), code.widest("STG"), code.widest("REDG")) == (128, 128, 0)


@pytest.mark.parametrize(
    ("rule", "deterministic"), [("error", False), ("error", True), ("wrap", True), ("skip", True)]
)
def test_bad_indices_reach_a_device_assertion(rule, deterministic):
    first, *_ = recorded(scatter, 4, out_of_range=rule, deterministic=deterministic)
    assert ("__assertfail" in first.compiled.asm["ptx"]) == (rule != "skip")


def test_nothing_is_out_of_bounds_while_an_assertion_is_pending(monkeypatch):
    """On a GPU the other threads run on. The interpreter checks each of their accesses."""
    failures = []
    monkeypatch.setattr(
        interpreter._Run, "_assert", lambda _, holds, message: failures.append(not holds.data.all())
    )
    src = torch.ones(260, 4)
    with interpret():
        indptr = torch.tensor([-5, 2**40, 3, 5, 2, 261])
        assert segment_csr(src, indptr)[:, 0].tolist() == [0, 0, 2, 0, 0]
        for reduce in ("sum", "mul"):
            assert scatter(src[:3], torch.tensor([-1, 0, 1]), 0, 1, reduce).tolist() == [[1] * 4]
    assert sum(failures) == 4  # the chunks' stage reads the offsets too


@pytest.mark.parametrize("reduce", ["update", "add", "mul", "max"])
def test_in_place_work_follows_the_updates(reduce):
    data, updates = meta(2**31 + 5, 4, dtype=torch.float16), meta(100, 4, dtype=torch.float16)
    with record(compile=False) as launches:
        scatter_nd_(data, meta(100, 1, dtype=torch.long), updates, reduce)
    assert max(launch.grid[0] for launch in launches) <= 4


def test_more_than_2_to_the_31_indices():
    with record() as launches:
        scatter_max(meta(2**20, 2**12), meta(2**20, 2**12, dtype=torch.long), 0, 2**20)
    for launch in launches:
        assert launch.launch.index_dtype == torch.int64
        audit(launch.compiled)


def test_scalar_atomics_with_64_bit_offsets_do_not_spill():
    assert MachineCode(accumulation(scatter_max, (2, 2**26, 127))).spilled_bytes == 0


def test_more_rows_than_torch_sorts_are_refused():
    src, index = meta(2**20, 2**12), meta(2**20, 2**12, dtype=torch.long)
    with record(compile=False), pytest.raises(ValueError, match=r"to sort .* fewer than 2\^31"):
        scatter(src, index, 0, 5, deterministic=True)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", [80, 100, "gfx942"])
@pytest.mark.thorough
def test_other_gpus(arch):
    _, peaks, weights, _ = recorded(scatter_softmax, 16, arch=arch)
    owner = recorded(scatter, 16, arch=arch, reduce="mul")[-1]
    assert all(launch.compiled.kernel for launch in (peaks, weights, owner))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        lambda x, i, n: scatter(x, i, 0, n, "mean"),
        lambda x, i, n: scatter(x, i, 0, n, deterministic=True),
        lambda x, i, n: scatter_max(x, i, 0, n),
        lambda x, i, n: scatter_softmax(x, i, 0, n),
        lambda x, i, n: scatter_nd_(meta(n, x.shape[1], dtype=x.dtype), i[:, None], x),
        lambda x, i, n: scatter_nd_(meta(n, x.shape[1], dtype=x.dtype), i[:, None], x, "mul"),
        lambda x, i, n: segment_csr(x, meta(n + 1, dtype=i.dtype)),
    ],
    ids=["mean", "deterministic", "arg", "softmax", "update", "mul", "csr"],
)
def test_changing_sizes_cause_few_compilations(call, dtype):
    with record(compile=False) as launches:
        for rows, slots in [(1, 1), (2, 17), (16, 16), (1001, 3), (ROWS, SLOTS)]:
            for cols in (1, 2, 4, 7, 8, 12, 16, 17, 52, 64, 65, 512):
                call(meta(rows, cols, dtype=dtype), meta(rows, dtype=torch.long), slots)
    variants = {(stage_of(each.launch), each.launch.signature) for each in launches}
    assert max(collections.Counter(name for name, _ in variants).values()) <= 12


@pytest.mark.parametrize(
    "call",
    [
        lambda x, i: scatter(x, i, 0, SLOTS, "mean"),
        lambda x, i: scatter(x, i, 0, SLOTS, "max"),
        lambda x, i: scatter(x, i, 0, SLOTS, "mul"),
        lambda x, i: scatter_max(x, i, 0, SLOTS).values,
        lambda x, i: scatter_softmax(x, i, 0, SLOTS),
        lambda x, i: tkernels.scatter_log_softmax(x, i, 0, SLOTS),
        lambda x, i: tkernels.scatter_logsumexp(x, i, 0, SLOTS),
        lambda x, i: tkernels.scatter_nd(meta(SLOTS, 64), i[:, None], x, "min"),
        lambda x, i: segment_csr(x, i[: SLOTS + 1], "max"),
    ],
    ids=["mean", "max", "mul", "arg", "softmax", "log_softmax", "logsumexp", "nd", "csr"],
)
def test_backward_has_no_temporary_as_large_as_the_rows(call):
    src = meta(ROWS, 64).requires_grad_()
    with record(compile=False) as launches:
        out = call(src, meta(ROWS, dtype=torch.long))
        grad = torch.empty_like(out)
        with Allocations() as allocations:
            torch.autograd.grad(out, src, grad)
    scratch = [
        buffer.numel * buffer.dtype.itemsize
        for plan in launches.plans
        for buffer in plan.buffers
        if buffer not in plan.results
    ]
    sizes = allocations.sizes + allocations.in_place + scratch
    assert [n for n in sizes if n > src.nbytes / 8] == [src.nbytes]


@pytest.mark.parametrize(
    ("dtype", "reduce"), [(torch.float32, "max"), (torch.bfloat16, "sum"), (torch.int8, "mean")]
)
def test_a_few_rows_into_a_huge_target_take_little_scratch(dtype, reduce):
    into, src = meta(10**7, 128, dtype=dtype), meta(8, 128, dtype=dtype)
    with record(compile=False) as launches:
        scatter(src, meta(8, dtype=torch.long), reduce=reduce, into=into)
    assert sum(x.numel * x.dtype.itemsize for x in launches.plans[0].buffers) < 4 * src.nbytes


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("fn", [scatter, scatter_softmax])
def test_second_derivatives_sort_only_if_asked(fn, deterministic):
    src = meta(ROWS, 8).requires_grad_()
    with record(compile=False):
        out = fn(src, meta(ROWS, dtype=torch.long), 0, SLOTS, deterministic=deterministic)
        (force,) = torch.autograd.grad(out.square().sum(), src, create_graph=True)
    with record(compile=False) as launches:
        force.square().sum().backward()
    names = {launch.name for launch in launches}
    assert names & {"slot_kernel", "accumulate_kernel"} == {
        "slot_kernel" if deterministic else "accumulate_kernel"
    }


def test_backward_of_a_half_precision_mean_makes_no_float32_copy():
    src = meta(ROWS, 64, dtype=torch.float16).requires_grad_()
    with record(compile=False):
        out = scatter(src, meta(ROWS, dtype=torch.long), 0, SLOTS, "mean")
        grad = torch.empty_like(out)
        with Allocations() as allocations:
            torch.autograd.grad(out, src, grad)
    assert sum(allocations.sizes) == src.nbytes + 4 * SLOTS
