import pytest
import torch

import tkernels
from tkernels import cli
from tkernels.cli import main
from tkernels.runtime import mode
from tkernels.testing.check.cases import CASES

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("flags", [[], pytest.param(["--compiled"], marks=pytest.mark.thorough)])
def test_every_operator_passes(capsys, flags):
    assert main(["check", *flags]) == 0
    report = capsys.readouterr().out
    assert f"torch {torch.__version__}\nTriton " in report
    assert f"{len(CASES)} of {len(CASES)} passed" in report


@pytest.mark.thorough
@pytest.mark.parametrize(
    "operators", ["a*", "b*", "[c-l]*", "[m-r]*", "scatter", "scatter_*", "s[e-z]*"]
)
def test_every_dtype_passes(operators):
    assert main(["check", "--full", operators]) == 0


def test_compiled_code_is_checked_on_large_inputs(monkeypatch, capsys):
    monkeypatch.setattr(
        tkernels, "eq", lambda a, b: tkernels.ne(a, b) ^ (mode.current() is mode.ORDINARY)
    )
    assert main(["check", "--compiled", "add", "eq"]) == 1
    report = capsys.readouterr().out
    assert "Checking on the PTX for an H100" in report
    assert "float32, n = 20011: result" in report
    assert "Failed: eq\n" in report


@pytest.mark.thorough
def test_other_processes_compile_the_kernels_first(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tkernels.testing.check.report.passes", lambda *args: True)  # no kernel
    assert main(["check", "--compiled", "--jobs", "2", "eq"]) == 0
    assert "Compiled 2 of 2 calls in 2 processes" in capsys.readouterr().out
    assert len([*tmp_path.glob("*/binary_kernel.cubin")]) == 2


def crash(a, b):
    raise RuntimeError("an illegal memory access")


@pytest.mark.parametrize(
    ("faulty", "complaint"),
    [
        (lambda a, b: a + b + (a == 1), "result: Tensor-likes are not equal! Mismatched elements"),
        (lambda a, b: a + b * 2 - b.detach(), "gradient 1: Tensor-likes are not close"),
        (lambda a, b: (a + b).double(), "'dtype' do not match"),
        (lambda a, b: (a + b, a.data.zero_())[0], "input 0 was modified"),
        (crash, "float32, n = 37: RuntimeError: an illegal memory access"),
    ],
)
def test_a_fault_is_reported_and_the_rest_still_run(monkeypatch, capsys, faulty, complaint):
    def add(a, b):
        is_reference = mode.current() is mode.ORDINARY and a.is_cpu
        return a + b if is_reference else faulty(a, b)

    monkeypatch.setattr(tkernels, "add", add)
    assert main(["check", "add", "eq", "--small"]) == 1
    report = capsys.readouterr().out
    assert complaint in report
    assert "1 of 2 passed" in report
    assert "Failed: add\n" in report


def test_refusals(monkeypatch, capsys):
    assert main(["check", "iou"]) == 1
    assert "no operator matches 'iou'; they are box_iou, " in capsys.readouterr().err
    monkeypatch.setattr(cli, "has_triton", lambda: False)
    assert main(["check"]) == 1
    assert "Triton is not installed" in capsys.readouterr().err
    assert main(["check", "--compiled"]) == 1
    assert "--compiled needs Triton" in capsys.readouterr().err
