"""The backend fixtures, in a suite of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import loses_constants
from tkernels.runtime.arguments import const

SUITE = """
import pytest, torch, tkernels

def test_skips(kernels):
    pytest.skip("needs something")

def test_launches_nothing(kernels):
    pass

def test_launches(kernels):
    tkernels.add(torch.ones(2, device=kernels.device), 1)

@pytest.mark.sweep
def test_sweeps(kernels):
    test_launches(kernels)
"""


@pytest.mark.kernel
def test_a_test_must_launch_unless_it_skips(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    options = ["-v", "-p", "tests.conftest", "-c", "pyproject.toml", "-m", "kernel"]
    command = [sys.executable, "-m", "pytest", *options, "-p", "no:cacheprovider", tmp_path]
    out = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True
    ).stdout
    assert "test_skips[execute] SKIPPED" in out
    assert "test_launches_nothing[execute] FAILED" in out
    assert "test_sweeps[interpret] PASSED" in out
    assert "no kernel ran" in out
    assert " 1 failed, 2 passed, 1 skipped" in out
    assert "error" not in out.splitlines()[-1]


def test_arguments_that_triton_3_6_would_spoil_are_found():
    mixed = const("ciou"), 1.0
    assert loses_constants(((mixed, 2),))
    assert loses_constants(((const(2), mixed),))
    assert not loses_constants(((mixed, 2, const(2)),))
    assert not loses_constants(((2, mixed),))
