import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import ops

import tkernels
from tests.ops.matching import serial
from tests.ops.matching.test_argmax import forces
from tests.support import INF, NAN, assert_equal, boxes, meta, scrambled
from tkernels.ops.matching import lists


def coarse(*shape):
    """Few distinct boxes, so that IoUs tie and rows compete for anchors."""
    return (
        (torch.randint(0, 4, (*shape, 2, 2)) + torch.tensor([[0], [1]]))
        .cumsum(-2)
        .flatten(-2)
        .float()
    )


def expected(gt, anchors, force, above=0.0, gt_mask=None, anchor_mask=None):
    return serial.argmax(ops.box_iou(gt, anchors), 0.6, 0.3, force, above, gt_mask, anchor_mask)


@forces
@pytest.mark.parametrize("above", [0.0, -INF])
def test_one_image(backend, force, above):
    gt, anchors = coarse(11), coarse(300)
    gt[2] += 50  # overlaps nothing
    gt[5, 1], anchors[7, 0] = NAN, NAN
    actual = backend(tkernels.assign_boxes, gt, anchors, 0.6, 0.3, force=force, force_above=above)
    assert_equal(tuple(actual), expected(gt, anchors, force, above))


@forces
@pytest.mark.parametrize("offset", [0, 1])
def test_tiles_that_a_box_misses(backend, force, offset):
    """Anchors in a row, so that most tiles are skipped; some hold a NaN, infinity or no anchor."""
    along = torch.tensor([3.0, 0, 3, 0])
    anchors = coarse(2, 640) + torch.arange(640)[:, None] // 8 * along
    gt = coarse(2, 70) + torch.randint(90, (2, 70, 1)) * along
    anchors[0, 70, 1], anchors[0, 140, 3], anchors[0, 200, 1::2] = NAN, INF, INF
    gt[0, 3, 3], gt[0, 40, 1], gt[1, 0, 0] = INF, NAN, NAN
    gt_mask, anchor_mask = torch.rand(2, 70) < 0.8, torch.rand(2, 640) < 0.9
    anchor_mask[1, :128] = False
    options = {"force": force, "force_above": -INF}
    masks = {"gt_mask": gt_mask, "anchor_mask": anchor_mask}
    actual = backend(tkernels.assign_boxes, gt, anchors, 0.6, 0, offset=offset, **options, **masks)
    iou = backend(tkernels.box_iou, gt, anchors, offset=offset)
    images = zip(iou, gt_mask, anchor_mask, strict=True)
    wanted = serial.stack(serial.argmax(x, 0.6, 0, force, -INF, *masks) for x, *masks in images)
    assert_equal(tuple(actual), wanted)


@forces
def test_padded_batch(backend, force):
    gt, anchors = coarse(3, 10), coarse(3, 40)
    gt_mask, anchor_mask = torch.rand(3, 10) < 0.6, torch.rand(3, 40) < 0.8
    gt_mask[1] = False
    options = {"force": force, "gt_mask": gt_mask, "anchor_mask": anchor_mask}
    images = zip(gt, anchors, gt_mask, anchor_mask, strict=True)
    wanted = serial.stack(expected(g, a, force, 0.0, *masks) for g, a, *masks in images)
    assert_equal(tuple(backend(tkernels.assign_boxes, gt, anchors, 0.6, 0.3, **options)), wanted)
    gt, anchors = scrambled(gt, gt_mask), scrambled(anchors, anchor_mask)
    assert_equal(tuple(backend(tkernels.assign_boxes, gt, anchors, 0.6, 0.3, **options)), wanted)


