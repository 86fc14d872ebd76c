"""The test launchers lie below both routes, and catch a fault that is planted in either."""

import pytest
import torch

pytest.importorskip("triton")

import tkernels
from tests.support import assert_equal, boxes
from tkernels.ops.elementwise import dense as sizes
from tkernels.ops.elementwise.operators import ARITHMETIC
from tkernels.runtime import dense
from tkernels.runtime.operator import Operator
from tkernels.testing import KernelFault, OutOfBounds

pytestmark = pytest.mark.kernel


@pytest.fixture(params=["execute", "interpret"])
def block(request):
    return getattr(tkernels.testing, request.param)


def plant(monkeypatch, size_function):
    """Give the arithmetic operators another size function."""
    types = ["Tensor?", "Tensor?", "Scalar?", "Scalar?", "str", "ScalarType?"]
    short_path = dense.ShortPath(ARITHMETIC, types, lambda: size_function)
    monkeypatch.setattr(ARITHMETIC, "short_path", short_path.run)


@pytest.mark.parametrize("configs", [{}, {"elementwise_flat": {"COLS": 512, "num_warps": 2}}])
def test_the_fixture_leaves_dense_calls_on_their_templates(kernels, monkeypatch, configs):
    monkeypatch.delattr(Operator, "_run_general")
    with kernels.using(**configs):
        for n in (1024, 2048, 4096):
            assert_equal(kernels(tkernels.add, x := torch.rand(n), 1), x + 1)
    programs = [launch.grid[0] for launch in kernels.launches]
    assert programs == ([2, 4, 8] if configs else [1, 2, 4])


def test_a_configuration_is_forced_on_the_general_route_too(kernels):
    x = kernels.put(torch.rand(4096))[::2]
    with kernels.using(elementwise_flat={"COLS": 512, "num_warps": 2}):
        assert_equal(tkernels.add(x, 1), x + 1)
    assert [launch.grid for launch in kernels.launches] == [(4,)]


def test_each_call_has_one_plan_whichever_route_it_takes(block):
    with block() as launches:
        for n in (70, 71, 72, 0):
            tkernels.box_iou(boxes(2), boxes(n))
    assert [plan.results[0].shape for plan in launches.plans] == [(2, n) for n in (70, 71, 72, 0)]
    planned = [launch for plan in launches.plans for launch in plan.launches]
    assert [each.launch for each in launches] == planned


@pytest.mark.parametrize(
    ("claimed", "error", "message"),
    [(9, OutOfBounds, "load out of bounds"), (7, KernelFault, "never written")],
)
def test_a_wrong_number_in_a_template(block, monkeypatch, claimed, error, message):
    def miscounting(call, dtype, a, *rest):
        size_class, (n, programs, *others) = sizes.binary(call, dtype, a, *rest)
        return size_class, (claimed if n == 8 else n, programs, *others)

    plant(monkeypatch, miscounting)
    with block():
        for shape in [(2, 3), (3, 5)]:
            tkernels.add(torch.ones(shape), 1)
        with pytest.raises(error, match=message):
            tkernels.add(torch.ones(4, 2), 1)


def test_a_size_function_that_takes_what_the_checks_refuse(block, monkeypatch):
    plant(monkeypatch, lambda call, dtype, a, b, *rest: sizes.binary(call, dtype, a, a, *rest))
    with block():
        tkernels.add(torch.ones(16), torch.ones(16))
        with pytest.raises(AssertionError, match="got past the checks that refuse it"):
            tkernels.add(torch.ones(16), torch.ones(17))


def test_an_argument_that_its_kernel_was_not_compiled_for(block, monkeypatch):
    def miscounting(*args):
        size_class, numbers = sizes.binary(*args)
        return size_class, tuple(54 if number == 56 else number for number in numbers)

    plant(monkeypatch, miscounting)
    with block():
        for cols in (64, 60):
            tkernels.add(torch.ones(16, cols), torch.ones(cols))
        with pytest.raises(AssertionError, match="compiled for a multiple of 4, and got 54"):
            tkernels.add(torch.ones(16, 56), torch.ones(56))


def test_a_template_that_cannot_be_made_costs_only_time(block, monkeypatch, failed_templates):
    def forgetful(*args):
        size_class, (n, *_) = sizes.binary(*args)
        return size_class, (n,)

    plant(monkeypatch, forgetful)
    with block() as launches:
        for n in (5, 300, 301, 5):
            assert_equal(tkernels.add(x := torch.rand(n, 2), 1), x + 1)
    assert len(launches) == len(launches.plans) == 4
    (record,) = failed_templates  # it is tried once
    assert "the size function lacks what was (5, 300)" in record.getMessage()
    failed_templates.clear()
