import pytest
import torch
import torchvision

import tkernels
from tests.sampling import sampled
from tests.support import FLOATS, INF, NAN, assert_equal, boxes, dtypes, far_apart
from tkernels import nms

SMALL_CHUNKS = {"nms_settle": {"CHUNK": 64, "num_warps": 1}}


def serial(box, scores, threshold, labels=None, mask=None, max_out=None):
    """The rule as it is stated, for one image of xyxy boxes."""
    box = box if box.dtype == torch.float64 else box.float()
    iou = torchvision.ops.box_iou(box, box)
    drops = (iou > torch.tensor(threshold, dtype=iou.dtype)).tolist()
    labels = [0] * len(box) if labels is None else labels.tolist()
    scores, kept = scores.tolist(), []
    real = [i for i, score in enumerate(scores) if score == score and (mask is None or mask[i])]
    for i in sorted(real, key=lambda i: -scores[i]):
        if not any(drops[k][i] and labels[k] == labels[i] for k in kept):
            kept.append(i)
    return kept[:max_out]


def assert_kept(result, expected, width):
    """`expected` is one list of indices for each image."""
    padded = torch.tensor([kept + [-1] * (width - len(kept)) for kept in expected]).long()
    assert_equal(result.indices.reshape(len(expected), width), padded)
    assert result.counts.flatten().tolist() == [len(kept) for kept in expected]
    assert result.counts.shape == result.indices.shape[:-1]


def in_a_row(n, step):
    """Boxes 10 wide, `step` apart."""
    shift = torch.tensor([step, 0, step, 0])
    return torch.tensor([0.0, 0, 10, 10]) + torch.arange(n)[:, None] * shift


@pytest.mark.parametrize("n", [1, 31, 32, 33, 129])
def test_equals_torchvision(backend, n):
    box, scores = boxes(n), torch.rand(n)
    result = backend(nms, box, scores, 0.3)
    assert isinstance(result, tkernels.Kept)
    assert_kept(result, [torchvision.ops.nms(box, scores, 0.3).tolist()], n)


@pytest.mark.parametrize("max_out", [None, 45])
def test_labels_and_masks_over_several_chunks(backend, max_out):
    box, scores, labels = boxes(2, 140), torch.rand(2, 140), torch.randint(3, (2, 140)) << 32
    mask = torch.rand(2, 140) < torch.tensor([[0.97], [0.5]])
    with backend.using(**SMALL_CHUNKS):
        result = backend(nms, box, scores, 0.25, labels=labels, mask=mask, max_out=max_out)
    expected = [serial(box[i], scores[i], 0.25, labels[i], mask[i], max_out) for i in range(2)]
    assert_kept(result, expected, max_out or 140)


@sampled(2, max_out=[20, 70, 500], threshold=[0.25, -1])
def test_boxes_kept_after_the_leading_chunks(backend, monkeypatch, max_out, threshold):
    """Objects turn up as the scores fall, so boxes are kept in every block of the rest."""
    monkeypatch.setattr("tkernels.ops.boxes.configs.NMS_LEADING", 128)
    n = 2500
    places = (torch.rand(2, n, 1) * torch.linspace(0, 30, n)[:, None]).floor()
    box = in_a_row(1, 0.0) + places * torch.tensor([15, 0, 15, 0]) + torch.rand(2, n, 4)
    scores, labels = -torch.arange(n * 1.0), torch.randint(-2, 2, (2, n)) * 40_000
    mask = torch.rand(2, n) < 0.9
    with backend.using(**SMALL_CHUNKS):
        result = backend(nms, box, scores, threshold, labels=labels, mask=mask, max_out=max_out)
    expected = [serial(box[i], scores, threshold, labels[i], mask[i], max_out) for i in range(2)]
    assert_kept(result, expected, max_out)


def test_a_dropped_box_drops_nothing(backend):
    """Each box overlaps only its neighbours, so every decision waits for the one before."""
    with backend.using(**SMALL_CHUNKS):
        result = backend(nms, in_a_row(100, 3.0), -torch.arange(100.0), 0.5)
    assert_kept(result, [list(range(0, 100, 2))], 100)


@pytest.mark.parametrize("max_out", [1, 32, 300])
def test_max_out(backend, max_out):
    result = backend(nms, in_a_row(40, 20.0), torch.arange(40.0), 0.5, max_out=max_out)
    assert_kept(result, [list(range(39, -1, -1))[:max_out]], max_out)


@pytest.mark.sweep
@dtypes(FLOATS)
def test_float_dtypes(backend, dtype):
    box = boxes(24, scale=1000).to(dtype)  # areas overflow float16
    scores = torch.randint(8, (24,)).to(dtype)
    assert_kept(backend(nms, box, scores, 0.3), [serial(box, scores, 0.3)], 24)


@pytest.mark.sweep
def test_integer_boxes_and_float64_scores(backend):
    box, labels = boxes(20).add(torch.tensor([0, 0, 9, 9])).byte(), torch.randint(2, (20,)).byte()
    scores = 1 + torch.rand(20, dtype=torch.float64) * 1e-12  # all equal in float32
    result = backend(nms, box, scores, 0.2, labels=labels)
    assert_kept(result, [serial(box, scores, 0.2, labels)], 20)


