"""The CPU path works piece by piece: the seams change nothing, and memory stays in proportion."""

import tracemalloc

import numpy as np
import pytest
import torch

import tkernels
from tests.ops.boxes.test_gradients import differentiate
from tests.ops.matching.test_assign_boxes import coarse
from tests.ops.matching.test_bipartite import tie_heavy
from tests.ops.matching.test_task_aligned import scene
from tests.support import INF, NAN, Allocations, assert_equal, boxes
from tkernels.ops.boxes import gradient_reference
from tkernels.ops.boxes import reference as overlap
from tkernels.ops.matching import reference as matching
from tkernels.ops.matching import task_aligned_reference as task_aligned
from tkernels.ops.scatter import reference as scatter

FORCES = ("none", "ties", "best", "bipartite")


@pytest.mark.parametrize("force", FORCES)
def test_blocks_of_rows_change_no_match(force, monkeypatch):
    score = tie_heavy(2, 300, 9).masked_fill(torch.rand(300, 9) < 0.2, NAN)
    gt, anchors, masks = coarse(2, 11), coarse(40), (torch.rand(2, 300) < 0.8, torch.rand(9) < 0.8)

    def results():
        return (
            tkernels.argmax_match(score, 4, 3, force=force, row_mask=masks[0], col_mask=masks[1]),
            tkernels.bipartite_match(score, row_mask=masks[0], col_mask=masks[1]),
            tkernels.assign_boxes(gt, anchors, 0.6, 0.3, force=force),
        )

    whole = results()
    monkeypatch.setattr(matching, "_BLOCK", 50)
    assert_equal(results(), whole)


@pytest.mark.parametrize("mode", ["iou", "iof", "giou", "diou"])
def test_tiles_change_no_overlap(mode, monkeypatch):
    def fn(a, b):
        return tkernels.box_iou(a, b, mode=mode)

    pair = boxes(2, 1, 7).double(), boxes(3, 11).double()
    value, *gradients = differentiate(fn, *pair)
    monkeypatch.setattr(overlap, "_TILE", 40)
    monkeypatch.setattr(overlap, "_TILE_COLS", 4)
    tiled_value, *tiled_gradients = differentiate(fn, *pair)
    assert_equal(tiled_value, value)
    torch.testing.assert_close(tiled_gradients, gradients)


def test_no_temporary_is_the_size_of_an_overlap_matrix():
    arguments = boxes(500), boxes(8000), None, 1e-7, "xyxy", "giou", "pairwise"
    with Allocations() as allocations:
        matrix = overlap.box_iou(*arguments, None)
        gradient_reference.box_iou_backward(matrix, *arguments, True, True)
    *others, largest = sorted(allocations.sizes)
    assert largest == matrix.nbytes > 20 * max(others)


@pytest.mark.parametrize("force", FORCES)
def test_a_crowd_is_assigned_without_its_matrix(force, monkeypatch):
    monkeypatch.setattr(matching, "_BLOCK", 2**16)
    gt, anchors = boxes(400), boxes(10_000)
    tracemalloc.start()  # which sees NumPy's memory, and not torch's
    with Allocations() as allocations:
        matching.assign_boxes(gt, anchors, None, None, None, 0.5, 0.4, 0.0, force, "xyxy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak + max(allocations.sizes) < 400 * 10_000 * 4 / 2


def test_blocks_of_boxes_change_no_task_aligned_pick(monkeypatch):
    inputs = scene(2, 30, 300)
    whole = tkernels.assign_task_aligned(*inputs)
    monkeypatch.setattr(task_aligned, "_BLOCK", 500)
    assert_equal(tkernels.assign_task_aligned(*inputs), whole)


def test_large_boxes_are_task_aligned_without_all_their_pairs():
    """Every point lies in every box: 3.2 million pairs, in the room of 4 million scores."""
    gt = boxes(125) + torch.tensor([-200, -200, 200, 200])
    labels, points = torch.zeros(125, dtype=torch.int64), torch.rand(25_600, 2) * 100
    inputs = gt, labels, points, boxes(25_600), torch.rand(25_600, 1)
    tracemalloc.start()
    with Allocations() as allocations:
        found, _ = task_aligned.assign_task_aligned(*inputs, None, 10, 1, 6, 0, None, "xyxy")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (found >= 0).any()
    assert peak + max(allocations.sizes) < 2**22 * 4


def test_equal_scores_are_read_twice_at_most(monkeypatch):
    read, real = [], matching.HostProblem.real
    monkeypatch.setattr(matching.HostProblem, "real", lambda *x: read.append(y := real(*x)) or y)
    assert_equal(tkernels.bipartite_match(torch.ones(600, 600)).row_to_col, torch.arange(600))
    assert 600 <= sum(map(len, read)) <= 2 * 600


@pytest.mark.parametrize("out_of_range", ["error", "skip"])
@pytest.mark.parametrize("reduce", ["add", "mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint16])
def test_a_few_rows_in_place_copy_no_target(dtype, reduce, out_of_range):
    into, src = torch.zeros(100_000, 8, dtype=dtype), torch.ones(4, 8).to(dtype)
    index = torch.tensor([7, 99_999, 7, -1 if out_of_range == "skip" else 7])
    with Allocations() as allocations:
        scatter.scatter_into(into, src, index, 0, reduce, out_of_range, False)
    assert max(allocations.sizes, default=0) <= 4 * 8 * 8
    expected = torch.zeros(100_000, 8)
    expected[7], expected[-1] = (index == 7).sum() if reduce == "add" else 1, 1
    assert_equal(into.float(), expected)


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_an_endless_line_overlaps_nothing(backend, mode):
    line, box = torch.tensor([[0, 5, INF, 5]]), torch.tensor([[0.0, 0, 2, 2]])
    assert_equal(backend(tkernels.box_iou, line, box, mode=mode), torch.zeros(1, 1))


@pytest.mark.parametrize("force", FORCES)
def test_zero_is_not_above_zero_where_denormals_are_flushed(force):
    torch.set_flush_denormal(True)
    try:
        with np.errstate(all="raise"):
            assert tkernels.argmax_match(torch.zeros(2, 3), force=force).indices.eq(-1).all()
    finally:
        torch.set_flush_denormal(False)


def test_a_widened_operand_does_not_decide_the_layout():
    a, b = torch.rand(3, 1).half().expand(3, 4), torch.rand(4, 3).half().T
    assert tkernels.remainder(a, b).stride() == torch.remainder(a, b).stride() == (1, 3)


def test_out_may_be_another_view_of_an_operand(backend):
    out = backend.put(torch.ones(1, 4))
    assert tkernels.add(out[0], torch.ones_like(out), out=out).tolist() == [[2] * 4]


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("width", [(), (1,), (64,)])
def test_a_plain_sum_keeps_the_rules_for_bad_indices(width, dtype, bad):
    src, data, index = (
        torch.ones(2, *width),
        torch.zeros(3, *width),
        torch.tensor([0, bad]).to(dtype),
    )
    with pytest.raises(IndexError, match="scatter: index must lie within the 3 slots"):
        tkernels.scatter(src, index, 0, 3)
    with pytest.raises(IndexError, match=r"scatter_nd_: indices must lie within \[3\]"):
        tkernels.scatter_nd_(data, index[:, None], src, "add")
    assert not data.any()
    data[0] = 1
    assert_equal(tkernels.scatter(src, index, 0, 3, out_of_range="skip"), data)


def test_a_plain_sum_into_no_slots_is_refused():
    with pytest.raises(IndexError, match="within the 0 slots"):
        tkernels.scatter(torch.ones(1, 4), torch.tensor([0]), 0, 0)
