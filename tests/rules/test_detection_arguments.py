"""Arguments in the forms that detection code has them."""

import enum

import pytest
import torch
from torchvision.tv_tensors import BoundingBoxes, BoundingBoxFormat

import tkernels
from tests.support import NAN, assert_equal, boxes, meta

WITH_A_FORMAT = {
    "box_iou": lambda x, fmt: tkernels.box_iou(x, x.flip(0), fmt),
    "box_iou_loss": lambda x, fmt: tkernels.box_iou_loss(x, x.flip(0), fmt),
    "assign_boxes": lambda x, fmt: tkernels.assign_boxes([x[:3]], x, 0.2, fmt=fmt),
    "nms": lambda x, fmt: tkernels.nms(x, x[:, 0], 0.2, fmt=fmt),
    "compat": lambda x, fmt: tkernels.compat.torchvision.box_iou(x, x, fmt),
}
WITH_A_THRESHOLD = {
    "nms": lambda x, at: tkernels.nms(x, x[:, 0], at),
    "assign_boxes": lambda x, at: tkernels.assign_boxes(x[:3], x, at, at / 2, force_above=at),
    "argmax_match": lambda x, at: tkernels.argmax_match(x / 200, at),
    "bipartite_match": lambda x, at: tkernels.bipartite_match(x.T / 800, at),
    "linear_assignment": lambda x, at: tkernels.linear_assignment(x / 20, limit=at),
}


@pytest.mark.parametrize("name", WITH_A_FORMAT)
@pytest.mark.parametrize("fmt", ["XYXY", "XYWH", "CXCYWH"])
def test_formats(name, fmt):
    call, typed = WITH_A_FORMAT[name], BoundingBoxes(boxes(20), format=fmt, canvas_size=(99, 99))
    expected = call(typed.data.as_subclass(torch.Tensor), fmt.lower())
    assert_equal((call(typed, typed.format), call(typed, fmt)), (expected, expected))


@pytest.mark.parametrize("fmt", [enum.Enum("Format", "YXYX").YXYX, "YXYX", None])
def test_another_format_is_refused_as_it_was_spelt(fmt):
    with pytest.raises(ValueError, match=f"fmt must be one of .*, got {fmt!r}"):
        tkernels.box_iou(boxes(2), boxes(2), fmt)


@pytest.mark.parametrize("name", WITH_A_THRESHOLD)
def test_a_threshold_may_be_a_0d_cpu_tensor(name):
    call, x, at = WITH_A_THRESHOLD[name], boxes(20), torch.tensor(0.25)
    assert_equal(call(x, at), call(x, 0.25))
    assert call(meta(20, 4), at)[0].is_meta
    with pytest.raises(
        TypeError, match=r"0-d CPU tensor, got a float32 tensor of shape \[\] on meta"
    ):
        call(x, meta())
    with pytest.raises(ValueError, match="must be a number, got NaN"):
        call(x, at * NAN)


def test_both_under_torch_compile():
    def suppress(x, at):
        return tkernels.nms(x, x[:, 0], at, fmt=BoundingBoxFormat.XYWH)

    compiled, x = torch.compile(suppress, backend="aot_eager"), boxes(20)
    for at in torch.tensor([0.1, 0.6]):
        assert_equal(compiled(x, at), suppress(x, at))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_labels_in_a_float_column(backend, dtype):
    kinds = torch.tensor([0.0, -0.0, 1, 1.5, 79, 1e30, NAN])
    which = torch.randint(7, (300,))
    table = torch.cat([boxes(300), torch.rand(300, 1), kinds[which, None]], 1).to(dtype)
    alone = 7 + torch.arange(300)  # NaN equals no label
    labels = which.clamp(min=1).where(which < 6, alone)

    def kept(labels):
        return backend(tkernels.nms, table[:, :4], table[:, 4], 0.2, labels=labels)

    assert_equal(kept(table[:, 5]), kept(labels))
