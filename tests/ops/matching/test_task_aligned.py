import pytest
import torch
from torchvision.ops import box_convert

import tkernels
from tests.ops.matching import serial
from tests.support import FLOATS, INF, NAN, assert_equal, boxes, dtypes, far_apart, meta
from tkernels import assign_task_aligned


def scene(images, n_boxes, n_points, classes=3):
    """Whole pixels, so that points lie on edges, and few distinct predictions, so that they tie."""
    gt, labels = boxes(images, n_boxes).round(), torch.randint(classes, (images, n_boxes))
    near = torch.cat([gt, gt + torch.randint(-6, 7, gt.shape), boxes(images, 4).round()], 1)
    guesses = near[:, torch.randint(near.shape[1], (n_points,))]
    scores = torch.randint(4, (images, n_points, classes)) / 4
    return gt, labels, torch.randint(200, (n_points, 2)).float(), guesses, scores


def rotated_scene(images, n_boxes, n_points):
    """Each point predicts one of a few boxes near the true box that is closest to it."""
    gt, labels, points, _, scores = scene(images, n_boxes, n_points)
    gt = box_convert(gt, "xyxy", "cxcywh").clamp(min=4)
    gt = torch.cat([gt, torch.randn(images, n_boxes, 1) * 2], 2)
    errors = torch.rand(3, 5) * torch.tensor([6, 6, 9, 9, 0.3])
    closest = torch.cdist(points[None], gt[..., :2]).argmin(2)
    guesses = gt.take_along_dim(closest[..., None], 1) + errors[torch.randint(3, closest.shape)]
    return gt, labels, points, guesses, scores


def check(backend, gt, labels, points, guesses, scores, real=None, **rule):
    real = torch.ones(labels.shape, dtype=torch.bool) if real is None else real
    given = {"gt_mask": real, "fmt": "cxcywha" if gt.shape[-1] == 5 else "xyxy", **rule}
    found = backend(assign_task_aligned, gt, labels, points, guesses, scores, **given)
    assert (found.indices >= 0).any()
    for i, on in enumerate(real):
        rows, targets = serial.task_aligned(
            gt[i, on].float(), labels[i, on], points.float(), guesses[i], scores[i], **rule
        )
        assert_equal(found.indices[i], torch.cat([on.nonzero()[:, 0], torch.tensor([-1])])[rows])
        torch.testing.assert_close(found.scores[i], targets.to(found.scores.dtype))
    return found


@pytest.mark.parametrize(
    "rule",
    [
        {},
        {"topk": 1},
        {"topk": 13, "alpha": 1.0, "min_side": 60},
        {"topk": 40, "alpha": 0, "beta": 2},
        {"topk": 1024, "beta": 0},
        {"topk": 7, "topk2": 1},
        {"topk": 13, "topk2": 3, "alpha": 4.0, "beta": 1},
        {"topk": 1024, "topk2": 33, "min_side": 120},
    ],
    ids=str,
)
def test_equals_the_serial_rule(backend, rule):
    check(backend, *scene(2, 9, 300), torch.rand(2, 9) < 0.8, **rule)


@pytest.mark.parametrize("rule", [{}, {"min_side": 50}, {"topk": 7, "topk2": 2}], ids=str)
def test_rotated_boxes_equal_the_serial_rule(backend, rule):
    gt, labels, points, guesses, scores = rotated_scene(2, 9, 600)
    guesses[:, ::9, 4], points[::11, 0], gt[0, 0, 2] = NAN, NAN, NAN
    check(backend, gt, labels, points, guesses, scores, torch.rand(2, 9) < 0.8, **rule)


def test_a_point_on_the_edge_of_a_rotated_box_is_a_candidate(backend):
    gt, points = torch.tensor([[[4.0, 2, 8, 4, 0]]]), torch.tensor([[0.0, 2], [8, 4], [8.01, 2]])
    guesses, scores = gt.repeat(1, 3, 1), torch.ones(1, 3, 1)
    found = check(backend, gt, torch.zeros(1, 1, dtype=torch.int64), points, guesses, scores)
    assert found.indices.tolist() == [[0, 0, -1]]


