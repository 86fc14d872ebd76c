import pytest
import torch
import torchvision

import tkernels
from tests.support import assert_equal, boxes
from tkernels.compat.torchvision import batched_nms, nms


@pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.may_launch_nothing), 20])
def test_nms(backend, n):
    box, scores = boxes(n), torch.randn(n)
    assert_equal(backend(nms, box, scores, 0.25), torchvision.ops.nms(box, scores, 0.25))


@pytest.mark.parametrize(
    "categories",
    [[0, 1, 5], [0.0, -0.0, 1.25, 1.75], [False, True]],
    ids=["int", "float", "bool"],
)
def test_batched_nms(backend, categories):
    box, scores, idxs = boxes(24), torch.rand(24), torch.tensor(categories * 12)[:24]
    expected = torchvision.ops.boxes._batched_nms_vanilla(box, scores, idxs, 0.125)
    assert_equal(backend(batched_nms, box, scores, idxs, 0.125), expected)
    assert len(torchvision.ops.nms(box, scores, 0.125)) < len(expected) < 24


@pytest.mark.kernel
def test_counts_of_boxes_share_kernels():
    with tkernels.testing.record(compile=False) as launches:
        for n in range(33, 129):
            batched_nms(boxes(n), torch.rand(n), torch.zeros(n), 0.5)
    assert len({each.launch.signature for each in launches}) == 4


def test_refusals():
    with pytest.raises(ValueError, match=r"torchvision.nms: boxes must have shape \[N, 4\]"):
        nms(boxes(2, 3), torch.rand(2, 3), 0.5)
    with pytest.raises(ValueError, match=r"torchvision.batched_nms: idxs must have shape \[N\]"):
        batched_nms(boxes(3), torch.rand(3), torch.zeros(2, 3).long(), 0.5)
    with pytest.raises(ValueError, match=r"scores must have shape \[..., 5\].* got \[6\]"):
        nms(boxes(5), torch.rand(6), 0.5)
