import pytest
import torch
from torchvision import ops
from torchvision.models.detection import _utils

from tests.support import INF, NAN, assert_equal, boxes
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
    ours, theirs = getattr(compat, name), getattr(_utils, name)(*args)
    assert_equal(backend(ours(*args), iou), theirs(iou))
    assert_equal(backend(ours(*args), stray), theirs(iou))
    assert_equal(backend(ours(*args, force_above=-INF), stray), theirs(stray))


def test_a_box_that_overlaps_no_anchor_gets_none(backend):
    iou = torch.tensor([[0.6, 0.1, 0], [0, 0, 0]])
    assert backend(compat.Matcher(0.5, 0.4, True), iou).tolist() == [0, -1, -1]
    assert backend(compat.SSDMatcher(0.5), iou).tolist() == [0, -1, -1]


def test_nan_and_no_boxes_match_nothing():
    iou = torch.tensor([[0.6, 0.1, NAN], [0, 0, 0]])
    assert compat.Matcher(0.5, 0.4, True)(iou).tolist() == [0, -1, -1]
    assert compat.Matcher(0.5, 0.4)(iou[:0]).tolist() == [-1, -1, -1]
