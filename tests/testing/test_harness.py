"""The interpreter, the emulator and the audit must catch each fault planted in a kernel's source,
and pass the same kernel without it."""

import types

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl
from triton.language.extra import libdevice

import tkernels
from tests.support import NAN, assert_equal, boxes, meta
from tkernels.runtime import compiler
from tkernels.runtime.arguments import Const, number_of
from tkernels.runtime.call import Gpu
from tkernels.runtime.plan import Operand, Plan, Tracer
from tkernels.testing import (
    DeviceAssertion,
    KernelFault,
    MachineCode,
    OutOfBounds,
    audit,
    executor,
    interpreter,
)

pytestmark = pytest.mark.kernel


def planned(kernel, programs, x, out_dtype, *args, size=8):
    """`kernel(out, x, *args)`. It may write `x` if there is no `out_dtype`."""
    plan = Plan("test", Gpu("", 90, 1), x.device, [Operand.of(x)], () if out_dtype else (0,))
    call = Tracer(plan, [x])
    outputs = [call.empty((size,), out_dtype)] if out_dtype else []
    plan.results = [*plan.buffers]
    call.key.append(object())  # nothing here is cached
    call.launch(kernel, programs, 4, (*outputs, x, *args))
    return plan


def runner(launcher_type):
    def run(kernel, programs, x, out_dtype, *args, seed=None, size=8):
        plan = planned(kernel, programs, x, out_dtype, *args, size=size)
        return launcher_type(plan.gpu, seed).replay(plan)(x)

    return run


interpreted, executed = runner(interpreter.Interpreter), runner(executor.Emulator)


@pytest.fixture(params=[interpreted, executed], ids=["interpreted", "executed"])
def run(request):
    return request.param


def compiled(kernel, *args, arch=90):
    return compiler.compile_launch(
        planned(kernel, 1, torch.ones(8), torch.float32, *args).launches[0], arch
    )


@triton.jit
def copy(out_ptr, x_ptr, n, read_step, write_shift):
    i = tl.arange(0, 8)
    tl.store(out_ptr + i + write_shift, tl.load(x_ptr + i * read_step, i < n), i < n)


def test_a_sound_kernel_passes(run):
    x = torch.arange(16.0)[::2]
    assert_equal(run(copy, 1, x, x.dtype, 8, 2, 0), x)