@pytest.mark.sweep
@pytest.mark.parametrize("fmt", ["xywh", "cxcywh"])
def test_formats(backend, fmt):
    box, scores = boxes(30).round() + torch.tensor([0, 0, 1, 1]), torch.rand(30)
    result = backend(nms, torchvision.ops.box_convert(box, "xyxy", fmt), scores, 0.3, fmt=fmt)
    assert_kept(result, [serial(box, scores, 0.3)], 30)


def test_special_scores(backend):
    scores = torch.tensor([-0.0, NAN, -INF, 0.0, INF, -NAN, -0.0, 1e-45, INF])
    assert_kept(backend(nms, in_a_row(9, 20.0), scores, 0.5), [[4, 8, 7, 0, 3, 6, 2]], 9)
    assert_kept(backend(nms, in_a_row(9, 0.0), scores, 0.5), [[4]], 9)
    assert_kept(backend(nms, in_a_row(9, 20.0), scores * NAN, 0.5), [[]], 9)


@pytest.mark.parametrize(
    ("second", "threshold", "dtype", "dropped"),
    [
        ([0, 0, 5, 1], 0.5, torch.float32, False),
        ([0, 0, 5, 1], 0.4999999, torch.float32, True),
        ([0, 0, 5, 1], 0.5 - 1e-12, torch.float32, False),  # rounds to 0.5
        ([0, 0, 5, 1], 0.5 - 1e-12, torch.float64, True),
        ([0, 0, 3, 1], 0.3, torch.float32, False),  # both round up to the same float32
        ([0, 0, 10, 1], 1.0, torch.float32, False),
        ([10, 0, 20, 1], 0.0, torch.float32, False),
        ([9.99, 0, 20, 1], 0.0, torch.float32, True),
        ([50, 0, 60, 1], -0.1, torch.float32, True),
        ([10, 1, 0, 0], 0.0, torch.float32, False),  # inverted, so of area 0
        ([0, 0, NAN, 1], -1.0, torch.float32, False),
    ],
)
def test_the_threshold_is_strict_and_exact(backend, second, threshold, dtype, dropped):
    box = torch.tensor([[0, 0, 10, 1], second], dtype=dtype)
    result = backend(nms, box, torch.tensor([2, 1], dtype=dtype), threshold)
    assert result.indices.tolist() == [0, -1 if dropped else 1]


def test_batch_axes_broadcast_and_views_are_read_in_place(backend):
    detections = torch.cat([boxes(2, 1, 24), torch.rand(2, 1, 24, 3)], -1)[:, :, ::2]
    box, scores = detections[..., :4], detections[:, 0, :, 4:].mT  # one image, three classes
    labels, mask = torch.randint(2, (12,)).int(), (torch.rand(12, 3) < 0.8).T
    result = backend(nms, box, scores, 0.2, labels=labels, mask=mask)
    assert result.counts.shape == (2, 3)
    expected = [
        serial(box[i, 0], scores[i, j], 0.2, labels, mask[j]) for i in (0, 1) for j in (0, 1, 2)
    ]
    assert_kept(result, expected, 12)


def test_offsets_beyond_32_bits(backend):
    box, scores = in_a_row(3, 3.0).half(), torch.tensor([1.0, 2.0, 3.0])
    assert_kept(backend(nms, far_apart(box), scores, 0.5), [[2, 0]], 3)


@pytest.mark.may_launch_nothing
@pytest.mark.parametrize(
    ("shape", "max_out"), [((0,), None), ((2, 0), 3), ((0, 5), None), ((2, 5), 0)]
)
def test_empty(backend, shape, max_out):
    result = backend(nms, boxes(*shape), torch.rand(shape), 0.5, max_out=max_out)
    width = shape[-1] if max_out is None else max_out
    assert_equal(tuple(result), (torch.full((*shape[:-1], width), -1), torch.full(shape[:-1], 0)))


@pytest.mark.parametrize(
    ("n", "classes", "max_out"), [(5000, 1, None), (5000, 80, None), (100_000, 3, 300)]
)
def test_many_boxes(backend, n, classes, max_out):
    box = boxes(n) + (torch.rand(n, 2) * 500).repeat(1, 2)
    scores, labels = torch.randperm(n).float(), torch.randint(classes, (n,))
    best = scores.topk(5000).indices  # what comes later cannot change the first 300
    groups = [best[labels[best] == label] for label in range(classes)]
    kept = torch.cat([each[torchvision.ops.nms(box[each], scores[each], 0.25)] for each in groups])
    expected = kept[scores[kept].argsort(descending=True)][:max_out].tolist()
    result = backend(nms, box, scores, 0.25, labels=labels, max_out=max_out)
    assert_kept(result, [expected], max_out or n)


def test_more_images_than_a_grid_axis_holds(backend):
    scores = torch.randperm(140_000).float().view(70_000, 2)
    result = backend(nms, in_a_row(2, 1.0), scores, 0.5, max_out=1)
    assert_equal(result.indices, scores.argmax(1, keepdim=True))


@pytest.mark.kernel
@dtypes(FLOATS)
def test_equal_keys_have_equal_bits(monkeypatch, dtype):
    """A GPU sorts by bits, which could put -0.0 before 0.0 and a negative NaN first of all."""
    sorted_keys, sort = [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, **how: (sorted_keys.append(x), sort(x, **how))[1])
    with tkernels.testing.interpret():
        nms(boxes(4), torch.tensor([0.0, -0.0, NAN, -NAN], dtype=dtype), 0.5)
    (keys,) = sorted_keys
    assert keys.signbit().flatten().tolist() == [False] * 4
