"""On Blackwell no multiply is fused with an add, though Triton 3.6's assembler would do so."""

import pytest

pytest.importorskip("triton")

import triton

import tkernels
from tests.ops.boxes.polygons import in_format, scattered
from tests.support import assert_equal, boxes, meta
from tkernels.runtime import compiler, unfused
from tkernels.testing import KernelFault, MachineCode, audit

pytestmark = pytest.mark.kernel

blackwell = pytest.mark.parametrize("arch", [100, 120])
FUSES = triton.knobs.nvidia.ptxas_blackwell.version == "12.9"
assignments = pytest.mark.parametrize(
    ("fmt", "force"),
    [
        ("xyxy", "bipartite"),
        ("cxcywha", "best"),
        pytest.param("cxcywha", "bipartite", marks=pytest.mark.thorough),
    ],
)


def assignment(fmt, force):
    """Every box comes twice, so a last bit would decide between its copies."""
    given = boxes(306) if fmt == "xyxy" else in_format(scattered(306), fmt)
    gt, anchors = given[:6].repeat(2, 1), given[6:]
    return lambda: tkernels.assign_boxes(gt, anchors, 0.99, force=force, fmt=fmt).indices


@blackwell
@assignments
def test_nothing_is_fused(arch, fmt, force):
    with tkernels.testing.record(arch) as launches:
        assignment(fmt, force)()
    assert len(launches) == 3
    for launch in launches:
        audit(launch.compiled)


@blackwell
@assignments
def test_the_code_matches_as_the_cpu_does(arch, fmt, force):
    assign = assignment(fmt, force)
    wanted = assign()
    with tkernels.testing.execute(arch, seed=0) as runs:
        assert_equal(assign(), wanted)
    assert (wanted >= 0).any()
    assert any(run.compiled.metadata.ir_override for run in runs) == FUSES


def ciou_launch(arch):
    with tkernels.testing.record(arch, compile=False) as launches:
        tkernels.box_iou(meta(9, 4), meta(2048, 4), mode="ciou")
    return launches[0]


def build(compile, recorded, **options):
    options = {**compiler.OPTIONS, **compiler.NVIDIA_OPTIONS, **options}
    options["num_warps"] = recorded.launch.num_warps
    return compile(compiler.source(recorded.launch), compiler.target(recorded.arch), options)


@blackwell
def test_left_to_itself_only_that_assembler_fuses(arch):
    recorded = ciou_launch(arch)
    audit(recorded.compiled)
    plain = build(triton.compile, recorded)
    assert "mul.rn.f32x2" in plain.asm["ptx"]
    if FUSES:
        with pytest.raises(KernelFault, match="that the assembler fused"):
            audit(plain)
    else:
        audit(plain)


@blackwell
def test_the_audit_sees_what_any_assembler_fuses(arch, tmp_path):
    """Without `.rn`, an assembler may fuse. The multiply-adds of divisions do not count."""
    recorded, path = ciou_launch(arch), tmp_path / "loose.ptx"
    code = MachineCode(recorded.compiled)
    assert code.opcodes["FFMA"] > 0
    assert code.fusions == []
    ptx = recorded.compiled.asm["ptx"]
    for operation in ("add", "sub", "mul"):
        ptx = ptx.replace(f"{operation}.rn.", f"{operation}.")
    path.write_text(ptx)
    loose = build(triton.compile, recorded, enable_fp_fusion=True, ir_override=str(path))
    with pytest.raises(KernelFault, match="that the assembler fused"):
        audit(loose)


@pytest.mark.parametrize("variable", ["TRITON_STORE_BINARY_ONLY", "TRITON_KERNEL_OVERRIDE"])
def test_that_assembler_is_refused_if_it_cannot_be_stopped(variable, monkeypatch, tmp_path):
    monkeypatch.setattr(unfused, "FIRST_SOUND_PTXAS", (99, 0))
    monkeypatch.setenv(variable, "1")
    for folder in ("TRITON_CACHE_DIR", "TRITON_OVERRIDE_DIR"):
        monkeypatch.setenv(folder, str(tmp_path))
    with pytest.raises(RuntimeError, match=rf"ptxas \d+\.\d+ would fuse .* Unset .*{variable}"):
        build(unfused.compile, ciou_launch(100))