@triton.jit
def load_nothing(out_ptr, x_ptr, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(out_ptr + i, tl.load(x_ptr + i, i < 0, 0))


@pytest.mark.parametrize("size", [1, 8])
def test_a_masked_load_gives_its_default(run, size):
    x = torch.ones(8)
    assert_equal(run(load_nothing, 1, x, x.dtype, Const(size), size=size), torch.zeros(size))


@pytest.mark.parametrize("shift", [1, -1, 2**20])
def test_out_of_bounds_store(run, shift):
    with pytest.raises(OutOfBounds, match="store out of bounds"):
        run(copy, 1, torch.ones(8), torch.float32, 8, 1, shift)


def test_load_from_a_gap_between_strides(run):
    with pytest.raises(OutOfBounds, match="load out of bounds, at offset 1 of argument 0"):
        run(copy, 1, torch.ones(16)[::2], torch.float32, 8, 1, 0)


def test_load_beyond_a_view_into_its_storage(run):
    with pytest.raises(OutOfBounds):
        run(copy, 1, torch.ones(16)[:7], torch.float32, 8, 1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_unwritten_element(run, dtype):
    with pytest.raises(KernelFault, match=r"1 elements .* never written, the first at offset 7"):
        run(copy, 1, torch.ones(8, dtype=dtype), dtype, 7, 1, 0)


@triton.jit
def misuse(out_ptr, x_ptr, FAULT: tl.constexpr):
    i = tl.arange(0, 128)
    if FAULT == "uninitialised":
        tl.atomic_add(out_ptr + i, 1.0)
    tl.store(out_ptr + i, tl.program_id(0) if FAULT == "programs differ" else 1)
    if FAULT == "input":
        tl.store(x_ptr + i, 0)
    if FAULT == "lanes differ":
        tl.store(out_ptr + i // 2, i)
    if FAULT == "barrier":
        tl.debug_barrier()
    if FAULT == "read back" or FAULT == "barrier":
        tl.device_assert(tl.load(out_ptr + 127 - i) == 1)
    if FAULT == "assertion":
        tl.device_assert(i < 7, "seven")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("uninitialised", "atomic reads an element .* never written"),
        ("programs differ", "two programs write different values|store after another program's"),
        ("lanes differ", "two lanes"),
        ("input", "which is an input"),
        ("read back", "race: load|load reads an element .* never written"),
    ],
)
def test_misuse_of_memory(run, fault, message):
    with pytest.raises(KernelFault, match=message):
        run(misuse, 2, torch.ones(128), torch.float32, fault, size=128)


@pytest.mark.parametrize("fault", ["none", "barrier"])
def test_equal_stores_and_reading_back_after_a_barrier_are_allowed(run, fault):
    assert (run(misuse, 2, torch.ones(8), torch.float32, fault, size=128) == 1).all()


@triton.jit
def count_up(x_ptr, BARRIER: tl.constexpr):
    count = tl.load(x_ptr)
    if BARRIER:
        tl.debug_barrier()
    tl.store(x_ptr, count + 1)


def test_what_every_warp_loads_is_overwritten_only_after_a_barrier():
    x = torch.ones(1)
    with pytest.raises(KernelFault, match="a slower warp may yet load"):
        interpreted(count_up, 1, x, None, False)
    with pytest.raises(KernelFault, match="race: load after another warp's store"):
        executed(count_up, 1, x.clone(), None, False)
    interpreted(count_up, 1, x, None, True)
    executed(count_up, 1, x, None, True)
    assert x.item() == 3


def test_device_assertion_fires_and_is_compiled_in(run):
    with pytest.raises(DeviceAssertion, match="seven"):
        run(misuse, 40, torch.ones(8), torch.float32, "assertion", seed=0, size=128)
    assert "__assertfail" in compiled(misuse, "assertion").asm["ptx"]


@triton.jit
def increment(x_ptr, HOW: tl.constexpr):
    if HOW == "atomic":
        tl.atomic_add(x_ptr, 1)
    elif HOW == "two atomics":
        tl.atomic_xchg(x_ptr, tl.atomic_add(x_ptr, 0) + 1)
    else:
        tl.store(x_ptr, tl.load(x_ptr) + 1)


def count(run, how, seed):
    run(increment, 20, x := torch.zeros(1, dtype=torch.int32), None, how, seed=seed)
    return x.item()


def test_lost_update(run):
    assert count(run, "atomic", seed=0) == 20
    assert count(run, "two atomics", seed=None) == 20  # running in order hides it
    assert count(run, "two atomics", seed=0) < 20
    with pytest.raises(KernelFault, match="race"):
        count(run, "plain", seed=None)


def test_a_seed_fixes_the_interleaving(run):
    first, again = ([count(run, "two atomics", seed) for seed in range(8)] for _ in range(2))
    assert first == again
    assert len(set(first)) > 1


@triton.jit
def flawed(out_ptr, x_ptr, FLAW: tl.constexpr):
    i = tl.arange(0, 8)
    x = tl.load(x_ptr + i, volatile=FLAW == "small volatile block")
    if FLAW == "branch on a block":
        if x > 0:
            x += 1
    if FLAW == "approximate division":
        x = 1 / x
    if FLAW == "fence":
        tl.atomic_add(x_ptr + i, x)
    tl.store(out_ptr + i, x)


def test_a_kernel_that_interprets_but_does_not_compile():
    assert (
        interpreted(flawed, 1, torch.ones(8), torch.float32, "branch on a block").tolist()
        == [2] * 8
    )
    with pytest.raises(triton.CompilationError):
        compiled(flawed, "branch on a block")


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("small volatile block", "smaller than the program"),
        ("approximate division", "div_rn"),
        ("fence", "fences"),
    ],
)
@pytest.mark.parametrize("arch", [90, "gfx942"])
def test_audit(flaw, message, arch):
    audit(compiled(flawed, "none", arch=arch))
    with pytest.raises(KernelFault, match=message):
        audit(compiled(flawed, flaw, arch=arch))


def test_audit_of_amd_code_sees_spills_and_assertions():
    asserting = compiled(misuse, "assertion", arch="gfx942")
    audit(asserting)
    for old, new, message in [
        ("s_trap", "s_nop", "lost its device assertion"),
        (".vgpr_spill_count: 0", ".vgpr_spill_count: 12", "spills registers"),
    ]:
        edited = types.SimpleNamespace(**vars(asserting))
        edited.asm = {**asserting.asm, "amdgcn": asserting.asm["amdgcn"].replace(old, new)}
        with pytest.raises(KernelFault, match=message):
            audit(edited)
    with pytest.raises(ValueError, match="must be for an NVIDIA GPU, got gfx942"):
        MachineCode(asserting)


