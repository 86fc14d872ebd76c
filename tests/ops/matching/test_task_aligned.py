import pytest
import torch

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


def check(backend, gt, labels, points, guesses, scores, real=None, **rule):
    real = torch.ones(labels.shape, dtype=torch.bool) if real is None else real
    found = backend(assign_task_aligned, gt, labels, points, guesses, scores, gt_mask=real, **rule)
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
    ],
    ids=str,
)
def test_equals_the_serial_rule(backend, rule):
    check(backend, *scene(2, 9, 300), torch.rand(2, 9) < 0.8, **rule)


def test_better_points_in_later_tiles_displace_earlier_picks(backend):
    gt, labels, points, guesses, scores = scene(1, 3, 2500)
    scores[:, 1500:] *= 1.25
    check(backend, gt, labels, points, guesses, scores, torch.ones(1, 3, dtype=torch.bool))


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
def test_empty(backend, shape):
    found = backend(assign_task_aligned, *scene(*shape))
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
        ({"beta": -1}, ValueError, "beta must be finite and at least 0, got -1"),
        ({"min_side": NAN}, ValueError, "min_side must be finite and at least 0, got nan"),
    ],
)
def test_refusals(change, error, message):
    good = {"gt": meta(2, 3, 4), "gt_labels": meta(2, 3), "points": meta(9, 2)}
    good |= {"pred_boxes": meta(2, 9, 4), "pred_scores": meta(2, 9, 7)}
    with pytest.raises(error, match=f"^assign_task_aligned: {message}"):
        assign_task_aligned(**good | change)
