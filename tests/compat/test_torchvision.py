import pytest
import torch
from torchvision import ops
from torchvision.models.detection import _utils

from tests.support import NAN, assert_equal, boxes
from tkernels.compat import torchvision as compat


@pytest.mark.parametrize("prefix", ["", "generalized_", "distance_", "complete_"])
def test_functions(backend, prefix):
    a, b = boxes(6), boxes(6)
    name = f"{prefix}box_iou"
    torch.testing.assert_close(backend(getattr(compat, name), a, b), getattr(ops, name)(a, b))
    if prefix:
        ours, theirs = getattr(compat, f"{name}_loss"), getattr(ops, f"{name}_loss")
        torch.testing.assert_close(backend(ours, a, b, "mean"), theirs(a, b, "mean"))


@pytest.mark.parametrize(
    ("name", "args"),
    [("Matcher", (0.5, 0.2)), ("Matcher", (0.5, 0.2, True)), ("SSDMatcher", (0.5,))],
)
def test_matchers(backend, name, args):
    iou = ops.box_iou(boxes(7), boxes(200))
    stray = torch.cat([iou, torch.zeros(1, 200)])  # a box that overlaps nothing
    for matrix in (iou, stray):
        assert_equal(
            backend(getattr(compat, name)(*args), matrix), getattr(_utils, name)(*args)(matrix)
        )


def test_known_faults_of_the_matcher_can_be_avoided():
    iou = torch.tensor([[0.6, 0.1, NAN], [0, 0, 0]])
    assert compat.Matcher(0.5, 0.4, True)(iou).tolist() == [0, 0, 1]
    assert compat.Matcher(0.5, 0.4, True, force_above=0)(iou).tolist() == [0, -1, -1]
    assert compat.Matcher(0.5, 0.4)(iou[:0]).tolist() == [-1, -1, -1]