@pytest.mark.sweep
@pytest.mark.parametrize("counts", [(3, 0, 9), (0, 0, 0)])
@pytest.mark.parametrize("anchors", ["shared", "repeated", "equal", "ragged"])
def test_lists(backend, counts, anchors):
    gt, one = [boxes(n) for n in counts], boxes(30)
    each = {"equal": list(boxes(3, 30)), "ragged": [boxes(n) for n in (30, 12, 0)]}.get(
        anchors, [one] * 3
    )
    actual = backend(
        tkernels.assign_boxes, gt, one if anchors == "shared" else each, 0.6, 0.3, force="ties"
    )
    assert actual.indices.shape == (3, 30)
    for image, (g, a) in enumerate(zip(gt, each, strict=True)):
        assert_equal(tuple(x[image, : len(a)] for x in actual), expected(g, a, "ties"))
        assert (actual.indices[image, len(a) :] == -2).all()


@pytest.mark.parametrize("beyond", [0, 1])
def test_a_list_is_masked_alike_on_the_host_and_on_the_device(beyond):
    width = lists.HOST_MASK_ELEMENTS // 4 + beyond
    images = [boxes(n) for n in (0, width, 1, width - 1)]
    padded, _, mask, _ = lists.as_batch(images, boxes(1), None, None, "xyxy")
    assert_equal([each[real] for each, real in zip(padded, mask, strict=True)], images)


@pytest.mark.may_launch_nothing
def test_no_images(backend):
    assert backend(tkernels.assign_boxes, [], boxes(5)).indices.shape == (0, 5)


@pytest.mark.parametrize(
    ("first", "second"), [(torch.float32, torch.bfloat16), (torch.int32, torch.float64)]
)
def test_equals_the_two_steps_bit_for_bit(backend, first, second):
    gt, anchors, options = (
        boxes(2, 5).to(first),
        boxes(4200).to(second),
        {"fmt": "cxcywh", "offset": 1},
    )
    iou = backend(tkernels.box_iou, gt, anchors, **options)
    two_steps = backend(tkernels.argmax_match, iou, 0.7, 0.3, force="ties")
    actual = backend(tkernels.assign_boxes, gt, anchors, 0.7, 0.3, force="ties", **options)
    assert_equal(tuple(actual), tuple(two_steps))


@forces
@pytest.mark.kernel
def test_crowded_image_needs_three_launches_and_megabytes(force):
    with tkernels.testing.record(compile=False) as launches:
        tkernels.assign_boxes(meta(2000, 4), meta(500_000, 4), force=force)
    assert len(launches) <= 3
    assert sum(each.numel * each.dtype.itemsize for each in launches.plans[0].buffers) <= 32e6


def test_a_list_costs_a_fixed_number_of_operators():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.calls += 1
            return op(*args, **kwargs or {})

    def calls(images):
        gt, anchors = ([meta(n + more, 4) for n in range(images)] for more in (0, 5))
        with Count() as count:
            tkernels.assign_boxes(gt, anchors)
        return count.calls

    assert calls(3) == calls(30)


@pytest.mark.parametrize(
    ("gt", "anchors", "options", "error", "message"),
    [
        ([boxes(1)], [boxes(1)] * 2, {}, ValueError, "anchors must have 1 images like gt, got 2"),
        ([boxes(1)] * 3, boxes(2, 1), {}, ValueError, "must broadcast"),
        ([boxes(1), torch.ones(1, 5)], boxes(1), {}, ValueError, r"gt\[1\]\[\.\.\., :4\]"),
        ([boxes(1), boxes(1, 1)], boxes(1), {}, ValueError, r"gt\[1\] must have shape \[n, 4\]"),
        ([boxes(1), None], boxes(1), {}, TypeError, r"gt\[1\] must be a tensor"),
        (
            [boxes(1)],
            boxes(1),
            {"gt_mask": torch.ones(1, 1).bool()},
            ValueError,
            "gt_mask must be None",
        ),
        (
            boxes(2, 3),
            boxes(1),
            {"gt_mask": torch.ones(2, 4).bool()},
            ValueError,
            r"shape \[2, 3\], got \[2, 4\]",
        ),
    ],
)
def test_errors(gt, anchors, options, error, message):
    with pytest.raises(error, match=f"^assign_boxes: .*{message}"):
        tkernels.assign_boxes(gt, anchors, **options)
