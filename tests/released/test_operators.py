"""`torch.ops.tkernels`, called as the graphs that the release traced call it."""

import gzip
import io

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tkernels
from tests.released.interface import DATA


def unpacked(name):
    return io.BytesIO(gzip.decompress((DATA / name).read_bytes()))


OPERATORS = sorted({name for name, _, _ in torch.load(unpacked("calls.pt.gz"))})
BACKWARD = {"box_iou_backward", "scatter_spread", "scatter_tally"}


@pytest.mark.interpreted
@pytest.mark.parametrize("operator", OPERATORS)
def test_recorded_calls_give_the_recorded_results(operator, backend):
    def call(*args):
        result = getattr(torch.ops.tkernels, operator)(*args)
        return args[0] if result is None else result

    for name, args, expected in torch.load(unpacked("calls.pt.gz")):
        if name == operator:
            options = [x for x in args if not isinstance(x, torch.Tensor)]
            torch.testing.assert_close(
                backend(call, *args), expected, msg=lambda text, x=options: f"{x}: {text}"
            )


def test_an_exported_program_loads_and_gives_the_same_results():
    program = torch.export.load(unpacked("program.pt2.gz"))
    targets = {str(node.target) for node in program.graph.nodes}
    assert targets >= {f"tkernels.{name}.default" for name in set(OPERATORS) - BACKWARD}
    inputs, expected = torch.load(unpacked("program-results.pt.gz"))
    results = program.module()(*inputs)
    torch.testing.assert_close(tree_leaves(results), expected)
    types = {tkernels.Assignment, tkernels.Extremes, tkernels.Kept, tkernels.Matching}
    assert {type(result) for result in results} >= types
