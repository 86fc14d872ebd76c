"""Every operator's manners on a GPU: streams, graphs, devices and never waiting."""

import pytest
import torch

import tkernels
from tests.rules.cases import each, make
from tkernels.testing.check.verdict import differences, differentiable_inputs, outputs

pytestmark = pytest.mark.cuda
SIZE = 300


def assert_right(case, actual, inputs):
    on_host = differentiable_inputs(case, tuple(x.cpu() for x in inputs))
    assert not list(differences(case, actual, outputs(case.run, on_host)))


@each()
def test_no_call_waits_for_the_gpu(case):
    inputs = make(case, SIZE, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = outputs(case.run, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(case, actual, inputs)


@each()
def test_sizes_that_change(case):
    for size in (SIZE, SIZE + 8, SIZE + 4):
        inputs = make(case, size, "cuda")
        assert_right(case, outputs(case.run, inputs), inputs)


@each()
def test_a_side_stream(case):
    """The inputs are written late, so a kernel on any other stream would read zeros."""
    late = make(case, SIZE, "cuda", gradients=False)
    outputs(case.run, differentiable_inputs(case, late))  # compiling would outlast the delay
    inputs = tuple(torch.zeros_like(x) for x in late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for target, values in zip(inputs, late, strict=True):
            target.copy_(values)
        actual = outputs(case.run, differentiable_inputs(case, inputs))
    torch.cuda.synchronize()
    assert_right(case, actual, late)


@each()
def test_a_graph_replays_on_new_values(case):
    static = make(case, SIZE, "cuda", gradients=False)
    outputs(case.run, differentiable_inputs(case, static))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = outputs(case.run, differentiable_inputs(case, static))
    for _ in range(2):  # the second replay finds the first's values in its scratch
        for target, values in zip(static, make(case, SIZE, gradients=False), strict=True):
            target.copy_(values)
        graph.replay()
        assert_right(case, actual, static)


def test_a_graph_holds_a_scalar_from_the_host():
    def gradient():
        leaf = x.detach().requires_grad_()
        return torch.autograd.grad(tkernels.pow(leaf, torch.tensor(2.0)).sum(), leaf)[0]

    x, graph = torch.tensor([1.0, 4.0], device="cuda"), torch.cuda.CUDAGraph()
    gradient()
    with torch.cuda.graph(graph):
        result = gradient()
    graph.replay()
    torch.testing.assert_close(result, 2 * x)


@each()
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(case):
    inputs = make(case, SIZE, "cuda:1")
    with torch.cuda.device(0):
        actual = outputs(case.run, inputs)
        assert torch.cuda.current_device() == 0
    assert {x.device for x in actual.values()} == {torch.device("cuda:1")}
    assert_right(case, actual, inputs)
