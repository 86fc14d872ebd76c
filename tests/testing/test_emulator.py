"""The PTX emulator: its counts, its arithmetic, and faults planted in the PTX itself."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

import tkernels
from tests.support import INF, NAN, assert_equal, dtypes
from tkernels.testing import DeviceAssertion, KernelFault, UnsupportedPtx, execute, executor
from tkernels.testing.ptx import kernel
from tkernels.testing.regions import Region

pytestmark = pytest.mark.kernel

# Thread t stores t, and then copies what thread t ^ 32 stored to the second half.
SWAP = """.visible .entry swap(.param .u64 p) {
 .reg .pred %p<2>; .reg .b32 %r<6>; .reg .b64 %rd<4>;
 ld.param.b64 %rd1, [p]; mov.u32 %r1, %tid.x; xor.b32 %r2, %r1, 32; setp.lt.u32 %p1, %r1, 32;
 mad.wide.u32 %rd2, %r1, 4, %rd1; mad.wide.u32 %rd3, %r2, 4, %rd1;
 st.global.b32 [%rd2], %r1; bar.sync 0; ld.global.b32 %r3, [%rd3]; st.global.b32 [%rd2+256], %r3;
 ret;
}"""


def launch(ptx, x, programs=1, warps=2):
    region = Region(0, "x", x.data_ptr(), x.itemsize, x.numel(), None, np.zeros(x.numel(), bool))
    return kernel.Kernel(ptx).launch([programs], warps, 0, [region.pointer], {0: region}, None)


def unset():
    return torch.full([128], -1, dtype=torch.int32)


def test_counts():
    work = launch(SWAP, x := unset())
    assert_equal(x[64:], torch.arange(64).int() ^ 32)
    assert (work.by_line.total(), work.longest) == (2 * 9, 9)  # the two moves are free
    assert (work.sectors_read, work.sectors_written, work.atomics) == (8, 16, 0)


LOAD = "ld.global.b32 {}, [%rd2];"
FOLLOW = "mad.wide.u32 %rd2, %r3, 4, %rd1; ld.global.b32 %r3, [%rd2];"  # x[i] is i
LOOP = "mov.u32 %r4, 0; $L: {} add.s32 %r4, %r4, 1; setp.lt.u32 %p0, %r4, 5; @%p0 bra $L;"


@pytest.mark.parametrize(
    ("body", "chain"),
    [
        ("", 0),
        (FOLLOW * 3, 3),
        (f"{LOAD.format('%r3')} {LOAD.format('%r5')} add.s32 %r3, %r3, %r5;", 1),
        (LOOP.format(FOLLOW), 5),
        (LOOP.format(f"{LOAD.format('%r5')} add.s32 %r3, %r3, %r5;"), 5),  # each trip waits
        (LOOP.format(LOAD.format("%r3")), 1),  # no trip does
        (f"setp.eq.u32 %p0, %r1, 99; @%p0 {LOAD.format('%r3')}", 0),  # no lane loads
        (f"{FOLLOW} bar.sync 0; bar.sync 0; {FOLLOW}", 3),  # the first load outlasts a barrier
        (f"@%p1 bra $A; {FOLLOW * 3} $A: bar.sync 0; @!%p1 bra $B; {FOLLOW * 2} $B:", 2 + 1 + 2),
        ("atom.global.add.u32 %r5, [%rd2], 0;", 0),
        ("atom.global.add.u32 %r3, [%rd2], 0;", 1),
    ],
)
def test_the_chain_of_loads_and_barriers(body, chain):
    middle = SWAP[SWAP.index("st.global") : SWAP.index("st.global.b32 [%rd2+256]")]
    ptx = SWAP.replace(middle, f"mov.u32 %r3, %r1; {body}")
    assert launch(ptx, torch.arange(128).int()).chain == chain


def test_a_path_follows_the_slowest_warp_from_barrier_to_barrier():
    three = "add.s32 %r4, %r1, 1;" * 3
    uneven = f"@%p1 bra $L1; {three} $L1: bar.sync 0; @!%p1 bra $L2; {three} $L2:"
    work = launch(SWAP.replace("bar.sync 0;", uneven), unset())
    assert (work.by_line.total(), work.longest) == (2 * (9 + 2 + 3), 9 + 2 + 2 * 3)


def test_atomics_are_counted_by_thread_and_by_address():
    adding = re.sub(r"st\.global.*", "@%p1 red.global.add.s32 [%rd1], 2;", SWAP)
    work = launch(adding, x := unset(), programs=3)
    assert (x[0], work.atomics, work.hottest, work.sectors_written) == (191, 96, 96, 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("+256", "+260", "store out of bounds, at offset 128 of x"),
        ("[%rd3]", "[%r2]", "far from any tensor"),
        ("global.b32 %r3, [%rd3]", "global.v2.b32 {%r3, %r4}, [%rd3]", "misaligned load of 8"),
        ("ld.global.b32 %r3, [%rd3]", "ld.shared.b32 %r3, [global_smem]", "of shared memory"),
        ("bar.sync 0;", "", "race: store after another warp's load, in x"),
        ("bar.sync 0;", "red.global.add.s32 [%rd3], 1; ret;", "store after another warp's atomic"),
        ("bar.sync", "@!%p1 ret; bar.sync", "a warp ended before a barrier"),
        ("bar.sync", "@%p1 ret; bar.sync", "a warp ended before a barrier"),
        ("bar.sync 0;", "@%p1 bra $L1; bar.sync 0; ret; $L1: bar.sync 0;", "different barriers"),
        ("bar.sync", "setp.eq.u32 %p1, %r1, 0; @%p1 bar.sync", "part of a warp skips a barrier"),
        ("ret;", "shfl.sync.bfly.b32 %r4, %r1, 1, 31, 255;", "a partial member mask"),
        ("ret;", "$L1: bra $L1;", "hang"),
    ],
)
def test_planted_faults(monkeypatch, old, new, message):
    monkeypatch.setattr(kernel, "HANG", 1000)
    with pytest.raises(KernelFault, match=message):
        launch(SWAP.replace(old, new), unset())


def test_a_race_is_remembered_past_a_later_programs_load():
    """Both programs load an element, and then the second changes it."""
    body = "ld.global.b32 %r3, [%rd2]; setp.eq.u32 %p1, %ctaid.x, 1; @%p1 st.global.b32 [%rd2], 5;"
    with pytest.raises(KernelFault, match="race: store after another program's load"):
        launch(re.sub(r"st\.global.*", body, SWAP), unset(), programs=2)


@pytest.mark.parametrize(
    ("old", "new", "unknown"),
    [
        ("xor.b32", "sad.u32", "sad.u32"),
        ("xor.b32", "xor.sat.b32", "xor.sat.b32"),
        ("xor.b32 %r2, %r1, 32", "max.u32 %r2, %r1, 32, 7", "max.u32"),
        ("ld.global", "ld.local", "ld.local.b32"),
        ("%tid.x", "%clock", "the operand %clock"),
        ("ret;", "ret; cp.async.wait_all;", "cp.async.wait_all"),  # even where it would not run
    ],
)
def test_nothing_unknown_is_skipped(old, new, unknown):
    with pytest.raises(UnsupportedPtx, match=f"^{unknown}$"):
        launch(SWAP.replace(old, new), unset())


def match_with_edited_ptx(monkeypatch, old, new):
    monkeypatch.setattr(executor, "assemble", lambda ptx: kernel.Kernel(re.sub(old, new, ptx)))
    score = torch.rand(5, 999)
    with execute(seed=0):
        actual = tkernels.bipartite_match(score)
    return all(map(torch.equal, actual, tkernels.bipartite_match(score)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r"bar\.sync\s+0;", "", "race: .* in shared memory"),
        (r"@%p\d+ ld\.global", "ld.global", "load out of bounds"),
    ],
)
def test_faults_planted_in_a_real_kernel_name_its_line(monkeypatch, old, new, message):
    with pytest.raises(KernelFault, match=message + r".*\nin \w+_kernel, program \d+, \w+\.py:\d+"):
        match_with_edited_ptx(monkeypatch, old, new)


def test_the_result_comes_from_the_ptx(monkeypatch):
    assert match_with_edited_ptx(monkeypatch, "^$", "")
    assert not match_with_edited_ptx(monkeypatch, r"max\.f32", "min.f32")


def test_a_bad_index_is_a_device_assertion():
    with execute(), pytest.raises(DeviceAssertion, match="scatter: index out of range"):
        tkernels.scatter(torch.ones(40, 8), torch.arange(40), 0, 39)


@dtypes([torch.float16, torch.bfloat16])
def test_every_half_and_every_tie_between_two_converts_as_in_torch(dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    ties = halves[:-1].float() / 2 + halves[1:].float() / 2
    wide = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * INF)])
    wide = torch.cat([wide, torch.tensor([65519.99, 65520, 3.39e38, 3.4e38, NAN, 1e-45])])
    with execute():
        assert_equal(tkernels.mul(halves, torch.ones(1)), halves.float())
        assert_equal(tkernels.mul(wide, 1, out=torch.empty_like(wide, dtype=dtype)), wide.to(dtype))


def test_runs_are_listed_as_they_end_and_the_seed_fixes_them():
    src, index = torch.randn(5000) * 10 ** torch.randint(8, (5000,)), torch.randint(50, (5000,))

    def total(seed):
        with execute(seed=seed) as runs:
            assert runs == []
            out = tkernels.scatter(src, index, 0, 50)
            (run,) = runs
        assert (run.name, run.grid, len(runs.plans)) == ("accumulate_kernel", (10,), 1)
        assert 0 < run.longest < run.instructions == sum(run.by_line.values())
        assert any(line.startswith("collisions.py:") for line in run.by_line)
        return out

    assert total(1).equal(total(1))
    assert not total(1).equal(total(2))


def test_threads_may_launch_at_once():
    inputs = [torch.rand(200_000) for _ in range(8)]
    with execute(seed=0), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(tkernels.add, inputs, inputs))
    assert_equal(results, [2 * x for x in inputs])


def test_only_nvidia_code_is_emulated():
    with pytest.raises(ValueError, match="arch must be an NVIDIA compute capability"):
        execute("gfx942").__enter__()


def test_only_execute_needs_a_c_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    program = (
        "from tkernels.cli import main;"
        "assert main(['check', 'eq']) == 0; exit(main(['check', 'eq', '--compiled']))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(
        r"tkernels check: .* needs a C compiler: .*no-such-compiler.*\n", done.stderr
    )
