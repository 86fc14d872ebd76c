"""NMS and assignment of rotated boxes are those of their overlap matrix."""

import pytest
import torch

import tkernels
from tests.ops.boxes.polygons import FORMATS, in_format, scattered
from tests.ops.boxes.test_rotated import on_cpu
from tests.support import NAN, assert_equal, boxes, meta, scrambled
from tkernels import assign_boxes, nms
from tkernels.runtime import mode as modes


def serially(given, scores, threshold, fmt, mode, labels=None):
    drops, kept = on_cpu(given, given, fmt, mode=mode) > threshold, []
    if labels is not None:
        drops &= labels[:, None] == labels
    for box in scores.argsort(descending=True, stable=True).tolist():
        if not drops[box, kept].any():
            kept.append(box)
    assert 0.1 < len(kept) / len(given) < 0.9
    return kept


def compare(backend, given, fmt, mode="iou", threshold=0.2, labels=None, max_out=None):
    scores = torch.randint(len(given), (len(given),)).float()
    options = {"fmt": fmt, "mode": mode, "labels": labels, "max_out": max_out}
    indices, count = backend(nms, given, scores, threshold, **options)
    assert (
        indices[:count].tolist() == serially(given, scores, threshold, fmt, mode, labels)[:max_out]
    )


@pytest.mark.parametrize(
    "fmt",
    ["cxcywha", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("xywhr", "xyxyxyxy"))],
)
def test_nms_over_several_chunks(backend, fmt):
    given = in_format(scattered(2200, extent=500), fmt)
    given[::100, 1] = NAN
    compare(backend, given, fmt, labels=torch.randint(2, (2200,)))


@pytest.mark.thorough
def test_nms_of_a_few_among_many(backend, monkeypatch):
    monkeypatch.setattr("tkernels.ops.boxes.configs.NMS_LEADING", 128)
    compare(backend, in_format(scattered(900, extent=300), "cxcywhr"), "cxcywhr", max_out=200)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("fmt", "mode"), [*((fmt, "iou") for fmt in FORMATS), ("xywhr", "iof"), ("cxcywha", "probiou")]
)
def test_nms_by_each_measure(backend, fmt, mode):
    compare(backend, in_format(scattered(20), fmt), fmt, mode, 0.25)


@pytest.mark.sweep
@pytest.mark.parametrize("mode", ["iof", "giou", "diou", "ciou"])
def test_nms_of_upright_boxes_by_another_measure(backend, mode):
    compare(backend, boxes(40), "xyxy", mode)


def test_probiou_drops_boxes_that_do_not_touch(backend):
    apart = torch.tensor([[0.0, 0, 10, 10, 0], [11, 0, 10, 10, 0]])
    assert backend(nms, apart, torch.ones(2), 0.05, fmt="cxcywha", mode="probiou").counts == 1


@pytest.mark.kernel
def test_nms_scratch_is_in_proportion_to_the_boxes():
    def scratch(n):
        with tkernels.testing.record(compile=False) as launches:
            nms(meta(n, 5), meta(n), 0.1, fmt="cxcywha")
        return sum(x.numel * x.dtype.itemsize for x in launches.plans[0].buffers)

    assert scratch(30_000) < 3e6
    assert scratch(300_000) <= 10 * scratch(30_000)


def compare_assignments(backend, fmt, force, n_anchors):
    gt = [in_format(scattered(n, extent=200), fmt) for n in (5, 0, 3)]
    anchors = in_format(scattered(n_anchors, extent=200), fmt)
    anchors = anchors[anchors[:, 0].argsort()]
    gt[0][1], gt[2][0, 0], anchors[-1, 0] = gt[0][0], NAN, NAN
    actual = backend(assign_boxes, gt, anchors, 0.3, 0.1, force=force, fmt=fmt)
    with modes.use(modes.ORDINARY):
        each = [tkernels.argmax_match(on_cpu(x, anchors, fmt), 0.3, 0.1, force=force) for x in gt]
    assert (actual.indices >= 0).any()
    assert_equal(tuple(actual), tuple(map(torch.stack, zip(*each, strict=True))))
    mask = torch.arange(5) < torch.tensor([[5], [0], [3]])
    padded = scrambled(torch.nn.utils.rnn.pad_sequence(gt, batch_first=True), mask)
    options = {"force": force, "fmt": fmt, "gt_mask": mask}
    assert_equal(backend(assign_boxes, padded, anchors, 0.3, 0.1, **options), actual)


def test_assignment(backend):
    compare_assignments(backend, "cxcywha", "best", 700)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("fmt", "force"),
    [("cxcywhr", "bipartite"), ("xywhr", "ties"), ("xyxyxyxy", "none"), ("xyxyxyxy", "bipartite")],
)
def test_assignment_by_each_rule(backend, fmt, force):
    compare_assignments(backend, fmt, force, 70)


@pytest.mark.thorough
def test_bidding_computes_the_same_bits(backend):
    gt, anchors = (in_format(scattered(*shape), "cxcywha") for shape in ((2, 9), (150,)))
    options = {"force": "bipartite", "fmt": "cxcywha"}
    with modes.use(modes.ORDINARY):
        expected = assign_boxes(gt, anchors, **options)
    assert_equal(backend(assign_boxes, gt, anchors, **options), expected)


@pytest.mark.kernel
@pytest.mark.thorough
def test_the_heaviest_nms_does_not_spill():
    given = meta(2, 20_000, 8, dtype=torch.float64), meta(2, 20_000), 0.1
    with tkernels.testing.record() as launches:
        nms(*given, labels=meta(2, 20_000, dtype=torch.int64), max_out=300, fmt="xyxyxyxy")
    for compiled in {launch.compiled for launch in launches}:
        tkernels.testing.audit(compiled)


def test_lists_are_checked_against_the_format():
    with pytest.raises(ValueError, match=r"gt\[1\] must have 5 coordinates"):
        assign_boxes([torch.ones(1, 5), torch.ones(1, 4)], torch.ones(2, 5), fmt="xywhr")
    assert assign_boxes([torch.ones(0, 8)], torch.ones(2, 8), fmt="xyxyxyxy").indices.tolist() == [
        [-1, -1]
    ]
