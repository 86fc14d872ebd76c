import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import tkernels
from tests.rules.cases import (
    CASES,
    DEVICES,
    PLAINEST,
    Model,
    assert_agrees,
    each,
    is_plain,
    make,
    share,
)
from tests.support import assert_equal, boxes
from tkernels.compat import torch_scatter
from tkernels.testing.check.verdict import outputs


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


@each(quick=is_plain)
@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_serves_every_size(case, device):
    compiled = torch.compile(Model(case), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_agrees(case, compiled, make(case, 13, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for n in (29, 150):
            assert_agrees(case, compiled, make(case, n, device))


@each(share(0, 2), quick=is_plain)
def test_one_graph_for_fixed_sizes(case):
    """Sizes are then plain integers, which take other paths through the tracer."""
    compiled = torch.compile(Model(case), backend="eager", fullgraph=True, dynamic=False)
    assert_agrees(case, compiled, make(case))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x, indptr: torch_scatter.segment_max_csr(x, indptr[0]),
        lambda x, indptr: torch_scatter.segment_csr(x, indptr),
        lambda x, indptr: torch_scatter.gather_csr(x[:, :3], indptr, out=torch.zeros_like(x)),
    ],
    ids=["segment_max_csr", "segment_csr", "gather_csr"],
)
def test_adapters_that_count_segments(call, dynamic):
    inputs = torch.rand(2, 5), torch.tensor([[0, 1, 1, 2], [0, 2, 4, 5]])
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_equal(compiled(*inputs), call(*inputs))


@each(share(1, 2), quick=is_plain)
@pytest.mark.parametrize("device", DEVICES)
def test_export_save_and_load(case, device):
    example, other = (make(case, n, device, gradients=False) for n in (13, 29))
    varying = tuple(
        {axis: Dim.DYNAMIC for axis in range(x.dim()) if x.shape[axis] != y.shape[axis]}
        for x, y in zip(example, other, strict=True)
    )
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(case), example, dynamic_shapes=(varying,)), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_agrees(case, loaded, other)


@each([case for case in PLAINEST if case.operator in ("add", "box_iou", "nms", "scatter_max")])
@pytest.mark.may_launch_nothing
def test_a_compiled_call_reaches_the_kernels(kernels, case):
    """Except that elementwise operators become torch's own, so that they can be fused."""
    inputs = make(case, device=kernels.device)
    compiled = torch.compile(Model(case), backend="aot_eager", fullgraph=True)
    outputs(compiled, inputs)
    assert bool(kernels.launches) == (case.operator != "add")
    assert_agrees(case, compiled, inputs)


@pytest.mark.thorough
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("part", range(4))
def test_inductor(device, part):
    """It checks each result's strides against those promised, and reorders in-place calls."""
    cases = CASES[part::4]
    inputs = [make(case, device=device) for case in cases]
    run = torch.compile(
        lambda: [case.run(*each) for case, each in zip(cases, inputs, strict=True)], fullgraph=True
    )
    for position, (case, tensors) in enumerate(zip(cases, inputs, strict=True)):
        assert_agrees(case._replace(exact=False), lambda *_, at=position: run()[at], tensors)


SCORES, BOXES, CODES = torch.rand(5, 9), boxes(9), torch.arange(9).byte()
WITH_A_NUMBER = {
    "add": lambda x: tkernels.add(SCORES, x),
    "alpha": lambda x: tkernels.sub(SCORES, SCORES[0], alpha=x),
    "pow": lambda x: tkernels.pow(SCORES, x),
    "gt": lambda x: tkernels.gt(SCORES, x),
    "box_iou": lambda x: tkernels.box_iou(BOXES, BOXES, mode="diou", offset=x, eps=x),
    "assign_boxes": lambda x: tkernels.assign_boxes(BOXES[:3], BOXES, x),
    "nms": lambda x: tkernels.nms(BOXES, SCORES[0], x),
    "bipartite_match": lambda x: tkernels.bipartite_match(SCORES, x),
    "argmax_match": lambda x: tkernels.argmax_match(SCORES, x, x / 2),
    "scale": lambda x: tkernels.quantized_compare(CODES, CODES.flip(0), "lt", x, 0, 0.5, 1),
    "zero_point": lambda x: tkernels.quantized_compare(CODES, CODES, "lt", 1, int(x * 9), 2, 1),
    "max_out": lambda x: tkernels.nms(BOXES, SCORES[0], 0.5, max_out=int(x * 9)),
}


@pytest.mark.parametrize("name", WITH_A_NUMBER)
@pytest.mark.parametrize("dynamic", [None, pytest.param(True, marks=pytest.mark.thorough)])
def test_numbers_may_change(name, dynamic):
    call = WITH_A_NUMBER[name]
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for number in (0.25, 0.625, 0.875):
        assert_equal(compiled(number), call(number))


def test_dim_size_may_come_from_a_shape():
    def aggregate(x, source, target):
        return tkernels.scatter(x[source], target, 0, x.shape[0], "mean")

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(aggregate, backend=counter, fullgraph=True, dynamic=True)
    for nodes, edges in ((7, 20), (11, 45)):
        inputs = torch.rand(nodes, 3), *(torch.randint(nodes, (edges,)) for _ in "st")
        assert_equal(compiled(*inputs), aggregate(*inputs))
    assert counter.frame_count == 1


def test_lists_compile_at_fixed_sizes():
    def step(gt, anchors, scores):
        assigned = tkernels.assign_boxes(gt, anchors, force="ties")
        return assigned, tkernels.bipartite_match(scores, row_offsets=[0, 2, 5])

    inputs = [boxes(3), boxes(0)], [boxes(7), boxes(9)], SCORES
    assert_equal(torch.compile(step, backend="aot_eager", fullgraph=True)(*inputs), step(*inputs))