@pytest.mark.interpreted
@pytest.mark.parametrize("fmt", ["xywh", "CXCYWH", "cxcywhr", "xywhr"])
def test_other_formats_mean_the_same_boxes(backend, fmt):
    is_rotated = fmt.endswith("r")
    gt, labels, points, guesses, scores = (rotated_scene if is_rotated else scene)(2, 5, 200)

    def converted(x):
        if is_rotated:
            return box_convert(x * torch.tensor([1, 1, 1, 1, -180 / torch.pi]), "cxcywhr", fmt)
        return box_convert(x, "xyxy", fmt.lower())

    expected = check(backend, gt, labels, points, guesses, scores)
    given = converted(gt), labels, points, converted(guesses), scores
    found = backend(assign_task_aligned, *given, fmt=fmt)
    torch.testing.assert_close(tuple(found), tuple(expected), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("topk2", [None, 4])
def test_better_points_in_later_tiles_displace_earlier_picks(backend, topk2):
    gt, labels, points, guesses, scores = scene(1, 3, 2500)
    scores[:, 1500:] *= 1.25
    check(backend, gt, labels, points, guesses, scores, topk2=topk2)


def test_the_second_top_k_comes_after_contested_points_are_settled(backend):
    """Box 0 loses its best point to box 1, and so keeps its second best."""
    gt, labels = torch.tensor([[[0.0, 0, 10, 12], [0, 0, 10, 10]]]), torch.tensor([[0, 0]])
    points, scores = torch.tensor([[5.0, 5], [5, 11]]), torch.ones(1, 2, 1)
    guesses = torch.tensor([[[0.0, 0, 10, 10], [0, 4, 10, 12]]])
    found = check(backend, gt, labels, points, guesses, scores, topk=2, topk2=1)
    assert found.indices.tolist() == [[1, 0]]


def test_a_contested_point_can_go_to_a_box_that_did_not_pick_it(backend):
    gt = torch.tensor([[[0.0, 0, 10, 12], [0, 0, 12, 10], [0, 0, 10, 10]]] * 2)
    points, guesses = torch.tensor([[5.0, 5], [6, 6]]), gt[:, [2, 2]]
    scores, labels = torch.tensor([[[1, 0.5], [0.5, 1]]] * 2), torch.tensor([[0, 0, 1]] * 2)
    real = torch.tensor([[True, True, True], [False, True, True]])
    found = check(backend, gt, labels, points, guesses, scores, real, topk=1)
    assert found.indices.tolist() == [[2, 2], [1, 2]]


def test_nan_is_never_picked_and_padding_is_never_read(backend):
    gt, labels, points, guesses, scores = scene(2, 6, 200)
    guesses[:, ::5, 1], scores[:, ::7], points[::11, 0], gt[0, 0, 2] = NAN, NAN, NAN, NAN
    real = torch.arange(6) < torch.tensor([[4], [6]])
    gt[0, 4:], labels[0, 4:] = torch.tensor([-INF, -INF, INF, INF]), 10**6
    found = check(backend, gt, labels, points, guesses, scores, real)
    assert found.scores.isfinite().all()
    assert (found.indices[:, ::5] == -1).all()


@pytest.mark.sweep
@dtypes(FLOATS[1::2])
def test_arguments_as_yolo_has_them(backend, dtype):
    """Labels and boxes are columns of one table, and predictions have their points last."""
    gt, labels, points, guesses, scores = scene(2, 5, 100)
    table = torch.cat([labels[..., None], gt], 2)
    guesses, scores = (x.to(dtype).mT.contiguous().mT for x in (guesses, scores))
    expected = check(backend, table[..., 1:], table[..., 0], points, guesses, scores)
    assert expected.scores.dtype == torch.promote_types(dtype, torch.float32)
    real = torch.ones(2, 5, dtype=torch.bool)
    inputs = table[..., 1:], table[..., :1], points, guesses, scores
    assert_equal(backend(assign_task_aligned, *inputs, gt_mask=real), expected)


@pytest.mark.interpreted
def test_batch_axes_broadcast_or_are_absent(backend):
    gt, labels, points, guesses, scores = scene(1, 4, 60)
    one = backend(assign_task_aligned, gt[0], labels[0], points, guesses[0], scores[0])
    layers = far_apart(guesses.half().expand(3, -1, -1))[:, None]
    many = backend(assign_task_aligned, gt.expand(2, -1, -1), labels, points, layers, scores)
    assert (one.indices >= 0).any()
    assert_equal(many, tkernels.Assignment(*(x.expand(3, 2, -1) for x in one)))


@pytest.mark.interpreted
@pytest.mark.may_launch_nothing
@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
@pytest.mark.parametrize(("topk2", "fmt"), [(None, "xyxy"), (1, "cxcywha")])
def test_empty(backend, shape, topk2, fmt):
    gt, labels, points, guesses, scores = scene(*shape)
    if fmt == "cxcywha":
        gt, guesses = (x[..., [0, 1, 2, 3, 0]] for x in (gt, guesses))
    found = backend(assign_task_aligned, gt, labels, points, guesses, scores, topk2=topk2, fmt=fmt)
    assert_equal(tuple(found), (torch.full(shape[::2], -1), torch.zeros(shape[::2])))


@pytest.mark.parametrize("label", [3, -1, 0.5, NAN])
@pytest.mark.interpreted
def test_a_label_that_is_no_class_fails(host, label):
    gt, labels, *rest = scene(1, 2, 9)
    with pytest.raises((IndexError, RuntimeError), match="assign_task_aligned: gt_labels must be"):
        assign_task_aligned(gt, labels.float().index_fill(1, torch.tensor(1), label), *rest)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gt": meta(2, 3, 5)}, ValueError, "gt must have 4 coordinates"),
        ({"gt_labels": meta(2, 4)}, ValueError, r"gt_labels must have shape \[2, 3\]"),
        ({"gt_labels": [1]}, TypeError, "gt_labels must be a tensor"),
        ({"points": meta(2, 9, 2)}, ValueError, r"points must have shape \[A, 2\]"),
        ({"pred_boxes": meta(2, 8, 4)}, ValueError, r"pred_boxes must have shape \[..., 9, 4\]"),
        ({"pred_scores": meta(2, 7, 9)}, ValueError, r"pred_scores must have shape \[..., 9, c"),
        ({"pred_scores": meta(3, 9, 7)}, ValueError, "the batch axes .* must broadcast"),
        ({"points": torch.zeros(9, 2)}, ValueError, "points must be on meta like gt"),
        ({"gt_mask": meta(2, 3)}, TypeError, "gt_mask must have one of the dtypes bool"),
        ({"topk": 0}, ValueError, "topk must be from 1 to 1024, got 0"),
        ({"topk": 1025}, ValueError, "topk must be from 1 to 1024, got 1025"),
        ({"topk": 2.0}, TypeError, "topk must be an integer, got float"),
        ({"topk2": 0}, ValueError, "topk2 must be from 1 to 1024, got 0"),
        ({"topk2": True}, TypeError, "topk2 must be an integer, got bool"),
        ({"fmt": "xyxyxyxy"}, ValueError, "fmt must be one of 'xyxy', .*'cxcywha', got 'xyxyxyxy'"),
        ({"fmt": "cxcywha"}, ValueError, "gt must have 5 coordinates"),
        ({"beta": -1}, ValueError, "beta must be finite and at least 0, got -1"),
        ({"min_side": NAN}, ValueError, "min_side must be finite and at least 0, got nan"),
    ],
)
def test_refusals(change, error, message):
    good = {"gt": meta(2, 3, 4), "gt_labels": meta(2, 3), "points": meta(9, 2)}
    good |= {"pred_boxes": meta(2, 9, 4), "pred_scores": meta(2, 9, 7)}
    with pytest.raises(error, match=f"^assign_task_aligned: {message}"):
        assign_task_aligned(**good | change)