def test_audit_sees_spills_and_launcher_options():
    with tkernels.testing.record(compile=False) as launches:
        tkernels.box_iou(meta(9, 4), meta(2048, 4))
    options = {"maxnreg": 32, "enable_fp_fusion": True, "debug": True}
    squeezed = triton.compile(compiler.source(launches[0].launch), compiler.target(90), options)
    assert MachineCode(squeezed).spilled_bytes > 0
    with pytest.raises(KernelFault, match=r"spills.*may fuse.*traps integer overflow"):
        audit(squeezed)
    options = {**compiler.OPTIONS, "debug": False}
    silent = triton.compile(compiler.source(launches[0].launch), compiler.target(90), options)
    with pytest.raises(KernelFault, match="assertions turned off"):
        audit(silent)


@triton.jit
def compute(out_ptr, x_ptr, number, F: tl.constexpr):
    i = tl.arange(0, 2)
    tl.store(out_ptr + i, F(tl.load(x_ptr + i), number))


@triton.jit
def _same(x, number):
    return x


@triton.jit
def _bfloat16_sum(x, number):
    return x + x + 1.0


@triton.jit
def _maximum(x, number):
    return tl.maximum(x, number)


@triton.jit
def _loop(x, number):
    for _ in range(number.to(tl.int32)):
        x += 1
    return x


@triton.jit
def _plus(x, number):
    return x + number


@triton.jit
def _fma(x, number):
    return tl.fma(x, x, -x * x)


@triton.jit
def _double(x, number):
    return x + x


@triton.jit
def _fmod(x, number):
    return libdevice.fmod(x, number)


@triton.jit
def _product(a, b):
    return a * b


@triton.jit
def _scan_and_reduce(x, number):
    return tl.associative_scan(x, 0, _product) + tl.reduce(x, 0, _product)


@pytest.mark.parametrize(
    ("function", "x", "number", "expected"),
    [
        (
            _same,
            torch.tensor([1 + 3 / 256, 1 + 1 / 256]),
            0,
            torch.tensor([1 + 4 / 256, 1]).bfloat16(),
        ),
        (_same, torch.tensor([3, -259]), 0, torch.tensor([3, -260]).bfloat16()),
        (_bfloat16_sum, torch.tensor([1.5, -4]).bfloat16(), 0, torch.tensor([4.0, -7])),
        (_maximum, torch.tensor([NAN, 3]), 1, torch.tensor([1.0, 3])),
        (_loop, torch.zeros(2), 3, torch.full([2], 3.0)),
        (_plus, torch.zeros(2).double(), 0.1, torch.full([2], 0.1).double()),
        (_fma, torch.tensor([4097.0, 2]), 0, torch.tensor([1.0, 0])),
        (_double, torch.tensor([True, False]), 0, torch.tensor([False, False])),
        (_fmod, torch.tensor([2.0**30, -7]), 3, torch.tensor([1.0, -1])),
        (_scan_and_reduce, torch.tensor([2, 3]), 0, torch.tensor([8, 12])),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_computes_as_compiled_code_does(run, function, x, number, expected):
    assert_equal(
        run(compute, 1, x, expected.dtype, number_of(torch.float32)(number), function, size=2),
        expected,
    )


def test_a_float_argument_must_have_a_type():
    with pytest.raises(TypeError, match=r"wrap 0\.1 in number_of"):
        interpreted(compute, 1, torch.ones(2), torch.float32, 0.1, _plus, size=2)


def test_the_language_is_restored_even_after_a_fault():
    before = dict(vars(tl)), dict(vars(tl.tensor))
    with pytest.raises(OutOfBounds):
        interpreted(copy, 3, torch.ones(8), torch.float32, 8, 1, 1, seed=1)
    assert (dict(vars(tl)), dict(vars(tl.tensor))) == before


def test_record_runs_nothing_and_modes_nest():
    data, index = torch.zeros(3), torch.tensor([[1]])
    with tkernels.testing.record() as recorded:
        tkernels.scatter_nd_(data, index, torch.ones(1), "add")
        with tkernels.testing.interpret() as interpreted:
            assert tkernels.add(data, 2).tolist() == [2, 2, 2]
    assert tkernels.add(data, 1).tolist() == [1, 1, 1]
    assert (len(recorded), len(interpreted), recorded[0].grid) == (1, 1, (1,))
    assert recorded[0].compiled.name == recorded[0].name


def test_record_follows_meta_tensors_through_backward():
    x = boxes(3).to("meta").requires_grad_()
    with tkernels.testing.record(compile=False) as launches:
        tkernels.box_iou_loss(x, x, reduction="sum").backward()
    assert [launch.name for launch in launches] == ["iou_pairs_kernel", "iou_pairs_backward_kernel"]
